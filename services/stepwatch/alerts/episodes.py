"""Findings into episodes: pending, firing, resolved. One that never fires leaves no row."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.alerts.findings import Finding, Key, as_time
from stepwatch.store.database import append

_KEY = ", ".join(Key._fields)
_OPEN = "FROM alerts WHERE state <> 'resolved'"
_RESOLVED = f"SELECT {_KEY}, max(resolved_at) FROM alerts WHERE state = 'resolved' GROUP BY ALL"
_FORGET = f"""
    DELETE FROM alerts USING changed
    WHERE state <> 'resolved' AND {
    " AND ".join(f"alerts.{name} IS NOT DISTINCT FROM changed.{name}" for name in Key._fields)
}"""


@dataclass(slots=True)
class Alert:
    job: str
    run: str
    worker: str | None
    phase: str | None
    allocator: str | None
    rule: str
    state: str
    pending_at: datetime
    fired_at: datetime | None = None
    fired_step: int | None = None
    resolved_at: datetime | None = None
    resolved_step: int | None = None
    onset_step: int | None = None
    bytes_per_step: float | None = None
    bytes_per_hour: float | None = None
    limit_at: datetime | None = None
    limit_earliest_at: datetime | None = None
    limit_latest_at: datetime | None = None
    other_workers: int | None = None
    cause: str | None = None
    summary: str = ""


class Episodes:
    """Empty for a backtest; loaded from the store and saved to it for a live pass."""

    def __init__(self) -> None:
        self.open: dict[Key, Alert] = {}
        self._closed: list[Alert] = []
        self._changed: set[Key] = set()
        self._resolved_at: dict[Key, datetime] = {}
        self._workers: dict[Key, set[str | None]] = defaultdict(set)

    @classmethod
    def load(cls, db: DuckDBPyConnection) -> "Episodes":
        episodes = cls()
        for row in db.sql(_OPEN).to_arrow_table().to_pylist():
            episodes._add(Key(*(row[name] for name in Key._fields)), Alert(**row))
        episodes._resolved_at = {Key(*key): at for *key, at in db.execute(_RESOLVED).fetchall()}
        return episodes

    def count_others(self, key: Key) -> int:
        """How many other workers have this same trouble now."""
        workers = self._workers[key._replace(worker=None)]
        return len(workers) - (key.worker in workers)

    def apply(self, finding: Finding) -> None:
        """What is older than the last change is a replay, such as a second import, and ignored."""
        key, at = finding.key, as_time(finding.seconds)
        alert = self.open.get(key)
        if key in self._resolved_at and at <= self._resolved_at[key]:
            return
        if alert is not None and at < (alert.fired_at or alert.pending_at):
            return
        if finding.state == "quiet":
            if alert is not None and alert.state == "firing":
                alert.state, alert.resolved_at, alert.resolved_step = "resolved", at, finding.step
                self._closed.append(alert)
            self.forget(key)
            return
        if alert is None:
            alert = self._add(key, Alert(*key, "pending", at))
        if finding.state == "firing" and alert.state == "pending":
            alert.state, alert.fired_at, alert.fired_step = "firing", at, finding.step
        alert.summary = finding.summary
        for name, value in finding.figures.items():
            setattr(alert, name, value)
        self._changed.add(key)

    def forget(self, key: Key) -> None:
        if self.open.pop(key, None) is not None:
            self._workers[key._replace(worker=None)].discard(key.worker)
            self._changed.add(key)

    def changed_rows(self, db: DuckDBPyConnection) -> pa.Table:
        alerts = self._closed + [self.open[key] for key in self._changed if key in self.open]
        schema = db.sql("FROM alerts LIMIT 0").to_arrow_table().schema
        columns = {name: [getattr(alert, name) for alert in alerts] for name in schema.names}
        return pa.table(columns, schema)

    def save(self, db: DuckDBPyConnection) -> None:
        if self._changed:
            keys = [pa.array(column, pa.string()) for column in zip(*self._changed, strict=True)]
            db.register("changed", pa.table(keys, list(Key._fields)))
            db.execute(_FORGET)
            append(db, "alerts", self.changed_rows(db))

    def _add(self, key: Key, alert: Alert) -> Alert:
        self.open[key] = alert
        self._workers[key._replace(worker=None)].add(key.worker)
        return alert
