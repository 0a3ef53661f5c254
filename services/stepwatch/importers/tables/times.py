"""A column of moments, as microseconds since 1970."""

import re
import unicodedata
from datetime import UTC, datetime, timedelta, timezone
from functools import cached_property

from stepwatch.errors import BadInputError
from stepwatch.importers.tables.numbers import Numbers, is_number
from stepwatch.importers.tables.sources import Table
from stepwatch.importers.tables.units import UnitError
from stepwatch.wire.times import LATEST_MICROS, YEAR_2000_MICROS

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_HOUR_MICROS = 3_600_000_000
_NANOS_IN_UNIT = {"seconds": 10**9, "milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
_FIX = "write it as 2026-12-31T09:00:00Z"
_COMPACT = re.compile(r"20[0-9]{2}[01][0-9][0-3][0-9]([0-9]{6})?")
_CLOCK = re.compile(r"[0-9]{1,2}:[0-9]{2}:[0-9]{2}([.,][0-9]+)?( ?[AP]M)?", re.IGNORECASE)
_YEAR_FIRST = re.compile(r"(?<!\S)([0-9]{4})[-/.年] ?([0-9]{1,2})[-/.月] ?([0-9]{1,2})[.日]?")
_YEAR_LAST = re.compile(
    r"(?<![0-9:./-])([0-9]{1,2})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{4}|(?<!-)[0-9]{2})(?![0-9])\.?"
)
# dateutil turns the sign of GMT+1 round, and refuses the name that Go and JavaScript add after it.
_AROUND_OFFSET = re.compile(r"(?:GMT|UTC)(?=[+-])|([+-][0-9:]+) [A-Z]{3,5}$| ?\(.*\)|\[.*\]$")
_BEFORE_CLOCK = re.compile(r"^([^:]*[0-9]{4}(?=:)|[^:]*(?=_))[_:](?=[0-9]+:)")
_LEAP_SECOND = re.compile(r"(?<=:59:)60\b")


class Times:
    """The first cell tells whether the column has dates, epoch times or times of day."""

    def __init__(self, table: Table, place: int, numbers: Numbers, needs_date: bool) -> None:
        self._table, self._place, self._numbers = table, place, numbers
        self._needs_date = needs_date
        self._unit = "seconds"
        self._start = self._previous = 0
        self.read = self._read_first

    def _read_first(self, cell: str) -> int:
        if is_number(cell) and not (_COMPACT.fullmatch(cell) or _YEAR_LAST.fullmatch(cell)):
            # The years 2000 to 2200 span less than a factor of 1,000, so only one unit can fit.
            first = self._numbers.read(cell, has_fractions=False)
            for unit, nanos in _NANOS_IN_UNIT.items():
                if YEAR_2000_MICROS <= first * nanos / 1000 < LATEST_MICROS:
                    self._unit = unit
            if first < YEAR_2000_MICROS // 10**6 and not self._needs_date:
                raise UnitError("is too small for a time since 1970, so its unit is not known")
            self.read = self._read_epoch
        elif _CLOCK.fullmatch(cell) and not self._needs_date:
            self._start = self._previous = self._read_date(f"2000-01-01 {cell}")
            self.read = self._read_clock
        else:
            self.read = self._read_date
        return self.read(cell)

    def _read_epoch(self, cell: str) -> int:
        micros = int(self._numbers.read(cell, False) * _NANOS_IN_UNIT[self._unit]) // 1000
        if not YEAR_2000_MICROS <= micros < LATEST_MICROS:
            raise BadInputError(f"is not a time of this century in {self._unit} since 1970: {_FIX}")
        return micros

    def _read_clock(self, cell: str) -> int:
        """As a time since the first row. A clock that goes back by hours has passed midnight."""
        ahead = (self._read_date(f"2000-01-01 {cell}") - self._previous) % (24 * _HOUR_MICROS)
        self._previous += ahead if ahead < 23 * _HOUR_MICROS else ahead - 24 * _HOUR_MICROS
        if self._previous < self._start:
            raise BadInputError("has no date, and is before the first row: put the rows in order")
        return YEAR_2000_MICROS + self._previous - self._start

    def _read_date(self, cell: str) -> int:
        try:
            try:
                moment = datetime.fromisoformat(cell.replace("/", "-", 2))
            except ValueError:
                text = _BEFORE_CLOCK.sub(r"\1 ", unicodedata.normalize("NFKC", cell))
                text, leap = _LEAP_SECOND.subn("59", text)
                moment = _parse(self._with_iso_date(text)) + timedelta(seconds=leap)
            micros = (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND
        except BadInputError:
            raise
        except (ValueError, ArithmeticError) as error:
            problem = f"is not a whole date with a time in UTC or at an offset: {_FIX}"
            raise BadInputError(problem) from error
        if not 0 < micros < LATEST_MICROS:
            raise BadInputError(f"is not between 1970 and 2200: {_FIX}")
        return micros

    def _with_iso_date(self, cell: str) -> str:
        """dateutil would choose between day and month anew for each cell."""
        if parts := _YEAR_FIRST.search(cell):
            year, month, day = parts.groups()
        elif parts := _YEAR_LAST.search(cell):
            year = f"20{parts[4]}"[-4:]
            day, month = parts.group(1, 3) if self._is_day_first else parts.group(3, 1)
        elif _COMPACT.fullmatch(cell) or re.search("[A-Za-z]{3}", cell):
            return cell
        else:
            raise ValueError(cell)
        if int(month) > 12:
            raise BadInputError(f"has its day and month in another order than the others: {_FIX}")
        rest = f"{cell[: parts.start()]} {cell[parts.end() :].lstrip('T_:')}".strip(" ,")
        return f"{year}-{month:0>2}-{day:0>2} {rest}".strip()

    @cached_property
    def _is_day_first(self) -> bool:
        matters = False
        for parts in filter(None, map(_YEAR_LAST.search, self._table.cells(self._place))):
            first, second = int(parts[1]), int(parts[3])
            if max(first, second) > 12:
                return first > 12
            # Nowhere is a date with points written month first.
            matters = matters or (first != second and parts[2] != ".")
        if matters:
            problem = "could have the day or the month first, and no row shows which"
            raise BadInputError(f"{problem}: {_FIX}")
        return True


def _parse(text: str) -> datetime:
    # The slim client package ships this folder without dateutil.
    from dateutil import parser

    try:
        return datetime.fromisoformat(text)
    except ValueError:
        text = _AROUND_OFFSET.sub(r"\1", text)
    # dateutil fills in what is missing, which shows as a difference between two defaults.
    defaults = (datetime(2000, 1, 1, tzinfo=UTC), datetime(2004, 3, 3, tzinfo=UTC))
    one, other = (parser.parse(text, default=default, tzinfos=_zone) for default in defaults)
    if one != other:
        raise ValueError(text)
    return one


def _zone(name: str | None, offset_seconds: int | None) -> timezone:
    if name and offset_seconds is None:
        raise ValueError(name)
    return timezone(timedelta(seconds=offset_seconds or 0))
