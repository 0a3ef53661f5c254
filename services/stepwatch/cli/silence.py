"""The `silence` command."""

import re
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_result
from stepwatch.errors import BadInputError, UsageError
from stepwatch.settings import load

if TYPE_CHECKING:
    pass


_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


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
    from stepwatch.alerts.silences import Silence

    now = datetime.now(UTC)
    ends_at = now + _duration(length)
    if job is None and (run, worker, rule) != ("*", "*", "*"):
        raise UsageError("a silence needs --job; for all jobs, use --job '*'")
    if max(len(text or "") for text in (job, run, worker, rule, reason)) > 1000:
        raise UsageError("a silence's globs and reason may have at most 1,000 characters")
    query, params = "FROM silences WHERE ends_at > now() ORDER BY ends_at", {}
    with connect(load(data=data, url=url)) as access:
        changed = None
        if end is not None:
            rows = access.query("FROM silences WHERE id = $id", {"id": end}).table.to_pylist()
            if not rows:
                raise BadInputError(f"there is no silence with the id {end}")
            changed = Silence(**rows[0] | {"ends_at": min(rows[0]["ends_at"], now)})
        elif job is not None:
            changed = Silence(
                job=job, run=run, worker=worker, rule=rule, ends_at=ends_at, reason=reason
            )
        if changed is not None:
            access.save_silence(changed)
            query, params = "FROM silences WHERE id = $id", {"id": changed.id}
        print_result(access.query(query, params), style)


def _duration(text: str) -> timedelta:
    part = r"(\d{1,5}(?:\.\d+)?)([smhdw])"
    if not re.fullmatch(f"(?:{part}){{1,4}}", text.strip().lower()):
        raise UsageError(f"{text!r} is not a length of time such as 30m, 2h or 1d")
    return timedelta(seconds=sum(float(n) * _UNITS[u] for n, u in re.findall(part, text.lower())))
