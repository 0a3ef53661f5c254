"""Turns what is due into rows of the outbox."""

import json
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from duckdb import DuckDBPyConnection

from stepwatch.alerts.notify.content import Row, describe, link_to
from stepwatch.alerts.notify.group_state import Group
from stepwatch.alerts.notify.messages import Message
from stepwatch.alerts.notify.topics import CRITICAL, Kind, highest_severity

# Times are formatted here, because a very slow leak reaches its limit after Python's last year.
_ALERTS = f"""
    SELECT
        coalesce(epoch_us(alerts.fired_at), 0) AS fired_us,
        COLUMNS(lambda name: NOT ends_with(name, '_at')),
        strftime(COLUMNS('.*_at$'), $format) AS '\\0'
    FROM alerts
    WHERE job = $job AND run = $run AND rule = $rule AND state = $state
    ORDER BY
        severity IS DISTINCT FROM '{CRITICAL}', alerts.limit_at NULLS LAST,
        length(worker), worker, phase, allocator"""
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S.%f+00:00"

_WAITING = "SELECT DISTINCT receiver, job, run, rule FROM internal.outbox WHERE state = 'queued'"
_IS_RUN = "SELECT 1 FROM internal.workers WHERE job = ? AND run = ? LIMIT 1"
_SHARD = "SELECT shard FROM internal.shard"
_LAST_SERIAL = "SELECT coalesce(max(serial), 0) FROM internal.outbox"


@dataclass(frozen=True)
class Due:
    """A message that the receiver named `to` is owed. `workers` are the unsilenced ones."""

    group: Group
    to: str
    kind: Kind
    known: Sequence[str]
    news: Sequence[str] = ()
    workers: frozenset[str] = frozenset()


def compose(
    db: DuckDBPyConnection, due: Iterable[Due], now: datetime, public_url: str
) -> list[Message]:
    [(serial,)] = db.execute(_LAST_SERIAL).fetchall()
    waiting = set(db.execute(_WAITING).fetchall())
    contents: dict[tuple[str, Kind, str], dict[str, Any]] = {}
    messages = []
    for item in due:
        group = item.group
        if item.kind == "refresh" and (item.to, *group.key) in waiting:
            continue
        severity = highest_severity([*item.known, *item.news])
        if (shared := (group.id, item.kind, severity)) not in contents:
            content = describe(*group.key, item.kind, severity, group.seen_at, _alerts(db, item))
            is_run = db.execute(_IS_RUN, [group.job, group.run]).fetchall()
            content["url"] = link_to(public_url, (group.job, group.run) if is_run else None)
            # An alert of no run, such as `dead_letters`, can fire under one name on several shards.
            if not is_run and (places := db.execute(_SHARD).fetchall()):
                shard = places[0][0]
                content |= {"shard": shard, "title": f"{content['title']} (shard {shard})"}
            contents[shared] = content
        # A refresh, or a message that a silence put off, takes over the row of the one before it.
        about = [] if item.kind == "firing" else item.news
        id_ = str(uuid.uuid5(uuid.UUID(group.id), " ".join([item.kind, item.to, *about])))
        serial += 1
        messages.append(
            Message(
                id_,
                serial,
                item.to,
                *group.key,
                started_at=group.seen_at,
                kind=item.kind,
                known=list(item.known),
                news=list(item.news),
                body=json.dumps({"id": id_, **contents[shared]}),
                queued_at=now,
                next_attempt_at=now,
            )
        )
    return messages


def _alerts(db: DuckDBPyConnection, item: Due) -> list[Row]:
    """The rows that the message is about, the most important first."""
    group, resolved = item.group, item.kind == "resolved"
    params = {"job": group.job, "run": group.run, "rule": group.rule, "format": _TIME_FORMAT}
    params["state"] = "resolved" if resolved else "firing"
    alerts: list[Row] = []
    for alert in db.sql(_ALERTS, params=params).to_arrow_table().to_pylist():
        worker, fired_us = alert["worker"] or "", alert.pop("fired_us")
        if fired_us in group.members.get(worker, ()) if resolved else worker in item.workers:
            alerts.append(alert)
    if item.kind == "joined":
        newcomers = set(group.newcomers)
        alerts.sort(key=lambda alert: (alert["worker"] or "") not in newcomers)
    return alerts
