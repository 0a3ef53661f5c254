"""A table's `started_at` column, as microseconds since 1970."""

import re
import unicodedata
from datetime import UTC, date, datetime, timedelta

from stepwatch.errors import BadInputError
from stepwatch.importers.tables.cells import Table
from stepwatch.importers.tables.numbers import is_missing, is_number, read_numbers
from stepwatch.wire.times import LATEST_MICROS, YEAR_2000_MICROS

_COLUMN = "started_at"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NANOS_IN_UNIT = {"seconds": 10**9, "milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
_FIX = "write it as 2026-12-31T09:00:00Z"
_COMPACT = re.compile(r"(20[0-9]{2}[01][0-9][0-3][0-9])([0-9]{6})?")
_CLOCK = re.compile(
    r"(?:(?<=[0-9])[T_:]|\bat |(?<![0-9]))"
    r"(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})"
    r"(?::(?P<second>[0-9]{2})(?:[.,](?P<fraction>[0-9]+))?)?(?![0-9:])"
    r"(?:\s*(?P<half>[ap])\.?m\b\.?)?"
    r"(?:\s*(?:Z|UTC|GMT)(?![a-z]))?"
    # A name after an offset, as Go and JavaScript print, adds nothing to it.
    r"(?:\s*(?P<sign>[+-])(?P<hours>[01]?[0-9])(?::?(?P<minutes>[0-5][0-9]))?(?![0-9])"
    r"(?:\s+(?-i:[A-Z]{3,5})$|\s*\(.*\)|\[.*\])?)?",
    re.IGNORECASE,
)
_YEAR_FIRST = re.compile(r"([0-9]{4})[-/.年] ?([0-9]{1,2})[-/.月] ?([0-9]{1,2})[.日]?")
_YEAR_LAST = re.compile(r"([0-9]{1,2})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{4}|(?<!-)[0-9]{2})\.?")


def read_times(table: Table) -> list[int | None]:
    """None for an empty cell. A time without a zone is in UTC."""
    cells = table.columns.get(_COLUMN, [])
    first = next((cell for cell in cells if not is_missing(cell)), None)
    if first is None:
        return [None] * len(table.lines)
    if is_number(first) and not (_COMPACT.fullmatch(first) or _YEAR_LAST.fullmatch(first)):
        return _read_epoch_times(table)
    calendar = _Calendar(cells)
    times: list[int | None] = []
    for row, cell in enumerate(cells):
        try:
            micros = None if is_missing(cell) else calendar.micros(cell)
        except BadInputError as error:
            raise table.refusal(_COLUMN, row, f"{error}: {_FIX}") from error
        except (ValueError, OverflowError) as error:
            problem = f"is not a whole date with a time in UTC or at an offset: {_FIX}"
            raise table.refusal(_COLUMN, row, problem) from error
        if micros is not None and not 0 < micros < LATEST_MICROS:
            raise table.refusal(_COLUMN, row, f"is not between 1970 and 2200: {_FIX}")
        times.append(micros)
    return times


def _read_epoch_times(table: Table) -> list[int | None]:
    """The years 2000 to 2200 span less than a factor of 1,000, so only one unit can fit."""
    numbers = read_numbers(table, _COLUMN, below=LATEST_MICROS * 1000)
    earliest, latest = YEAR_2000_MICROS * 1000, LATEST_MICROS * 1000
    first = next((number for number in numbers if number is not None), 0)
    unit, nanos = next(
        (unit for unit in _NANOS_IN_UNIT.items() if earliest <= first * unit[1] < latest),
        ("seconds", 10**9),
    )
    for row, number in enumerate(numbers):
        if number is not None and not earliest <= number * nanos < latest:
            problem = f"is not a time of this century in {unit} since 1970: {_FIX}"
            raise table.refusal(_COLUMN, row, problem)
    return [None if number is None else int(number * nanos) // 1000 for number in numbers]


class _Calendar:
    """Reads the dates of one column. Each different day is parsed once, as that is slow."""

    def __init__(self, cells: list[str]) -> None:
        self._cells = cells
        self._midnights: dict[str, int] = {}
        self._day_first: bool | None = None

    def micros(self, cell: str) -> int:
        if compact := _COMPACT.fullmatch(cell):
            cell = f"{compact[1]}T{compact[2] or '00'}"
        try:
            moment = datetime.fromisoformat(cell)
        except ValueError:
            day, clock = _split(cell)
            if day not in self._midnights:
                self._midnights[day] = (self._date(day) - _EPOCH.date()) // _MICROSECOND
            return self._midnights[day] + (_clock_micros(clock) if clock else 0)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND

    def _date(self, text: str) -> date:
        if parts := _YEAR_FIRST.fullmatch(text):
            return date(*map(int, parts.groups()))
        if not (parts := _YEAR_LAST.fullmatch(text)):
            return _date_in_words(text)
        if self._day_first is None:
            self._day_first = self._find_order(parts[2])
        day, month = (parts[1], parts[3]) if self._day_first else (parts[3], parts[1])
        if int(month) > 12:
            raise BadInputError("has its day and month in another order than the other rows")
        return date(int(parts[4]) + (2000 if len(parts[4]) == 2 else 0), int(month), int(day))

    def _find_order(self, mark: str) -> bool:
        matters = False
        for cell in self._cells:
            if parts := _YEAR_LAST.fullmatch(_split(cell)[0]):
                first, second = int(parts[1]), int(parts[3])
                if max(first, second) > 12:
                    return first > 12
                matters = matters or first != second
        # Nowhere is a date with points written month first.
        if matters and mark != ".":
            raise BadInputError("could have the day or the month first, and no row shows which")
        return True


def _split(cell: str) -> tuple[str, re.Match[str] | None]:
    cell = unicodedata.normalize("NFKC", cell)
    clock = _CLOCK.search(cell)
    day = f"{cell[: clock.start()]} {cell[clock.end() :]}" if clock else cell
    return day.strip(" ,"), clock


def _clock_micros(clock: re.Match[str]) -> int:
    hour, minute, second = int(clock["hour"]), int(clock["minute"]), int(clock["second"] or 0)
    if hour > (12 if clock["half"] else 23) or minute > 59 or second > 60:
        raise BadInputError("has no such time of day")
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] in "pP" else 0)
    if clock["sign"]:
        offset = int(clock["hours"]) * 60 + int(clock["minutes"] or 0)
        minute += -offset if clock["sign"] == "+" else offset
    fraction = int((clock["fraction"] or "")[:6].ljust(6, "0"))
    return ((hour * 60 + minute) * 60 + second) * 1_000_000 + fraction


def _date_in_words(text: str) -> date:
    if not re.search(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", text, re.IGNORECASE):
        raise ValueError(text)
    # The slim client package ships this folder without dateutil.
    from dateutil import parser

    # dateutil fills in what is missing, which shows as a difference between two defaults.
    defaults = (datetime(2000, 1, 1, tzinfo=UTC), datetime(2004, 3, 3, tzinfo=UTC))
    one, other = (parser.parse(text, default=default, ignoretz=True) for default in defaults)
    if one != other or one.time() != defaults[0].time():
        raise ValueError(text)
    return date(one.year, one.month, one.day)
