"""Questions that people ask of their telemetry, each with the query that answers it."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """The query takes no parameters, and gives the same rows in the same order on the same data."""

    name: str
    title: str
    note: str
    sql: str


@cache
def read_cookbook() -> tuple[Recipe, ...]:
    return tuple(
        Recipe(name, entry["title"], " ".join(entry["note"].split()), entry["sql"].strip())
        for name, entry in _read("cookbook.toml").items()
    )


def read_spark_queries() -> dict[str, str]:
    """Each recipe's query in Spark SQL, by the recipe's name. It gives the same answer."""
    return {name: sql.strip() for name, sql in _read("cookbook-spark.toml").items()}


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(name).read_text("utf-8"))
