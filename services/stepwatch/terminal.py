"""Tables for people to read, in which no text can act as markup or as a terminal's command."""

import re
import shutil
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NARROWEST_COLUMN = 12
_MOST_WRAPPED_ROWS = 500
_BARS = "▁▂▃▄▅▆▇█"


class Figure(str):
    """A number with its unit, which a table aligns as it does numbers."""


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def sparkline(values: Sequence[float | None]) -> str:
    """A bar for each value, from the lowest to the highest. An unknown value is a dot."""
    known = [value for value in values if value is not None]
    low, high = min(known, default=0), max(known, default=0)
    scale = (len(_BARS) - 1) / (high - low) if high > low else 0
    return "".join("·" if v is None else _BARS[round((v - low) * scale)] for v in values)


def print_table(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Nothing is cut. Long text wraps in a terminal, unless the table is far too large for it."""
    from rich.cells import cell_len

    cells = [[_cell(value) for value in row] for row in [names, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    numeric = [any(_is_number(row[i]) for row in rows[:20]) for i in range(len(names))]
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else 0
    narrowest = sum(min(width, _NARROWEST_COLUMN) + 2 for width in widths)
    if narrowest <= room < sum(widths) + 2 * len(widths) and len(rows) <= _MOST_WRAPPED_ROWS:
        _print_wrapped(cells, numeric)
        return
    for row in [cells[0], ["─" * width for width in widths], *cells[1:]]:
        gaps = (" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True))
        padded = zip(row, gaps, numeric, strict=True)
        print(
            "  ".join(gap + text if right else text + gap for text, gap, right in padded).rstrip()
        )


def _print_wrapped(cells: list[list[str]], numeric: list[bool]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name, right in zip(cells[0], numeric, strict=True):
        table.add_column(Text(name), justify="right" if right else "left", overflow="fold")
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    Console().print(table)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal | Figure) and not isinstance(value, bool)


def _cell(value: Any) -> str:
    import simplejson

    if value is None:
        return "NULL"
    if isinstance(value, float):
        return f"{value:.3f}".rstrip("0").rstrip(".") if 1 <= abs(value) < 1e15 else f"{value:.4g}"
    if isinstance(value, str):
        return printable(value)
    return printable(simplejson.dumps(value, ensure_ascii=False, allow_nan=True))
