"""A table's numbers, in the convention that each column shows."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal

from stepwatch.importers.tables.cells import Table

Number = int | Decimal

_MISSING = frozenset(
    {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n"}
)
DURATIONS = ("duration_ms", "gap_ms", "sync_wait_ms")
_NUMERIC_COLUMNS = ("step", *DURATIONS, "peak_bytes", "held_bytes", "limit_bytes")
_OTHER_MARK = {".": ",", ",": "."}
_UNITS = {
    "ms": re.compile(r"\s*(ms|msec|milliseconds?)$", re.IGNORECASE),
    "bytes": re.compile(r"\s*(B|[Bb]ytes?)$"),
}
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_LONG = re.compile(r"[0-9]{5,}|[0-9]{1,3}(?:[ '\u2019_][0-9]{3})+")
_SPELLINGS = {
    mark: re.compile(
        rf"[+-]?(?:[0-9]*|[1-9][0-9]{{0,2}}([{other} '\u2019_])(?:[0-9]{{2,3}}\1)*[0-9]{{3}})"
        rf"(?:[{mark}][0-9]*)?(?<=[0-9{mark}])(?:[eE][+-]?[0-9]{{1,3}})?"
    )
    for mark, other in _OTHER_MARK.items()
}
_TO_PLAIN = {
    mark: str.maketrans(mark, ".", f"{other} '\u2019_") for mark, other in _OTHER_MARK.items()
}


def is_missing(cell: str) -> bool:
    return len(cell) < 5 and cell.lower() in _MISSING


def read_whole_numbers(table: Table, column: str) -> list[int | None]:
    """Counts of steps or bytes. A column that the table lacks is all None."""
    cells = table.columns.get(column)
    if cells is None:
        return [None] * len(table.lines)
    if all(map(str.isdecimal, cells)) and max(map(len, cells)) < 19:
        return list(map(int, cells))
    wholes: list[int | None] = []
    for row, number in enumerate(read_numbers(table, column, below=1 << 63)):
        if isinstance(number, Decimal):
            # A mean of sizes has a fraction. A small size with one is in some larger unit.
            if number % 1 and (column == "step" or number < 100_000):
                unit = "" if column == "step" else ": give sizes in bytes"
                raise table.refusal(column, row, f"is not a whole number{unit}")
            number = min(round(number), (1 << 63) - 1)
        wholes.append(number)
    return wholes


def read_numbers(table: Table, column: str, below: int) -> list[Number | None]:
    """Raises `BadInputError` at a cell that is ambiguous, negative, too large or no number."""
    if column not in table.columns:
        return [None] * len(table.lines)
    cells = _tidy(table, column)
    mark = _decimal_mark(table, column, cells)
    numbers: list[Number | None] = []
    for row, cell in enumerate(cells):
        number: Number | None
        if cell.isdecimal() and len(cell) < 30:
            number = int(cell)
        elif is_missing(cell):
            numbers.append(None)
            continue
        elif (number := _parse(cell, mark)) is None:
            raise table.refusal(column, row, _why_not(cell, mark))
        if number < 0:
            raise table.refusal(column, row, "is negative: leave the cell empty if it is unknown")
        if number >= below:
            raise table.refusal(column, row, "is too large: check its unit")
        numbers.append(number)
    return numbers


def is_number(cell: str) -> bool:
    cell = unicodedata.normalize("NFKC", cell)
    return any(_parse(cell, mark) is not None for mark in _OTHER_MARK)


def _tidy(table: Table, column: str) -> list[str]:
    """Without the column's own unit, full-width digits or no-break spaces."""
    unit = _UNITS.get(column.rpartition("_")[2])
    cells = [
        cell if cell.isascii() else unicodedata.normalize("NFKC", cell)
        for cell in table.columns[column]
    ]
    if unit is None:
        return cells
    return [unit.sub("", cell) or cell if cell[-1:].isalpha() else cell for cell in cells]


def _parse(cell: str, mark: str) -> Decimal | None:
    if not _SPELLINGS[mark].fullmatch(cell):
        return None
    try:
        return Decimal(cell.translate(_TO_PLAIN[mark]))
    except ArithmeticError:
        return None


def _why_not(cell: str, mark: str) -> str:
    if _parse(cell, _OTHER_MARK[mark]) is None:
        return "is not a number: write digits only, or leave the cell empty"
    return f"does not fit a column whose decimal mark is {mark!r}: write all its numbers one way"


def _shown_marks(cells: Iterable[str]) -> Iterator[str]:
    """The decimal mark of each cell that can be read in only one way."""
    for cell in cells:
        if ("." in cell or "," in cell) and not _EITHER.fullmatch(cell):
            marks = [mark for mark in _OTHER_MARK if _parse(cell, mark) is not None]
            if len(marks) == 1:
                yield marks[0]


def _decimal_mark(table: Table, column: str, cells: list[str]) -> str:
    if shown := next(_shown_marks(cells), None):
        return shown
    row = next((row for row, cell in enumerate(cells) if _EITHER.fullmatch(cell)), None)
    if row is None:
        return "."
    cell = cells[row]
    mark = cell[-4]
    if column in DURATIONS and mark == "." and table.separator in (",", None):
        return mark
    others = [_tidy(table, name) for name in _NUMERIC_COLUMNS if name in table.columns]
    elsewhere = {shown for other in others if (shown := next(_shown_marks(other), None))}
    if column not in DURATIONS:
        # Steps have no fractions, so 999 beside 1.000 shows a separator of thousands.
        beside_small = column == "step" and any(c.isdecimal() and len(c) < 4 for c in cells)
        if beside_small or elsewhere == {_OTHER_MARK[mark]} or (mark == table.separator == ","):
            return _OTHER_MARK[mark]
    elif len(elsewhere) == 1:
        return elsewhere.pop()
    elif mark != table.separator and _groups_without_marks(others):
        return mark
    raise table.refusal(
        column,
        row,
        f"could be {cell.replace(mark, '')} or {cell[:-4]} and a fraction: "
        "export without thousands separators, or with other than three decimals",
    )


def _groups_without_marks(columns: list[list[str]]) -> bool:
    """Whether a long number shows that neither points nor commas separate thousands here."""
    return any(_LONG.fullmatch(cell) for cells in columns for cell in cells)
