"""What the columns of an unknown table probably hold. A guess is only ever shown to the user."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from stepwatch.errors import BadInputError
from stepwatch.importers.tables.columns import find_layout, find_place
from stepwatch.importers.tables.numbers import Numbers, is_missing, is_number, split_number
from stepwatch.importers.tables.options import DURATIONS, MEMORY, SIZES, Choice
from stepwatch.importers.tables.sources import Table
from stepwatch.importers.tables.times import Times
from stepwatch.importers.tables.units import BYTES, DECIMAL_BYTES, NANOS, split_unit

_SAMPLE_ROWS = 200
LIKE_MEMORY = re.compile(r"mem|rss|vram|(?<![a-z])ram|alloc|peak|heap", re.IGNORECASE)
_NOT_A_SIZE = re.compile(r"%|percent|pct|util|clock|temp|free|avail|__M[IA][NX]$", re.IGNORECASE)
_PERCENTAGE = re.compile(r"(?:gpu\.(?:process\.)?\d+\.memoryAllocated|memory[._]percent)$")
_GPU_ID = re.compile(r"GPU-[0-9a-f-]+|[0-9A-F]{4,8}:[0-9A-F]{2}:[0-9A-F]{2}\.[0-9]")


def sample_cells(table: Table) -> list[list[str]]:
    samples: list[list[str]] = [[] for _ in table.names]
    with suppress(BadInputError):
        for _, cells, _ in islice(table.rows(range(len(samples))), _SAMPLE_ROWS):
            for sample, cell in zip(samples, map(str.strip, cells), strict=False):
                sample += [] if is_missing(cell) else [cell]
    return samples


def likely_choices(table: Table, samples: list[list[str]]) -> Iterator[Choice]:
    known = find_layout(table.names, [Choice("job", "")])
    taken = {column.role for column in known.columns} if known else set()
    guesses = (_guess(table, n, table.names[n], cells) for n, cells in enumerate(samples) if cells)
    sizes: list[Choice] = []
    others: dict[str, Choice] = {}
    for choice in filter(None, guesses):
        if choice.role in MEMORY:
            sizes.append(choice)
        elif choice.role not in taken or choice.unit:
            others.setdefault(choice.role, choice)
    if table.names[:1] == ["1"]:
        sizes = _likely_used(sizes, samples, others.values())
    in_bytes = [choice for choice in sizes if choice.unit != "%"] or sizes
    if in_bytes and "limit" in others and _exceeds(in_bytes[0], others["limit"], table, samples):
        del others["limit"]
    yield from others.values()
    # Columns whose names differ only in a number or a run are the series of a wide table.
    yield from (c for c in in_bytes if c == in_bytes[0] or _kind(c) == _kind(in_bytes[0]) != "")


def _exceeds(used: Choice, limit: Choice, table: Table, samples: list[list[str]]) -> bool:
    """Then the total is that of something else, such as the heap."""

    def highest(choice: Choice) -> float:
        place = find_place(table.names, choice.name)
        return max(_plain_numbers([] if place is None else samples[place]), default=math.nan)

    return used.unit == limit.unit and highest(used) > highest(limit)


def _likely_used(
    sizes: list[Choice], samples: list[list[str]], others: Iterable[Choice]
) -> list[Choice]:
    """With no header: the size that starts lowest, or else the number that changes most."""
    taken = {choice.name for choice in others}
    columns = {
        name: numbers
        for place, cells in enumerate(samples)
        if (name := str(place + 1)) not in taken and (numbers := _plain_numbers(cells))
    }
    if sizes or not columns:
        return sorted(sizes, key=lambda choice: columns.get(choice.name, [0])[0])
    name = max(columns, key=lambda name: max(columns[name]) - min(columns[name]))
    unit = _likely_size_unit("", samples[int(name) - 1])
    return [Choice("memory", name, unit)] if max(columns[name]) > 100 else []


def _plain_numbers(cells: Iterable[str]) -> list[float]:
    digits = (split_number(cell)[0] for cell in cells)
    return [float(number) for number in digits if re.fullmatch(r"[0-9]+\.?[0-9]*", number)]


def complete_choices(
    given: Sequence[Choice], guesses: list[Choice], table: Table, samples: list[list[str]]
) -> list[Choice]:
    """The user's own choices, with a unit where they lack one, and guesses for the other roles."""
    kept, roles = [], set[str]()
    for choice in given:
        if (place := find_place(table.names, choice.name)) is None or not samples[place]:
            continue
        name, cells = table.names[place], samples[place]
        if choice.role in SIZES and not choice.unit:
            choice = replace(choice, unit=_likely_size_unit(name, cells))
        elif choice.role in (*DURATIONS, "elapsed") and not choice.unit:
            unit = split_unit(name)[1]
            choice = replace(choice, unit=unit if unit.lower() in NANOS else "s")
        elif choice.role == "time" and (guess := _guess(table, place, name, cells)):
            choice = guess
        kept.append(choice)
        roles.update(MEMORY if choice.role in MEMORY else [choice.role])
    return kept + [guess for guess in guesses if guess.role not in roles]


