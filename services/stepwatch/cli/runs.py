"""The `runs` command."""

from dataclasses import fields
from enum import StrEnum
from typing import Annotated

from typer import Option, Typer

from stepwatch.cli.fleet import mark_stale, reaching
from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_rows, say
from stepwatch.cli.reports import Job, as_plain, as_query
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
    from stepwatch.access.fleet import read_run
    from stepwatch.reports.layout import runs_table
    from stepwatch.reports.run_filter import RunFilter
    from stepwatch.reports.runs import Run, list_runs

    chosen, wanted = RunFilter(tags=tuple(tag or ()), host=host or ""), status and status.value
    with reaching(data, url) as (access, fleet):
        names = [field.name for field in fields(Run)]
        if fleet:
            answer = fleet.get("/v1/runs", job=job, status=wanted, tag=tag, host=host, limit=limit)
            rows, matches = answer["runs"], answer["matches"]
            names += ["shard", "stale_since"]
            shown = [read_run(row | {"status": mark_stale(row["status"], row)}) for row in rows]
        else:
            found = list_runs(as_query(access.query), job, wanted, limit, chosen)
            shown, matches = list(found.runs), found.matches
            rows = map(as_plain, shown)
        if style is not Format.TABLE:
            print_rows(names, ([row[name] for name in names] for row in rows), style)
        elif shown:
            table = runs_table(shown)
            print_table(table.headings, table.rows)
        else:
            say("No runs match." if job is not None or status or tag or host else "No runs.")
        if matches > len(shown):
            say(f"These are the newest {len(shown):,} of {matches:,} runs (see --limit).")
