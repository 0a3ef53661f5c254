"""The cells of a table with separators, not yet interpreted."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from stepwatch.errors import BadInputError
from stepwatch.importers.json_records import plain_name
from stepwatch.importers.tables.columns import find_layout
from stepwatch.importers.tables.options import Choice
from stepwatch.importers.tables.sources import Row, Table
from stepwatch.importers.tables.text import Text
from stepwatch.importers.tables.units import is_unit

_SEPARATORS = ",;\t|"
_HEAD_LINES = 200
_COMMENTS = ("# ", "##", "#\n", "```", "//")
_RULE = re.compile(r"[-=:+|\s]*")
_VALUE = re.compile(r"\s*[-+]?[0-9]")
_NO_UNIT = ("", "-", "#", "n", "count", "utc", "text", "w", "c")


class SeparatedTable(Table):
    """`line` is that of the header or, if there is none, the one before the first row."""

    def __init__(self, text: Text, line: int, separator: str, names: list[str]) -> None:
        super().__init__(text, names, line, separator)
        self._plain_names = list(map(plain_name, names))
        self._first_row = line + 1
        start, first, _ = next(self.rows(()), (0, [], True))
        if _is_units_row(first):
            words = (cell.strip("()[] ") for cell in first)
            self.units = {place: word for place, word in enumerate(words) if is_unit(word)}
            self._first_row = start + 1

    def rows(self, places: Collection[int]) -> Iterator[Row]:
        last = ""

        def lines() -> Iterator[str]:
            nonlocal last
            for last in islice(self.text.lines(), self._first_row - 1, None):
                yield "\n" if last.startswith(_COMMENTS) else last

        reader = csv.reader(lines(), delimiter=self.separator, skipinitialspace=True)
        width, end, key = len(self.names), self._first_row - 1, min(places, default=0)
        try:
            for cells in reader:
                line, end = end + 1, self._first_row - 1 + reader.line_num
                if end > line and self._swallows_rows(cells):
                    raise BadInputError(
                        f'line {line}: a quote (") is never closed: close or remove it'
                    )
                is_usual = len(cells) == width and cells[key][-1:].isdigit()
                if is_usual or self._is_data(cells, line, places):
                    yield line, cells, last[-1] == "\n"
        except csv.Error as error:
            raise BadInputError(f"line {end + 1}: {error}: look for an unclosed quote") from error

    def _swallows_rows(self, cells: list[str]) -> bool:
        """Whether a cell of several lines holds what look like rows of the table."""
        return any(
            line.count(self.separator) >= len(self.names) - 1 and re.search(r"[0-9]", line)
            for cell in cells
            for line in cell.split("\n")[1:]
        )

    def _is_data(self, cells: list[str], line: int, places: Collection[int]) -> bool:
        width = len(self.names)
        if len(cells) == width and any(_VALUE.match(cells[place]) for place in places if place):
            return True
        names = list(map(plain_name, cells))
        # A logger that was stopped in mid-line and started again writes its header on that line.
        follows_cut = width > 1 and names[1 - width :] == self._plain_names[1:]
        if _RULE.fullmatch("".join(cells)) or names == self._plain_names or follows_cut:
            return False
        wanted = {self._plain_names[place]: place for place in places}
        if not wanted or not wanted.keys() <= set(names) or any(map(_VALUE.match, wanted)):
            return True
        if any(names.index(name) != place for name, place in wanted.items()):
            raise BadInputError(
                f"line {line}: this header differs from the one on line {self.line}: "
                "save the two tables as two files"
            )
        return False


def find_table(text: Text, choices: Sequence[Choice]) -> SeparatedTable | None:
    """The table under the header that fits best, or else any table. None if the text is a log."""
    head = text.head[: 1 << 18].split("\n")[:_HEAD_LINES]
    declared = re.match(r'"?sep=(.)', head[0], re.IGNORECASE)
    # csv.Sniffer is misled by title lines and decimal commas, so the header decides.
    separators = (*(declared[1] if declared else ""), *_SEPARATORS, " ")
    split = {separator: [_split(line, separator) for line in head] for separator in separators}
    named = [choice for choice in choices if choice.name and not choice.name.isdecimal()]
    found = [
        ((separator == " ", layout.rank, len(cells) == 1, line), separator, cells)
        for separator, lines in split.items()
        for line, cells in enumerate(lines, start=1)
        if (layout := find_layout(cells, named))
        and (layout.is_strict or _is_header(cells, separator))
    ]
    if found:
        (*_, line), separator, names = min(found, key=lambda header: header[0])
        return SeparatedTable(text, line, separator, names)
    for separator in (*separators[:-1], " "):
        rows = [cells for cells in split[separator] if _is_mostly_values(cells)]
        width, count = next(iter(Counter(map(len, rows)).most_common(1)), (0, 0))
        is_only_column = separator == " " and all(map(_is_one_value, rows))
        # Many a log has some lines of numbers between spaces.
        share = 0.8 if separator == " " else 0.5
        if not count or count < share * sum(bool(_VALUE.search(line)) for line in head):
            continue
        if is_only_column:
            return _unknown_table(text, split["\t"], "\t", 1)
        if width > 1:
            return _unknown_table(text, split[separator], separator, width)
    return None


def _unknown_table(
    text: Text, lines: list[list[str]], separator: str, width: int
) -> SeparatedTable:
    rows = (n for n, row in enumerate(lines) if len(row) == width and _is_mostly_values(row))
    start = next(rows, 0)
    for line in range(start, 0, -1):
        names = lines[line - 1]
        is_filler = _RULE.fullmatch("".join(names)) or _is_units_row(names)
        if len(names) == width and not is_filler and not any(map(_VALUE.match, names)):
            return SeparatedTable(text, line, separator, names)
    return SeparatedTable(text, start, separator, [str(n + 1) for n in range(width)])


def _is_header(cells: list[str], separator: str) -> bool:
    """Spaces also part the words of a log's line, and a name from its unit."""
    return separator != " " or not any(_VALUE.match(c) or is_unit(c.strip("()[]")) for c in cells)


def _is_units_row(cells: list[str]) -> bool:
    words = [cell.strip("()[] ") for cell in cells]
    return bool(words) and all(is_unit(word) or word.lower() in _NO_UNIT for word in words)


def _is_mostly_values(cells: list[str]) -> bool:
    values = sum(bool(re.fullmatch(r"[-+]?[0-9][-+0-9:/.,TZe ]*[A-Za-z%]{0,5}", c)) for c in cells)
    return values > 0 and values * 2 >= sum(map(bool, cells))


def _is_one_value(cells: list[str]) -> bool:
    return len(cells) == 1 or (len(cells) == 2 and is_unit(cells[1]))


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.lstrip("# ").rstrip()
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except (csv.Error, ValueError):
        return []
    return [cell.strip() for cell in cells]
