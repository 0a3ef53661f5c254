"""Rows of cells from JSON records, and from the lines of a log that match a pattern."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import Any

from stepwatch.errors import BadInputError
from stepwatch.importers.json_records import plain_name, read_records
from stepwatch.importers.tables.options import choices_in
from stepwatch.importers.tables.text import Text

NOT_ONE_VALUE = "{...}"
_MOST_KEYS = 10_000
_LIKE_THOUSANDS = re.compile(r"[0-9]{1,3}\.[0-9]{3}")

# The line on which it starts, its cells, and whether a line end follows it.
Row = tuple[int, list[str], bool]


class Table(ABC):
    def __init__(self, text: Text, names: list[str], line: int = 1, separator: str = "") -> None:
        self.text = text
        self.names = names
        self.line = line
        self.separator = separator
        # From a row of units under the header, by place.
        self.units: dict[int, str] = {}

    @abstractmethod
    def rows(self, places: Collection[int]) -> Iterator[Row]:
        """Reads the file from its start at each call. Cells not at `places` may be left empty."""

    def cells(self, place: int) -> Iterator[str]:
        return (row[place].strip() for _, row, _ in self.rows([place]) if place < len(row))


class JsonTable(Table):
    def __init__(self, text: Text) -> None:
        keys: dict[str, None] = {}
        for line, record in read_records(text.chunks()):
            if not isinstance(record, dict):
                raise BadInputError(f"line {line}: a row must be a JSON object")
            if not record.keys() <= keys.keys():
                keys.update(dict.fromkeys(record))
            if len(keys) > _MOST_KEYS:
                raise BadInputError(f"line {line}: a table may have {_MOST_KEYS:,} different keys")
        places: dict[str, int] = {}
        self._places = {key: places.setdefault(plain_name(key), len(places)) for key in keys}
        names = {place: key for key, place in reversed(self._places.items())}
        super().__init__(text, [names[place] for place in range(len(names))])

    def rows(self, places: Collection[int]) -> Iterator[Row]:
        """Records that have none of the columns, such as a logger's settings, are passed over."""
        keys = [(key, place) for key, place in self._places.items() if place in places]
        for line, record in read_records(self.text.chunks()):
            cells, is_row = [""] * len(self.names), False
            for key, place in keys:
                if key in record:
                    if cells[place]:
                        name = self.names[place]
                        raise BadInputError(f"line {line}: two keys mean {name}: remove one")
                    cells[place], is_row = _json_cell(record[key]), True
            if is_row:
                yield line, cells, True


class LogTable(Table):
    def __init__(self, text: Text, pattern: re.Pattern[str]) -> None:
        self.choices = choices_in(pattern)
        super().__init__(text, [choice.name for choice in self.choices])
        self._pattern = pattern

    def rows(self, places: Collection[int]) -> Iterator[Row]:
        units = [
            (place, group)
            for place, choice in enumerate(self.choices)
            if (group := f"{choice.role}_unit") in self._pattern.groupindex
        ]
        for number, line in enumerate(self.text.lines(), start=1):
            if match := self._pattern.search(line):
                cells = [match[name] or "" for name in self.names]
                for place, group in units:
                    cells[place] += f" {match[group] or ''}" if cells[place] else ""
                yield number, cells, line[-1] == "\n" or match.end() < len(line)


def _json_cell(value: Any) -> str:
    if isinstance(value, float):
        # In a JSON number the point is always decimal, which a fourth digit keeps plain.
        text = repr(value)
        return f"{text}0" if _LIKE_THOUSANDS.fullmatch(text) else text
    if isinstance(value, (dict, list)):
        return NOT_ONE_VALUE
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else str(value)
