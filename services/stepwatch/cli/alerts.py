"""The `alerts` command."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_result, say
from stepwatch.settings import load

if TYPE_CHECKING:
    from stepwatch.queries.guard import Result


Job = Annotated[str | None, Option(help="Only this job's.")]


_ALERTS = """
    FROM alerts WHERE $job::VARCHAR IS NULL OR job = $job
    ORDER BY list_position(['firing', 'pending'], state), pending_at DESC, job, run, worker"""


_IN_BRIEF = ["state", "severity", "rule", "job", "run", "worker", "fired_step", "summary"]


commands = Typer()


@commands.command()
def alerts(
    job: Job = None, style: Output = Format.TABLE, data: Data = None, url: Url = None
) -> None:
    """List alerts, the open ones first."""
    from stepwatch.access.connect import connect
    from stepwatch.alerts.silences import IN_FORCE, Scope, mark_silenced

    with connect(load(data=data, url=url)) as access:
        result = access.query(_ALERTS, {"job": job})
        if style is Format.TABLE and result.table.num_rows:
            in_force = access.query(IN_FORCE, {"now": datetime.now(UTC).isoformat()})
            silences = [Scope(**row) for row in in_force.table.to_pylist()]
            result = replace(result, table=mark_silenced(result.table, silences))
    print_alerts(result, style)


def print_alerts(result: "Result", style: Format) -> None:
    if style is not Format.TABLE:
        print_result(result, style)
    elif result.table.num_rows:
        print_result(replace(result, table=result.table.select(_IN_BRIEF)), style)
    else:
        say("No alerts.")
