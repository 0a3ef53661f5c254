"""The cells of a step table, found in CSV or JSON and not yet interpreted."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any

from stepwatch.errors import BadInputError
from stepwatch.importers.json_records import plain_name, read_records

_REQUIRED = ("step", "peak_bytes")
_MEASURES = ("started_at", "duration_ms", "gap_ms", "sync_wait_ms", "held_bytes", "limit_bytes")
_LABELS = ("job", "run", "worker", "phase", "allocator")
_COLUMNS = {plain_name(name): name for name in (*_REQUIRED, *_MEASURES, *_LABELS)}
_SEPARATORS = ",;\t|"
_HEAD_CHARACTERS = 1 << 16
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_RULE = re.compile(r"[-=:+|\s]*")
_UNIT = re.compile(r"[(\[]?(|-|#|n|count|ms|milliseconds|b|bytes?|utc|text)[)\]]?", re.IGNORECASE)
_LIKE_THOUSANDS = re.compile(r"[0-9]{1,3}\.[0-9]{3}")


@dataclass(frozen=True)
class Table:
    """Known columns only. Cells are stripped, and row `n` is on line `lines[n]` of the file."""

    columns: dict[str, list[str]]
    lines: list[int]
    separator: str | None = None

    def refusal(self, column: str, row: int, problem: str) -> BadInputError:
        cell = self.columns[column][row]
        shown = repr(cell if len(cell) <= 60 else f"{cell[:60]}...")
        return BadInputError(f"line {self.lines[row]}: {column} {shown} {problem}")


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str | None]


def read_json_table(text: str) -> Table:
    """Records that have none of the columns, such as a logger's settings, are passed over."""
    columns: dict[str, list[str]] = {}
    lines: list[int] = []
    for line, record in read_records(text):
        if not isinstance(record, dict):
            raise BadInputError(f"line {line}: a row must be a JSON object")
        count = len(lines)
        for key, value in record.items():
            if (name := _column(key)) is None:
                continue
            cells = columns.setdefault(name, [])
            if len(cells) > count:
                raise BadInputError(f"line {line}: two keys mean {name}: remove one")
            if len(cells) < count:
                cells += [""] * (count - len(cells))
            if isinstance(value, (dict, list)):
                raise BadInputError(f"line {line}: {name} must be one value, not a list or object")
            cells.append(_json_cell(value))
            if len(lines) == count:
                lines.append(line)
    for cells in columns.values():
        cells += [""] * (len(lines) - len(cells))
    _require_columns(list(columns), lines[0] if lines else 1)
    return Table(columns, lines)


def read_csv_table(text: str) -> Table | None:
    """None unless a line near the top is the header of a step table."""
    if "\x1b" in text:
        text = _COLOURS.sub("", text)
    header = _find_header(text[:_HEAD_CHARACTERS].split("\n"))
    if header is None:
        return None
    names = [name for name in header.names if name]
    _require_columns(names, header.line)
    for name in names:
        if names.count(name) > 1:
            raise BadInputError(f"line {header.line}: two columns mean {name}: remove one")
    pick = itemgetter(*(place for place, name in enumerate(header.names) if name))
    rows: list[tuple[str, ...]] = []
    lines: list[int] = []
    for line, cells in _rows(text, header):
        row = pick(cells)
        if rows or not all(_UNIT.fullmatch(cell.strip()) for cell in row):
            rows.append(row)
            lines.append(line)
    if not rows:
        raise BadInputError(f"the table has a header on line {header.line}, and no rows")
    columns = {name: [row[place].strip() for row in rows] for place, name in enumerate(names)}
    return Table(columns, lines, header.separator)


@lru_cache(maxsize=1024)
def _column(name: str) -> str | None:
    return _COLUMNS.get(plain_name(unicodedata.normalize("NFKC", name)))


def _json_cell(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        # In a JSON number the point is always decimal, which a fourth digit keeps plain.
        text = repr(value)
        return f"{text}0" if _LIKE_THOUSANDS.fullmatch(text) else text
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else str(value)


def _find_missing(names: Sequence[str | None]) -> list[str]:
    """The store's own `steps` has gaps, and no memory."""
    required = ("step",) if "gap_ms" in names else _REQUIRED
    return [name for name in required if name not in names]


def _require_columns(names: Sequence[str], line: int) -> None:
    if missing := _find_missing(names):
        raise BadInputError(
            f"line {line}: there is no {missing[0]} column: "
            "a step table needs step, and peak_bytes or gap_ms"
        )


def _find_header(head: list[str]) -> _Header | None:
    """A whole header, else the likeliest part of one, so that a message can say what it lacks."""
    head = head[:200]
    declared = re.match(r'"?sep=(.)', head[0], re.IGNORECASE)
    found = [
        _Header(index + 1, separator, [_column(cell) for cell in _split(line, separator)])
        for separator in (*(declared[1] if declared else ""), *_SEPARATORS, " ")
        for index, line in enumerate(head)
        if separator in line
    ]
    whole = [header for header in found if not _find_missing(header.names)]
    if whole:
        # A title may hold the same words, but seldom with a real separator between them.
        return min(whole, key=lambda header: (header.separator == " ", header.line))
    partial = (
        header
        for header in found
        if header.separator != " " and any(name in header.names for name in _REQUIRED)
    )
    return next(partial, None)


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.lstrip("# ").rstrip()
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except (csv.Error, ValueError):
        return []


def _rows(text: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold data, each at least as wide as the header."""
    body = "".join(text.split("\n", header.line)[header.line :])
    source = io.StringIO(body)
    reader = csv.reader(
        map(_without_comment, source), delimiter=header.separator, skipinitialspace=True
    )
    width, step = len(header.names), header.names.index("step")
    last_line = header.line + body.count("\n") + 1
    end = header.line
    try:
        for cells in reader:
            line, end = end + 1, header.line + reader.line_num
            if end > line and _swallows_rows(cells, header):
                raise BadInputError(f'line {line}: a quote (") is never closed: close or remove it')
            if len(cells) == width and cells[step].isdigit():
                yield line, cells
            elif _is_data(cells, header, line):
                if any(cell.strip() for cell in cells[width:]):
                    raise BadInputError(
                        f"line {line} has {len(cells)} cells and the header {width}: "
                        f"put quotes around values that hold {header.separator!r}"
                    )
                if len(cells) < width and end == last_line:
                    raise BadInputError(f"line {line} is cut short: complete or remove it")
                yield line, cells + [""] * (width - len(cells))
    except csv.Error as error:
        raise BadInputError(f"line {end + 1}: {error}: look for an unclosed quote") from error


def _without_comment(line: str) -> str:
    is_comment = line.startswith(("# ", "##", "#\n", "```", "//"))
    return "\n" if is_comment else line


def _swallows_rows(cells: list[str], header: _Header) -> bool:
    """Whether a cell of several lines holds what look like rows of the table."""
    return any(
        line.count(header.separator) >= len(header.names) - 1 and re.search(r"[0-9]", line)
        for cell in cells
        for line in cell.split("\n")[1:]
    )


def _is_data(cells: list[str], header: _Header, line: int) -> bool:
    if _RULE.fullmatch("".join(cells)):
        return False
    if not any(cell[-1:] in "pP " and _column(cell) == "step" for cell in cells):
        return True
    names = [_column(cell) for cell in cells]
    if _find_missing(names):
        return True
    if _places(names) != _places(header.names):
        raise BadInputError(
            f"line {line}: this header differs from the one on line {header.line}: "
            "save the two tables as two files"
        )
    return False


def _places(names: list[str | None]) -> dict[int, str]:
    return {place: name for place, name in enumerate(names) if name}
