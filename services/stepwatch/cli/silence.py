"""The `silence` command."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_result, say
from stepwatch.errors import BadInputError, UsageError
from stepwatch.settings import load

if TYPE_CHECKING:
    from stepwatch.access.connect import Access
    from stepwatch.alerts.silences import Scope
    from stepwatch.queries.guard import Result

_IN_FORCE = "FROM silences WHERE ends_at > now() ORDER BY ends_at"
_WITH_ID = "FROM silences WHERE id = $id"

commands = Typer()


@commands.command()
def silence(
    job: Annotated[str | None, Option(help="A glob. Without it, silences are listed.")] = None,
    run: Annotated[str, Option(help="A glob.")] = "*",
    worker: Annotated[str, Option(help="A glob.")] = "*",
    rule: Annotated[str, Option(help="A glob.")] = "*",
    length: Annotated[str, Option("--for", help="How long, as in 30m, 2h or 1d.")] = "2h",
    reason: Annotated[str | None, Option(help="For your colleagues.")] = None,
    end: Annotated[str | None, Option(metavar="ID", help="End this silence now.")] = None,
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """Hold back notifications for a while. The alerts are still recorded."""
    from stepwatch.access.connect import connect
    from stepwatch.alerts.silences import Silence, parse_length

    now = datetime.now(UTC)
    try:
        ends_at = now + parse_length(length)
    except BadInputError as error:
        raise UsageError(str(error)) from error
    if job is None and (run, worker, rule) != ("*", "*", "*"):
        raise UsageError("a silence needs --job; for all jobs, use --job '*'")
    if max(len(text or "") for text in (job, run, worker, rule, reason)) > 1000:
        raise UsageError("a silence's globs and reason may have at most 1,000 characters")
    with connect(load(data=data, url=url)) as access:
        if end is not None:
            rows = access.query(_WITH_ID, {"id": end}).table.to_pylist()
            if not rows:
                raise BadInputError(f"there is no silence with the id {end}")
            access.save_silence(Silence(**rows[0] | {"ends_at": min(rows[0]["ends_at"], now)}))
            print_result(access.query(_WITH_ID, {"id": end}), style)
        elif job is not None:
            saved = access.save_silence(
                Silence(job=job, run=run, worker=worker, rule=rule, ends_at=ends_at, reason=reason)
            )
            print_result(access.query(_WITH_ID, {"id": saved.id}), style)
            _say_coverage(access, saved.scope)
        else:
            listed = access.query(_IN_FORCE, {})
            print_result(_add_counts(access, listed) if style is Format.TABLE else listed, style)


def _say_coverage(access: "Access", scope: "Scope") -> None:
    from stepwatch.alerts.silence_scopes import KnownNames

    known = KnownNames(lambda sql, params: access.query(sql, params).table)
    say(f"It covers {known.count_covered(scope)}.")
    if reason := known.explain_unmatched(scope):
        say(reason)


def _add_counts(access: "Access", silences: "Result") -> "Result":
    import pyarrow as pa

    from stepwatch.alerts.silence_scopes import KnownNames
    from stepwatch.alerts.silences import Silence

    known = KnownNames(lambda sql, params: access.query(sql, params).table)
    counts = [
        known.count_covered(Silence(**row).scope).alerts for row in silences.table.to_pylist()
    ]
    table = silences.table.append_column("open_alerts", pa.array(counts, pa.int64()))
    return replace(silences, table=table)
