"""Results go to standard output, and messages to standard error. Users' text stays text."""

import sys
from collections.abc import Iterable
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from stepwatch.cli.options import Format
from stepwatch.terminal import print_table, printable

if TYPE_CHECKING:
    import pyarrow

    from stepwatch.queries.guard import Result


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_result(result: "Result", style: Format) -> None:
    from stepwatch.store.render import plain_rows

    print_rows(result.table.column_names, plain_rows(result.table), style)
    if result.truncated:
        say(f"The result was cut at the limit of {len(result.table):,} rows (see query_rows).")


def print_stream(reader: "pyarrow.RecordBatchReader", style: Format) -> None:
    from stepwatch.store.render import plain_rows

    print_rows(reader.schema.names, chain.from_iterable(map(plain_rows, reader)), style)


def print_rows(names: list[str], rows: Iterable[list[Any]], style: Format) -> None:
    """JSON and CSV are printed as the rows come. If they fail, the JSON is left unclosed."""
    rows = iter(rows)
    # A result that fails at once prints nothing.
    rows = chain(list(islice(rows, 1)), rows)
    if style is Format.JSON:
        from stepwatch.store.render import to_json

        keys = _distinct(names)
        sys.stdout.write("[")
        for index, row in enumerate(rows):
            line = to_json(dict(zip(keys, row, strict=True)))
            sys.stdout.write(f",\n {line}" if index else line)
        print("]")
    elif style is Format.CSV:
        from stepwatch.store.render import write_csv

        write_csv(sys.stdout, chain([names], rows))
    else:
        print_table(names, list(rows))


def _distinct(names: list[str]) -> list[str]:
    keys: list[str] = []
    for name in names:
        key, copy = name, 0
        while key in keys or (copy and key in names):
            copy += 1
            key = f"{name}_{copy}"
        keys.append(key)
    return keys
