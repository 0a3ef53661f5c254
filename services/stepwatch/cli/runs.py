"""The `runs` command."""

from enum import StrEnum
from typing import Annotated

from typer import Option, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import say
from stepwatch.cli.reports import Job, print_records, querying
from stepwatch.terminal import print_table


class Status(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"
    LOST = "lost"


commands = Typer()


@commands.command()
def runs(
    job: Job = None,
    status: Annotated[Status | None, Option(help="Only runs with this status.")] = None,
    tag: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Only runs with this tag. It may be repeated."),
    ] = None,
    host: Annotated[str | None, Option(help="Only runs that had a worker on this host.")] = None,
    limit: Annotated[int, Option(min=1, max=100_000, help="How many runs to list.")] = 50,
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """List runs, the newest first."""
    from stepwatch.reports.layout import runs_table
    from stepwatch.reports.run_filter import RunFilter
    from stepwatch.reports.runs import Run, list_runs

    chosen = RunFilter(tags=tuple(tag or ()), host=host or "")
    with querying(data, url) as query:
        found = list_runs(query, job, status and status.value, limit, chosen)
    if style is not Format.TABLE:
        print_records(Run, found.runs, style)
    elif found.runs:
        table = runs_table(found.runs)
        print_table(table.headings, table.rows)
    else:
        say("No runs match." if job is not None or status or tag or host else "No runs.")
    if found.matches > len(found.runs):
        say(f"These are the newest {len(found.runs):,} of {found.matches:,} runs (see --limit).")
