"""A table's numbers, in the convention that each column shows."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

from stepwatch.errors import BadInputError
from stepwatch.importers.tables.sources import Table

_MISSING = re.compile(
    r"|[-\u2013\u2014]|#?n/?a|<na>|nan|nat|null|none|\\n|undefined"
    # What nvidia-smi writes for a value that it cannot read.
    r"|\[(n/a|not \w+|unknown error|gpu [a-z ]+|insufficient permissions?)\]",
    re.IGNORECASE,
)
_OTHER_MARK = {".": ",", ",": "."}
_WITH_UNIT = re.compile(r"(.*[0-9.])\s*([^\W\d_]+|%)")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_LONG = re.compile(r"[0-9]{5,}|[0-9]{1,3}(?:[ '\u2019_][0-9]{3})+")
# Libraries parse a number once its locale is known, and a file names none.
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
    return _MISSING.fullmatch(cell) is not None


def is_number(cell: str) -> bool:
    return any(_parse(unicodedata.normalize("NFKC", cell), mark) is not None for mark in ".,")


def split_number(cell: str) -> tuple[str, str]:
    """The digits and the unit, without full-width digits or no-break spaces."""
    cell = cell if cell.isascii() else unicodedata.normalize("NFKC", cell)
    parts = None if cell[-1:].isdigit() else _WITH_UNIT.fullmatch(cell)
    return (parts[1], parts[2]) if parts else (cell, "")


class Numbers:
    """Reads one column's digits. Only an ambiguous cell makes it look through the whole table."""

    def __init__(self, table: Table, place: int, numeric: Sequence[int], is_step: bool) -> None:
        self._table, self._place, self._numeric, self._is_step = table, place, numeric, is_step
        self._mark = ""

    def read(self, digits: str, has_fractions: bool) -> int | Decimal:
        if len(digits) < 30:
            if digits.isdecimal():
                return int(digits)
            if self._mark == "." and digits.replace(".", "", 1).isdecimal():
                return Decimal(digits)
        if not self._mark:
            is_unclear = _EITHER.fullmatch(digits)
            self._mark = self._find_mark(digits, has_fractions) if is_unclear else _shown(digits)
        mark = self._mark or "."
        if (number := _parse(digits, mark)) is not None:
            if number < 0:
                raise BadInputError("is negative: leave the cell empty if it is unknown")
            return number
        if _parse(digits, _OTHER_MARK[mark]) is None:
            raise BadInputError("is not a number: correct it, or leave the cell empty")
        raise BadInputError(
            f"does not fit a column whose decimal mark is {mark!r}: write all its numbers one way"
        )

    def _find_mark(self, digits: str, has_fractions: bool) -> str:
        mark, separator, has_small = digits[-4], self._table.separator, False
        for cell in self._table.cells(self._place):
            if shown := _shown(split_number(cell)[0]):
                return shown
            has_small = has_small or (len(cell) < 4 and cell.isdecimal())
        if has_fractions and mark == "." and separator in (",", ""):
            return mark
        elsewhere, has_long = set[str](), False
        for place in self._numeric:
            for cell, _ in map(split_number, self._table.cells(place)):
                has_long = has_long or bool(_LONG.fullmatch(cell))
                if shown := _shown(cell):
                    elsewhere.add(shown)
                    break
        if not has_fractions:
            # Steps have no fractions, so 999 beside 1.000 shows a separator of thousands.
            beside_small = self._is_step and has_small
            if beside_small or elsewhere == {_OTHER_MARK[mark]} or mark == separator == ",":
                return _OTHER_MARK[mark]
        elif len(elsewhere) == 1:
            return elsewhere.pop()
        elif has_long and mark != separator:
            # A long number shows that neither points nor commas separate thousands here.
            return mark
        raise BadInputError(
            f"could be {digits.replace(mark, '')} or {digits[:-4]} and a fraction: "
            "export without thousands separators, or with other than three decimals"
        )


def _parse(digits: str, mark: str) -> Decimal | None:
    if _SPELLINGS[mark].fullmatch(digits):
        with suppress(ArithmeticError):
            return Decimal(digits.translate(_TO_PLAIN[mark]))
    return None


def _shown(digits: str) -> str:
    """The decimal mark of a cell that can be read in only one way."""
    if digits.isdecimal() or _EITHER.fullmatch(digits):
        return ""
    marks = [mark for mark in _OTHER_MARK if _parse(digits, mark) is not None]
    return marks[0] if len(marks) == 1 else ""
