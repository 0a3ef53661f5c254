"""The `export` command."""

from datetime import UTC, datetime
from typing import Annotated

from typer import Argument, Option, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_rows, say
from stepwatch.errors import UsageError
from stepwatch.settings import load
from stepwatch.wire.scope import OneShard

commands = Typer()


@commands.command()
def export(
    dest: Annotated[str, Argument(help="A folder, or a URI such as s3://bucket/path.")],
    job: Annotated[str | None, Option(help="Only this job's rows.")] = None,
    run: Annotated[str | None, Option(help="Only this run's rows.")] = None,
    since: Annotated[
        str | None, Option(metavar="TIME", help="From this ISO 8601 date or time, by default UTC.")
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Before this date or time.")] = None,
    tables: Annotated[
        list[str] | None, Option("--table", help="Only this table. It can be repeated.")
    ] = None,
    replace: Annotated[
        bool, Option("--replace", help="Overwrite an export that selected other rows.")
    ] = False,
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """Write the tables as Parquet, a folder each, for DuckDB, Polars or Spark."""
    from stepwatch.access.connect import connect
    from stepwatch.store.export import export as write_tables
    from stepwatch.store.selection import Selection

    start, end = _moment(since), _moment(until)
    if start and end and start >= end:
        raise UsageError("--since must be before --until")
    selection = Selection(job, run, start, end)
    with connect(load(data=data, url=url)) as access:
        with access.stream("SELECT 1", {}) as probe:
            shard = OneShard.find(probe.read_all().schema.metadata)
        written = write_tables(access.stream, dest, selection, tables or (), replace)
    rows = [
        [name, table.rows, len(table.files), table.size_bytes] for name, table in written.items()
    ]
    print_rows(["table", "rows", "files", "size_bytes"], rows, style)
    if not any(table.rows for table in written.values()):
        say("No rows matched, so the files hold only the columns.")
    if shard:
        say(shard.describe("the lake's tables, or stepwatch sql --lake", "export"))


def _moment(text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError) as error:
        raise UsageError(
            f"{text!r} is not a time such as 2030-01-31 or 2030-01-31T12:00Z"
        ) from error
