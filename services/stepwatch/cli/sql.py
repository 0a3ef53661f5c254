"""The `sql` command."""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_result, print_stream, say
from stepwatch.errors import UsageError
from stepwatch.settings import load
from stepwatch.wire.scope import OneShard

if TYPE_CHECKING:
    import pyarrow

    from stepwatch.access.connect import Access
    from stepwatch.access.lake import LakeAccess

commands = Typer()


@commands.command()
def sql(
    query: Annotated[str, Argument(help="One SELECT, or - to read it from standard input.")],
    lake: Annotated[
        bool, Option("--lake", help="Ask the whole fleet's lake, which the `lake` setting names.")
    ] = False,
    spark: Annotated[
        str | None,
        Option(metavar="sc://HOST:PORT", help="Ask the lake through Spark Connect, in Spark SQL."),
    ] = None,
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """Run a read-only query, whether or not a server is up. CSV and JSON hold every row."""
    text = sys.stdin.read() if query == "-" else query
    opened = _open(lake, spark, data, url)
    if style is Format.TABLE:
        # Printed once the folder is free again, since a pager can block for long.
        with opened as access:
            result = access.run_sql(text)
        _say_if_one_shard(result.table.schema)
        print_result(result, style)
    else:
        with opened as access, access.stream(text, {}) as reader:
            _say_if_one_shard(reader.schema)
            print_stream(reader, style)


def _open(
    lake: bool, spark: str | None, data: Path | None, url: str | None
) -> "AbstractContextManager[Access | LakeAccess]":
    if not lake and spark is None:
        from stepwatch.access.connect import connect

        return connect(load(data=data, url=url))
    if data is not None or url is not None:
        raise UsageError("a query of the lake asks no store, so leave out --url and --data")
    from stepwatch.access.lake import LakeAccess

    access = LakeAccess(load(), spark)
    say(access.freshness.describe())
    return nullcontext(access)


def _say_if_one_shard(schema: "pyarrow.Schema") -> None:
    if shard := OneShard.find(schema.metadata):
        say(shard.describe())
