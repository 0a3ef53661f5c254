"""Query results as plain Python values, and those as JSON and CSV."""

import base64
import csv
import math
import re
from collections.abc import Callable, Iterable
from datetime import date, time
from decimal import Decimal
from typing import Any, TextIO

import pyarrow as pa
import simplejson

from stepwatch.errors import BadInputError

ARROW = "application/vnd.apache.arrow.stream"

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


class Digits(Decimal):
    """A decimal that is never written with an exponent."""

    def __str__(self) -> str:
        return f"{self:f}"


def plain_rows(table: pa.Table | pa.RecordBatch) -> list[list[Any]]:
    """Times are ISO 8601, bytes are base64, maps are objects, and NaN and infinities are text.

    Decimals keep every digit, so the rows need `to_json`.
    """
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            values = column.to_pylist(maps_as_pydicts="lossy")
        except (OverflowError, ValueError, TypeError) as error:
            raise BadInputError(f"cannot show column {name} ({error}): cast it to text") from error
        is_plain = pa.types.is_integer(column.type) or pa.types.is_string(column.type)
        columns.append(values if is_plain else [plain(value, Digits) for value in values])
    return [list(row) for row in zip(*columns, strict=True)]


def plain(value: Any, fraction: Callable[[Decimal], object] = float) -> Any:
    match value:
        case None | str() | int():
            return value
        case float():
            return value if math.isfinite(value) else str(value)
        case Decimal():
            return int(value) if value.as_tuple().exponent == 0 else fraction(value)
        case date() | time():
            return value.isoformat()
        case bytes():
            return base64.b64encode(value).decode()
        case pa.MonthDayNano():
            months = f"{value.months}M" if value.months else ""
            return f"P{months}{value.days}DT{Decimal(value.nanoseconds).scaleb(-9).normalize():f}S"
        case dict():
            return {str(plain(k, fraction)): plain(item, fraction) for k, item in value.items()}
        case list() | tuple():
            return [plain(item, fraction) for item in value]
        case _:
            return str(value)


def to_json(value: Any, **options: Any) -> str:
    """As `json.dumps`, and a decimal is a number with all its digits."""
    return str(simplejson.dumps(value, allow_nan=True, namedtuple_as_object=False, **options))


def write_csv(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """Of plain values. No cell is a formula, so the columns' names must come this way too."""
    csv.writer(file).writerows(map(_csv_cell, row) for row in rows)


def _csv_cell(value: Any) -> Any:
    if type(value) in (bool, list, dict):
        return to_json(value, ensure_ascii=False)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        # A spreadsheet would run it.
        return f"'{value}"
    return value
