"""The `silence` command."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer

from stepwatch.cli.fleet import reaching
from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_rows, say
from stepwatch.errors import BadInputError, UsageError

if TYPE_CHECKING:
    from stepwatch.access.connect import Access
    from stepwatch.access.fleet import FleetAccess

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
    from stepwatch.alerts.silence_scopes import Coverage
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
    with reaching(data, url) as (access, fleet):
        if end is None and job is None:
            listed = _list(access, fleet, None, with_counts=style is Format.TABLE)
            names = [*Silence.model_fields, *(["open_alerts"] if style is Format.TABLE else [])]
            _print(names, listed, style)
            return
        if job is not None and end is None:
            new = Silence(
                job=job, run=run, worker=worker, rule=rule, ends_at=ends_at, reason=reason
            )
        elif found := _list(access, fleet, end, with_counts=False):
            old = Silence(**{name: found[0][name] for name in Silence.model_fields})
            new = old.model_copy(update={"ends_at": min(old.ends_at, now)})
        else:
            raise BadInputError(f"there is no silence with the id {end}")
        [saved] = _list(access, fleet, access.save_silence(new).id, with_counts=end is None)
        _print(list(Silence.model_fields), [saved], style)
        if end is None:
            say(f"It covers {Coverage(saved['open_alerts'], saved['open_runs'])}.")
            if saved["unmatched"]:
                say(saved["unmatched"])
        for shard, absent in fleet.missing.items() if fleet else ():
            when = "when it answers again" if absent["url"] else "only from a shard that lists it"
            say(f"Shard {shard} gets this change {when}.")


def _list(
    access: "Access", fleet: "FleetAccess | None", wanted: str | None, *, with_counts: bool
) -> list[dict[str, Any]]:
    """Those in force, or the one with this id, as plain values."""
    from stepwatch.alerts.silence_scopes import KnownNames, list_silences
    from stepwatch.store.render import plain

    def query(sql: str, params: Mapping[str, Any]) -> Any:
        return access.query(sql, params).table

    if fleet:
        return list(fleet.get("/v1/silences", id=wanted)["silences"])
    return list(plain(list_silences(query, KnownNames(query) if with_counts else None, wanted)))


def _print(names: list[str], silences: list[dict[str, Any]], style: Format) -> None:
    print_rows(names, ([row[name] for name in names] for row in silences), style)
