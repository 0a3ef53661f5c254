"""Questions that people ask of their telemetry, each with the query that answers it."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib import resources


@dataclass(frozen=True)
class Recipe:
    """The query takes no parameters, and gives the same rows in the same order on the same data."""

    name: str
    title: str
    note: str
    sql: str


@cache
def read_cookbook() -> tuple[Recipe, ...]:
    text = resources.files(__package__).joinpath("cookbook.toml").read_text("utf-8")
    return tuple(
        Recipe(name, entry["title"], " ".join(entry["note"].split()), entry["sql"].strip())
        for name, entry in tomllib.loads(text).items()
    )