def _likely_size_unit(name: str, cells: Sequence[str], stated: str = "") -> str:
    digits, unit = split_number(cells[-1])
    unit = (unit or stated or split_unit(name)[1]).lower()
    if unit in BYTES or unit in DECIMAL_BYTES:
        return "B" if unit[0] == "b" else f"{unit[0].upper()}iB"
    whole, point, _ = digits.partition(".")
    return "B" if len(whole) > 6 or "e" in digits else "GiB" if point and len(whole) < 3 else "MiB"


def _kind(choice: Choice) -> str:
    return re.sub(r"^.* - |[0-9]+", "", choice.name)


def _guess(table: Table, place: int, name: str, cells: Sequence[str]) -> Choice | None:
    called = name or str(place + 1)
    metric = name.rpartition(" - ")[2]
    digits, cell_unit = split_number(cells[0])
    unit = (cell_unit or table.units.get(place) or split_unit(metric)[1]).lower()
    may_be_time = ":" in cells[0] or is_number(cells[0])
    if may_be_time and not (LIKE_MEMORY.search(metric) or re.search("(?i)byte|size|val", metric)):
        with suppress(BadInputError):
            Times(table, place, Numbers(table, place, [], False), needs_date=False).read(cells[0])
            return Choice("elapsed" if "elapsed" in name.lower() else "time", called)
    if re.fullmatch(r"(?i)mode|split", name) and set(cells) <= {"train", "val", "test"}:
        return Choice("phase", called)
    if _GPU_ID.fullmatch(cells[0]):
        return Choice("gpu", called)
    if name.lower() == "epoch" and all(map(str.isdecimal, cells)):
        return Choice("step", called)
    if not is_number(digits) or name.endswith(("__MIN", "__MAX")):
        return None
    is_steady = len(cells) > 1 and len(set(cells)) == 1
    if _PERCENTAGE.search(metric):
        return Choice("memory", called, "%")
    is_size = unit in BYTES or unit in DECIMAL_BYTES
    if (is_size or LIKE_MEMORY.search(metric) or name == "Value") and unit not in (*NANOS, "%"):
        if _NOT_A_SIZE.search(metric):
            return None
        unit = _likely_size_unit(metric, cells, unit)
        is_limit = re.search(r"(?i)total|limit|capacity", metric) or (
            name.isdecimal() and is_steady
        )
        is_peak = re.search(r"(?i)peak|max", metric)
        if name.isdecimal() and is_steady and not _has_changing_size(table):
            is_limit = False
        return Choice("limit" if is_limit else "peak" if is_peak else "memory", called, unit)
    if re.search(r"(?i)time|duration|latency|elapsed|^t$|^sec", metric) or unit in NANOS:
        if re.search(r"(?i)data|eta|load", metric):
            return None
        plain = _plain_numbers(cells) or [0]
        rises = plain == sorted(plain) and (plain[-1] > 2 * plain[0] or len(set(plain)) > 10)
        is_elapsed = rises or re.search(r"(?i)elapsed|relative", metric)
        return Choice(
            "elapsed" if is_elapsed else "duration", called, unit if unit in NANOS else "s"
        )
    count = len(set(cells))
    takes_turns = count > 1 and all(cell == str(n % count) for n, cell in enumerate(cells))
    return Choice("gpu", called) if takes_turns and len(cells) > count else None


def _has_changing_size(table: Table) -> bool:
    return any(
        len(set(cells)) > 1 and split_number(cells[0])[1].lower() in BYTES
        for cells in sample_cells(table)
    )
