"""The `sql` command."""

import sys
from typing import Annotated

from typer import Argument, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_result, print_stream
from stepwatch.settings import load

commands = Typer()


@commands.command()
def sql(
    query: Annotated[str, Argument(help="One SELECT, or - to read it from standard input.")],
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """Run a read-only query, whether or not a server is up. CSV and JSON hold every row."""
    from stepwatch.access.connect import connect

    text = sys.stdin.read() if query == "-" else query
    settings = load(data=data, url=url)
    if style is Format.TABLE:
        # Printed once the folder is free again, since a pager can block for long.
        with connect(settings) as access:
            result = access.run_sql(text)
        print_result(result, style)
    else:
        with connect(settings) as access, access.stream(text, {}) as reader:
            print_stream(reader, style)
