"""The commands that read the store."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_result, say
from stepwatch.settings import Settings, load

if TYPE_CHECKING:
    from stepwatch.store.guard import Result

_ALERTS = """
    SELECT * FROM alerts WHERE $job::VARCHAR IS NULL OR job = $job
    ORDER BY state = 'resolved', fired_at DESC, job, run, worker"""
_ALERTS_IN_BRIEF = f"SELECT state, rule, job, run, worker, phase, summary FROM ({_ALERTS})"


def fetch(settings: Settings, query: str, params: Mapping[str, Any]) -> "Result":
    from stepwatch.server.access import connect

    with connect(settings) as access:
        return access.query(query, params)


def sql(
    query: Annotated[str, Argument(help="One SELECT, or - to read it from standard input.")],
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """Run a read-only query, whether or not a server is up."""
    text = sys.stdin.read() if query == "-" else query
    print_result(fetch(load(data=data, url=url), text, {}), style)


def alerts(
    job: Annotated[str | None, Option(help="Only this job's.")] = None,
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """List alerts, the open ones first."""
    query = _ALERTS_IN_BRIEF if style is Format.TABLE else _ALERTS
    result = fetch(load(data=data, url=url), query, {"job": job})
    if style is Format.TABLE and not result.table.num_rows:
        say("No alerts.")
    else:
        print_result(result, style)
