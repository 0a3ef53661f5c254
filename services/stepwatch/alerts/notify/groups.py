"""Follows each (job, run, rule) from firing to resolved, and queues the messages that are due."""

import json
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.alert_settings import OWN_JOB, OWN_RULES, AlertSettings, matches
from stepwatch.alerts.notify.content import describe, link_to
from stepwatch.alerts.notify.messages import Kind, Message, save_messages
from stepwatch.alerts.notify.senders import REFRESH_EVERY, receiver_name
from stepwatch.alerts.silences import IN_FORCE, Scope, unsilenced_workers
from stepwatch.store.database import append

_Key = tuple[str, str, str]

_FRESH_FOR = timedelta(hours=1)

# Imported history can fire for ever, so what is neither fresh nor followed stays in the database.
_FIRING = f"""
    SELECT
        job, run, rule,
        list(DISTINCT coalesce(worker, '')) AS workers,
        min(alerts.fired_at) AS fired_at,
        bool_or(
            runs.last_seen_at IS NULL OR runs.last_seen_at >= $fresh_since
            OR (job = '{OWN_JOB}' AND list_contains($own_rules, rule))
            OR (rule = 'stalled' AND coalesce(alerts.fired_at >= $fresh_since, false))) AS fresh
    FROM alerts
    LEFT JOIN runs USING (job, run)
    LEFT JOIN internal.alert_groups AS followed USING (job, run, rule)
    WHERE state = 'firing'
    GROUP BY job, run, rule
    HAVING fresh OR count(followed.id) > 0
    ORDER BY job, run, rule"""

# Times are formatted here, because a very slow leak reaches its limit after Python's last year.
_ALERTS = """
    SELECT * REPLACE (
        strftime(pending_at, $format) AS pending_at,
        strftime(fired_at, $format) AS fired_at,
        strftime(resolved_at, $format) AS resolved_at,
        strftime(limit_at, $format) AS limit_at,
        strftime(limit_earliest_at, $format) AS limit_earliest_at,
        strftime(limit_latest_at, $format) AS limit_latest_at)
    FROM alerts
    WHERE job = $job AND run = $run AND rule = $rule AND state = $state
        AND coalesce(alerts.resolved_at >= $since::TIMESTAMPTZ, true)
    ORDER BY alerts.limit_at NULLS LAST, length(worker), worker, phase, allocator"""
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S.%f+00:00"

_WAITING = "SELECT DISTINCT receiver, job, run, rule FROM internal.outbox WHERE state = 'queued'"
_IS_RUN = "SELECT 1 FROM internal.workers WHERE job = $job AND run = $run LIMIT 1"
_LAST_SERIAL = "SELECT coalesce(max(serial), 0) FROM internal.outbox"


@dataclass(frozen=True)
class _Group:
    id: str
    job: str
    run: str
    rule: str
    fired_at: datetime | None
    seen_at: datetime
    refreshed_at: datetime
    told: list[str]

    @property
    def key(self) -> _Key:
        return self.job, self.run, self.rule


@dataclass(frozen=True)
class _News:
    group: _Group
    kind: Kind
    receivers: list[str]
    unsilenced: frozenset[str] = frozenset()


def queue_due(
    db: DuckDBPyConnection, settings: AlertSettings, now: datetime, public_url: str
) -> None:
    """Call it inside a transaction. It writes nothing unless a group has changed."""
    followed = [_Group(**row) for row in _rows(db, "FROM internal.alert_groups ORDER BY seen_at")]
    unseen = {group.key: group for group in followed}
    silences = [Scope(**row) for row in _rows(db, IN_FORCE, now=now)]
    changed: list[_Group] = []
    news: list[_News] = []
    for row in _rows(db, _FIRING, fresh_since=now - _FRESH_FOR, own_rules=list(OWN_RULES)):
        key = row["job"], row["run"], row["rule"]
        before = unseen.pop(key, None)
        if unsilenced := unsilenced_workers(silences, *key, row["workers"]):
            group = before or _Group(uuid.uuid4().hex, *key, row["fired_at"], now, now, [])
            group, due = _advance(group, row["fresh"], settings, now)
            news += [_News(group, kind, names, unsilenced) for kind, names in due.items() if names]
            if group != before:
                changed.append(group)
    ended = list(unseen.values())
    news += [_News(group, "resolved", group.told) for group in ended if group.told]
    if ids := [group.id for group in changed + ended]:
        db.execute("DELETE FROM internal.alert_groups WHERE id IN (SELECT unnest(?))", [ids])
        append(db, "internal.alert_groups", pa.Table.from_pylist([vars(g) for g in changed]))
    if news:
        save_messages(db, _compose(db, news, now, public_url))


def _advance(
    group: _Group, fresh: bool, settings: AlertSettings, now: datetime
) -> tuple[_Group, dict[Kind, list[str]]]:
    """The next state of a group that fires unsilenced, and the receivers due a message."""
    types = {
        receiver_name(receiver): receiver.type
        for receiver in settings.notify
        if any(matches(group.job, pattern) for pattern in receiver.jobs)
    }
    due: dict[Kind, list[str]] = {}
    expiring = [name for name in group.told if types.get(name) == "alertmanager"]
    if expiring and now - group.refreshed_at >= REFRESH_EVERY:
        due["refresh"] = expiring
        group = replace(group, refreshed_at=now)
    if fresh and (now - group.seen_at).total_seconds() >= settings.group_seconds:
        due["firing"] = [name for name in types if name not in group.told]
        group = replace(group, told=group.told + due["firing"])
    return group, due


def _compose(
    db: DuckDBPyConnection, news: Iterable[_News], now: datetime, public_url: str
) -> list[Message]:
    [(serial,)] = db.execute(_LAST_SERIAL).fetchall()
    waiting = set(db.execute(_WAITING).fetchall())
    messages = []
    for item in news:
        group, content = item.group, _describe(db, item)
        is_run = _rows(db, _IS_RUN, job=group.job, run=group.run)
        content["url"] = link_to(public_url, (group.job, group.run) if is_run else None)
        for receiver in item.receivers:
            if item.kind == "refresh" and (receiver, *group.key) in waiting:
                continue
            # Each refresh has the id of the one before it, and so takes over its row.
            id_ = str(uuid.uuid5(uuid.UUID(group.id), f"{item.kind} {receiver}"))
            body = json.dumps({"id": id_, **content})
            serial += 1
            messages.append(Message(id_, serial, receiver, *group.key, item.kind, body, now, now))
    return messages


def _describe(db: DuckDBPyConnection, news: _News) -> dict[str, Any]:
    group = news.group
    names = {"job": group.job, "run": group.run, "rule": group.rule, "format": _TIME_FORMAT}
    if news.kind == "resolved":
        state = "resolved"
        alerts = _rows(db, _ALERTS, **names, state=state, since=group.fired_at)
    else:
        state = "firing"
        alerts = _rows(db, _ALERTS, **names, state=state, since=None)
        alerts = [alert for alert in alerts if (alert["worker"] or "") in news.unsilenced]
    return describe(*group.key, state, group.seen_at, alerts)


def _rows(db: DuckDBPyConnection, sql: str, **params: object) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = db.sql(sql, params=params).to_arrow_table().to_pylist()
    return rows
