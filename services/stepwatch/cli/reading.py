"""The commands that read the store."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_result, print_stream
from stepwatch.settings import Settings, load

if TYPE_CHECKING:
    from stepwatch.store.guard import Result


def fetch(settings: Settings, query: str, params: Mapping[str, Any]) -> "Result":
    from stepwatch.server.access import connect

    with connect(settings) as access:
        return access.query(query, params)


commands = Typer()


@commands.command()
def sql(
    query: Annotated[str, Argument(help="One SELECT, or - to read it from standard input.")],
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """Run a read-only query, whether or not a server is up. CSV and JSON hold every row."""
    from stepwatch.server.access import connect

    text = sys.stdin.read() if query == "-" else query
    settings = load(data=data, url=url)
    if style is Format.TABLE:
        print_result(fetch(settings, text, {}), style)
    else:
        with connect(settings) as access, access.stream(text, {}) as reader:
            print_stream(reader, style)
