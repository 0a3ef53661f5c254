"""How the commands for runs, alerts and silences reach every shard, or say that they do not."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwatch.cli.output import say
from stepwatch.settings import load

if TYPE_CHECKING:
    from stepwatch.access.connect import Access
    from stepwatch.access.fleet import FleetAccess


@contextmanager
def reaching(data: Path | None, url: str | None) -> Iterator[tuple["Access", "FleetAccess | None"]]:
    """The store, and its fleet if it is a running shard. Leaving names what was left out."""
    from stepwatch.access.connect import connect
    from stepwatch.access.fleet import find_fleet
    from stepwatch.access.local import LocalAccess

    with connect(load(data=data, url=url)) as access:
        fleet = find_fleet(access)
        if isinstance(access, LocalAccess):
            for place in access.query("FROM internal.shard", {}).table.to_pylist():
                say(
                    f"This folder has only shard {place['shard']} of {place['shards']} shards. "
                    "For all of them, give --url the address of one that is running."
                )
        yield access, fleet
    for absent in fleet.missing.values() if fleet else ():
        say(_describe(absent))


def mark_stale(state: str, row: dict[str, Any]) -> str:
    return f"{state} (stale)" if row["stale_since"] else state


def _describe(absent: dict[str, Any]) -> str:
    where = f" at {absent['url']}" if absent["url"] else ""
    text = f"Shard {absent['shard']}{where} {absent['problem']}."
    if absent["stale_since"] is None:
        return f"{text} Nothing is remembered of it, so its runs and alerts are missing."
    moment = f"{datetime.fromisoformat(absent['stale_since']):%Y-%m-%d %H:%M:%S} UTC"
    cut = ", without the oldest that had ended" if absent["is_cut"] else ""
    return f"{text} Its runs and alerts are stale: they are taken as they were at {moment}{cut}."
