"""The `alerts` command."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from stepwatch.cli.fleet import mark_stale, reaching
from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_result, print_rows, say

if TYPE_CHECKING:
    from stepwatch.access.fleet import FleetAccess
    from stepwatch.queries.guard import Result


Job = Annotated[str | None, Option(help="Only this job's.")]


_IN_BRIEF = ["state", "severity", "rule", "job", "run", "worker", "fired_step", "summary"]


commands = Typer()


@commands.command()
def alerts(
    job: Job = None, style: Output = Format.TABLE, data: Data = None, url: Url = None
) -> None:
    """List alerts, the open ones first."""
    from stepwatch.alerts.silences import IN_FORCE, Scope, mark_silenced
    from stepwatch.reports.alerts import OF_JOB

    with reaching(data, url) as (access, fleet):
        if fleet:
            _print_all_shards(fleet, job, style)
            return
        result = access.query(OF_JOB, {"job": job})
        if style is Format.TABLE and result.table.num_rows:
            in_force = access.query(IN_FORCE, {"now": datetime.now(UTC).isoformat()})
            silences = [Scope(**row) for row in in_force.table.to_pylist()]
            result = replace(result, table=mark_silenced(result.table, silences))
    print_alerts(result, style)


def _print_all_shards(fleet: "FleetAccess", job: str | None, style: Format) -> None:
    from stepwatch.alerts.silences import Scope, describe_state

    answer = fleet.get("/v1/alerts", job=job)
    rows = answer["alerts"]
    if style is not Format.TABLE:
        print_rows(answer["columns"], (list(row.values()) for row in rows), style)
    elif rows:
        in_force = fleet.get("/v1/silences")["silences"]
        silences = [Scope(*(row[name] for name in Scope._fields)) for row in in_force]
        for row in rows:
            row["state"] = mark_stale(describe_state(row, silences), row)
        print_rows(_IN_BRIEF, ([row[name] for name in _IN_BRIEF] for row in rows), style)
    else:
        say("No alerts.")
    if answer["truncated"]:
        say(f"The list was cut at {len(rows):,} alerts (see --job).")


def print_alerts(result: "Result", style: Format) -> None:
    if style is not Format.TABLE:
        print_result(result, style)
    elif result.table.num_rows:
        print_result(replace(result, table=result.table.select(_IN_BRIEF)), style)
    else:
        say("No alerts.")
