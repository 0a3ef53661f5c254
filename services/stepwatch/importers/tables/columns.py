"""What each column of a table means, by the known layouts and the user's flags."""

import re
import tomllib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.resources import files

from stepwatch.errors import BadInputError
from stepwatch.importers.json_records import plain_name
from stepwatch.importers.tables.options import DURATIONS, MEMORY, SIZES, Choice
from stepwatch.importers.tables.units import BYTES, NANOS, split_unit

LAYOUTS = tomllib.loads(files(__package__).joinpath("layouts.toml").read_text("utf-8"))
_GENERAL = len(LAYOUTS["tables"]) - 1
# Weights & Biases names a chart's column `RUN - METRIC`, with `__MIN` and `__MAX` beside it.
_CHART_COLUMN = re.compile(
    r"(?:(?P<run>.+) - )?(?P<metric>.*?)(?:__(?P<bound>MIN|MAX))?", re.DOTALL
)


@dataclass(frozen=True)
class Column:
    role: str
    place: int
    name: str
    # That of cells which have none of their own.
    unit: str = ""
    is_unit_stated: bool = False
    # In a wide table, the series that the column belongs to.
    run: str = ""
    allocator: str = ""
    is_chosen: bool = False


@dataclass(frozen=True)
class Layout:
    name: str
    columns: tuple[Column, ...]
    # Lower for a layout that is more particular.
    rank: int = _GENERAL + 1
    allocator: str = "host"

    @property
    def is_strict(self) -> bool:
        """A step table is written for Stepwatch, and so every row of it must be whole."""
        return self.name == "steps"

    def has(self, *roles: str) -> bool:
        return any(column.role in roles for column in self.columns)


def find_layout(names: Sequence[str], choices: Sequence[Choice] = ()) -> Layout | None:
    """None unless the names are of a known layout or, with `choices`, hold every chosen column."""
    known = next(filter(None, (_fit(names, rank) for rank in range(_GENERAL + 1))), None)
    if not choices:
        return known
    base = known or Layout("named", _match(names, _GENERAL))
    allocators = {c.place: c.allocator for c in base.columns if c.role in MEMORY}
    chosen = []
    for choice in choices:
        if choice.name:
            if (place := find_place(names, choice.name)) is None:
                return None
            name, allocator = names[place], allocators.get(place, "")
            unit = choice.unit or split_unit(name)[1]
            column = Column(choice.role, place, name, unit, bool(choice.unit), "", allocator, True)
            chosen.append(column)
    roles = {choice.role for choice in choices}
    for group in (MEMORY, ("time", "elapsed"), ("duration", "total_duration")):
        roles.update(group if roles.intersection(group) else ())
    if any(column.role in MEMORY and column.place not in allocators for column in chosen):
        # A limit that was not chosen could be that of other memory.
        roles.add("limit")
    places = {column.place for column in chosen}
    kept = [c for c in base.columns if c.role not in roles and c.place not in places]
    if roles.intersection((*MEMORY, *DURATIONS)):
        kept = [column for column in kept if _is_clear(column)]
    return replace(base, columns=(*_name_series(chosen, names), *kept))


def find_place(names: Sequence[str], wanted: str) -> int | None:
    """By a column's name, or by its number from 1. A name may lack its unit and punctuation."""
    if wanted in names:
        return names.index(wanted)
    if wanted.isdecimal():
        return int(wanted) - 1 if len(wanted) < 9 and 0 < int(wanted) <= len(names) else None
    plain = plain_name(wanted)
    places = [
        place
        for place, name in enumerate(names)
        if plain and plain in (plain_name(name), plain_name(split_unit(name)[0]))
    ]
    return places[0] if len(places) == 1 else None


def check_distinct(layout: Layout, line: int) -> None:
    seen: dict[tuple[str, str, str], Column] = {}
    for column in layout.columns:
        first = seen.setdefault((column.role, column.run, column.allocator), column)
        if first is not column:
            raise BadInputError(
                f"line {line}: two columns mean {first.name}: remove {column.name!r}, "
                "or choose one with --column"
            )


def _fit(names: Sequence[str], rank: int) -> Layout | None:
    known = LAYOUTS["tables"][rank]
    if "mark" in known and not any(re.search(known["mark"], name.strip()) for name in names):
        return None
    layout = Layout(known["name"], _match(names, rank), rank, known.get("allocator", "host"))
    return layout if all(layout.has(*roles) for roles in known["needs"]) else None


def _match(names: Sequence[str], rank: int) -> tuple[Column, ...]:
    """Where two rules give one role, such as a GPU's index and its UUID, the first one counts."""
    found = []
    for place, name in enumerate(names):
        if match := _match_name(name, rank):
            found.append((match[0], replace(match[1], place=place)))
    first: dict[tuple[str, str, str], int] = {}
    return tuple(
        column
        for rule, column in sorted(found, key=lambda pair: pair[0])
        if first.setdefault((column.role, column.run, column.allocator), rule) == rule
    )


@lru_cache(maxsize=4096)
def _match_name(name: str, rank: int) -> tuple[int, Column] | None:
    chart = _CHART_COLUMN.fullmatch(name.strip()) if rank == _GENERAL else None
    metric = unicodedata.normalize("NFKC", chart["metric"] if chart else name)
    run, bound = (chart["run"] or "", chart["bound"]) if chart else ("", None)
    stem, unit = split_unit(metric)
    for number, rule in enumerate(LAYOUTS["tables"][rank]["columns"]):
        role = rule["role"]
        is_measure = role in (*SIZES, *DURATIONS, "elapsed")
        is_whole = "unit" in rule or not is_measure
        match = re.fullmatch(rule["name"], plain_name(metric if is_whole else stem))
        if not match or (rule.get("needs_unit") and not unit) or (run and not is_measure):
            continue
        if is_measure and unit and not is_whole and (unit.lower() in NANOS) == (role in SIZES):
            continue
        if unit == "%" or "%" in metric or (bound and (bound, role) != ("MAX", "memory")):
            return None
        allocator = rule.get("allocator", "").format(gpu=match.groupdict().get("gpu") or 0)
        role, unit = "peak" if bound else role, rule.get("unit", "" if is_whole else unit)
        return number, Column(role, 0, name.strip(), unit, False, run, allocator)
    return None


def _is_clear(column: Column) -> bool:
    """Whether a column can be read without the user's word on its unit."""
    needs_unit = column.role in (*SIZES, *DURATIONS, "elapsed")
    return not needs_unit or column.unit.lower() in BYTES or column.unit.lower() in NANOS


def _name_series(chosen: list[Column], names: Sequence[str]) -> list[Column]:
    """Several columns of one kind of memory are several allocators, or a chart's runs."""
    roles = [column.role for column in chosen]
    named = []
    for column in chosen:
        run, _, metric = column.name.rpartition(" - ")
        if f"{column.name}__MAX" not in names:
            run, metric = "", column.name
        allocator = column.allocator
        if column.role in MEMORY and roles.count(column.role) > 1 and not allocator:
            allocator = split_unit(metric)[0]
        if column.role in MEMORY and (gpu := re.search(r"gpu\.(?:process\.)?(\d+)\.mem", metric)):
            allocator = f"cuda:{gpu[1]}{'/process' if 'process' in metric else ''}"
        named.append(replace(column, run=run, allocator=allocator))
    return named
