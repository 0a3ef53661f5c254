"""Tables for people to read, in which no text can act as markup or as a terminal's command."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NARROWEST_COLUMN = 12


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_table(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Long text wraps in a terminal. Nothing is cut, and in a pipe nothing wraps."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[_cell(value) for value in row] for row in [names, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(cells[0]):
        numeric = any(type(row[index]) in (int, float) for row in rows[:20])
        table.add_column(Text(name), justify="right" if numeric else "left", overflow="fold")
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    console = Console()
    needed = sum(min(width, _NARROWEST_COLUMN) + 2 for width in widths)
    if not sys.stdout.isatty() or needed > console.width:
        console = Console(width=sum(2 * width + 2 for width in widths))
    console.print(table)


def _cell(value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, float):
        return f"{value:.3f}".rstrip("0").rstrip(".") if 1 <= abs(value) < 1e15 else f"{value:.4g}"
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
