"""A column's cells as checked values, in bytes, nanoseconds or names."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from stepwatch.errors import BadInputError
from stepwatch.importers.json_records import keyword
from stepwatch.importers.tables.columns import Column, Layout
from stepwatch.importers.tables.numbers import Numbers, is_missing, is_number, split_number
from stepwatch.importers.tables.options import COUNTS, NAMES, SIZES
from stepwatch.importers.tables.sources import NOT_ONE_VALUE, Table
from stepwatch.importers.tables.times import Times
from stepwatch.importers.tables.units import NANOS, UnitError, bytes_in
from stepwatch.wire.envelope import check_name
from stepwatch.wire.phase import parse_phase
from stepwatch.wire.times import LATEST_MICROS, WALL_CLOCK_MICROS, YEAR_2000_MICROS

_LONGEST_NANOS = LATEST_MICROS * 100
# Any longer, and a time since the start would pass for a date.
_LONGEST_ELAPSED_NANOS = (WALL_CLOCK_MICROS - YEAR_2000_MICROS) * 1000
_STOPWATCH = re.compile(r"([0-9]{1,9}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)")
_WHOLE_WITH_POINT = re.compile(r"([0-9]+)\.0")

# Takes a row's line and cells. Gives None for an empty cell; raises `BadInputError` at a bad one.
ReadCell = Callable[[int, list[str]], Any]


def cell_reader(table: Table, layout: Layout, column: Column, limit_bytes: int | None) -> ReadCell:
    numeric = [other.place for other in layout.columns if other.role not in (*NAMES, "time")]
    numbers = Numbers(table, column.place, numeric, is_step=column.role == "step")
    place, is_name = column.place, column.role in NAMES
    parse: Callable[[str], Any]
    if is_name:
        parse = lru_cache(maxsize=4096)(lambda cell: read_name(column.role, cell))
    elif column.role == "time":
        times = Times(table, place, numbers, needs_date=layout.is_strict)
        parse = lambda cell: times.read(cell)  # noqa: E731 - `read` changes after the first cell.
    else:
        unit = column.unit if column.is_unit_stated else table.units.get(place, column.unit)
        parse = _quantity_parser(column, unit, numbers, limit_bytes)

    def read(line: int, cells: list[str]) -> Any:
        cell = cells[place].strip()
        if not cell or not (is_name or cell[0].isdigit() or not is_missing(cell)):
            return None
        try:
            return parse(cell)
        except BadInputError as error:
            shown = repr(cell if len(cell) <= 60 else f"{cell[:60]}...")
            name = f"column {column.name}" if column.name.isdecimal() else column.name
            subject = "" if is_name else f" {name} {shown}"
            raise type(error)(f"line {line}:{subject} {error}") from error

    return read


def read_name(role: str, cell: str) -> Any:
    if role == "phase":
        return parse_phase(keyword(cell[:60]))
    if cell == NOT_ONE_VALUE:
        raise BadInputError(f"{role} must be one value, not a list or object")
    if "\ufffd" in cell:
        raise BadInputError(f"the {role} name is in another encoding: save the file as UTF-8")
    name = unicodedata.normalize("NFC", cell)
    # pandas writes ranks as 1.0 once a column has a gap.
    if role in ("worker", "process", "gpu") and (whole := _WHOLE_WITH_POINT.fullmatch(name)):
        name = whole[1]
    if role == "gpu":
        name = "cuda:" + re.sub(r"(?i)^(?:gpu|cuda)[ :_]?(?=[0-9]+$)", "", name)
    if role == "allocator" and re.fullmatch(r"host|heap|pool|cuda:[0-9]+", keyword(name)):
        name = keyword(name)
    check_name(role, name)
    return name


def _quantity_parser(
    column: Column, column_unit: str, numbers: Numbers, limit_bytes: int | None
) -> Callable[[str], int]:
    is_count, is_size = column.role in COUNTS, column.role in SIZES
    longest = _LONGEST_ELAPSED_NANOS if column.role == "elapsed" else _LONGEST_NANOS
    below = 1 << 63 if is_count or is_size else longest

    @cache
    def scale_of(cell_unit: str) -> int:
        unit = cell_unit or column_unit
        if is_count:
            scale = None if cell_unit else 1
        elif not unit:
            raise UnitError("has no unit, in the cell or in the header")
        elif unit == "%" and is_size:
            if limit_bytes is None:
                raise BadInputError("is a percentage: say of what with --limit, such as 80GiB")
            scale = limit_bytes // 100
        elif is_size:
            scale = bytes_in(unit, column.unit if column.is_unit_stated else "")
        else:
            scale = NANOS.get(unit.lower())
        if scale is None:
            kind = "count" if is_count else "size" if is_size else "duration"
            raise BadInputError(f"is not a number with a unit that fits a {kind}")
        return scale

    def parse(cell: str) -> int:
        if cell.isdecimal() and len(cell) < 19:
            value = int(cell) * scale_of("")
        elif ":" in cell and not (is_count or is_size) and (watch := _STOPWATCH.fullmatch(cell)):
            value = round((int(watch[1]) * 3600 + int(watch[2]) * 60 + float(watch[3])) * 1e9)
        else:
            digits, unit = split_number(cell)
            if not (unit or column_unit or is_number(digits)):
                raise BadInputError("is not a number: correct it, or leave the cell empty")
            scale = scale_of(unit)
            has_fractions = scale > 1 or not (is_count or is_size)
            number = numbers.read(digits, has_fractions)
            # A mean of sizes has a fraction. A small size with one is in some larger unit.
            if not has_fractions and number < (below if is_count else 100_000) and number % 1:
                fix = "" if is_count else ": give sizes in bytes, or with their unit"
                raise BadInputError(f"is not a whole number{fix}")
            value = round(number * scale)
        if value >= below:
            raise BadInputError("is too large: check its unit")
        return value

    return parse
