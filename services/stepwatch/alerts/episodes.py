"""Findings into alerts: pending, firing, resolved. One that never fires leaves no row."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from stepwatch.alerts.contract import Alert, Finding, Key, Rule, as_time
from stepwatch.alerts.database import Database, Write
from stepwatch.alerts.points import tabulate

_SAME_KEY = " AND ".join(f"a.{name} IS NOT DISTINCT FROM b.{name}" for name in Key._fields)
_OPEN = f"""
    SELECT a.*, figures FROM alerts AS a LEFT JOIN internal.fired_figures AS b ON {_SAME_KEY}
    WHERE state <> 'resolved' AND list_contains($rules, a.rule)
    ORDER BY state, a.allocator = 'heap', limit_at, fired_at"""
_REPLACE = f"""
    DELETE FROM alerts AS a USING changed AS b WHERE state <> 'resolved' AND {_SAME_KEY};
    DELETE FROM internal.fired_figures AS a USING changed AS b WHERE {_SAME_KEY};
    INSERT INTO alerts BY NAME FROM found;
    INSERT INTO internal.fired_figures BY NAME FROM lasting"""
_SUBJECTS = ("worker", "phase", "allocator")
_FORECAST = ("limit_at", "limit_earliest_at", "limit_latest_at")


def key_of(alert: Alert) -> Key:
    return Key(alert.job, alert.run, alert.worker, alert.phase, alert.allocator, alert.rule)


class Episodes:
    """Some rules' alerts. Empty for a backtest; loaded and saved for a live pass."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = {rule.name: rule for rule in rules}
        self.open: dict[str, dict[Key, Alert]] = {name: {} for name in self._rules}
        self._lasting: dict[Key, Mapping[str, Any]] = {}
        self._stored: dict[Key, list[Key]] = {}
        self._closed: list[Alert] = []
        self._changed: set[Key] = set()

    @classmethod
    def load(cls, db: Database, rules: Sequence[Rule]) -> "Episodes":
        episodes = cls(rules)
        params = {"rules": list(episodes.open)}
        for row in db.sql(_OPEN, params=params).to_arrow_table().to_pylist():
            lasting, alert = row.pop("figures"), Alert(**row)
            subject = episodes.identify(key_of(alert))
            episodes._stored.setdefault(subject, []).append(key_of(alert))
            if subject in episodes.open[alert.rule]:
                # An earlier release told them apart. The most urgent goes on for both.
                episodes._changed.add(subject)
                episodes._close(alert, Finding(subject, "quiet", 0))
                continue
            episodes.open[alert.rule][subject] = alert
            if lasting:
                episodes._lasting[subject] = json.loads(lasting)
        return episodes

    @classmethod
    def resume(cls, rules: Sequence[Rule], alerts: Iterable[Alert]) -> "Episodes":
        """With those of the alerts that these rules made. It is not for saving."""
        episodes = cls(rules)
        for alert in alerts:
            if alert.rule in episodes.open:
                episodes.open[alert.rule][episodes.identify(key_of(alert))] = alert
        return episodes

    def list_open(self) -> list[Alert]:
        return [alert for alerts in self.open.values() for alert in alerts.values()]

    def identify(self, key: Key) -> Key:
        """Without what does not tell that rule's alerts apart."""
        subjects = self._rules[key.rule].subjects
        worker, phase, allocator = (getattr(key, n) if n in subjects else None for n in _SUBJECTS)
        return Key(key.job, key.run, worker, phase, allocator, key.rule)

    def is_stored(self, subject: Key) -> bool:
        return subject in self._stored

    def apply(self, finding: Finding) -> None:
        key, subject, at = finding.key, self.identify(finding.key), as_time(finding.seconds)
        alert = self.open[key.rule].get(subject)
        if finding.state == "quiet":
            if alert is not None:
                self._close(alert, finding, self._lasting.get(subject))
                self.forget(subject)
            return
        if alert is None:
            severity = self._rules[key.rule].severity
            alert = self.open[key.rule][subject] = Alert(*key, "pending", at, severity=severity)
        if finding.state == "firing" and alert.state == "pending":
            alert.state, alert.fired_at, alert.fired_step = "firing", at, finding.step
            if finding.lasting:
                self._lasting[subject] = finding.lasting
        alert.worker, alert.phase, alert.allocator = key[2:5]
        alert.summary = finding.summary
        for name, value in finding.figures.items():
            setattr(alert, name, value)
        self._changed.add(subject)

    def forget(self, subject: Key) -> None:
        del self.open[subject.rule][subject]
        self._lasting.pop(subject, None)
        self._changed.add(subject)

    def _close(
        self, alert: Alert, finding: Finding, lasting: Mapping[str, Any] | None = None
    ) -> None:
        if alert.fired_at is None:
            return
        alert.state, alert.resolved_step = "resolved", finding.step
        alert.resolved_at = max(as_time(finding.seconds), alert.fired_at)
        for name, value in {**dict.fromkeys(_FORECAST), **(lasting or {})}.items():
            setattr(alert, name, value)
        words = (alert.summary, lasting and alert.cause, finding.summary)
        alert.summary = " ".join(part for part in words if isinstance(part, str) and part)
        self._closed.append(alert)

    def list_changed(self, db: Database) -> pa.Table:
        still_open = [self.open[key.rule].get(key) for key in self._changed]
        alerts = [*self._closed, *filter(None, still_open)]
        schema = db.sql("FROM alerts LIMIT 0").to_arrow_table().schema
        columns = {name: [getattr(alert, name) for alert in alerts] for name in schema.names}
        return pa.table(columns, schema)

    def list_writes(self, db: Database) -> list[Write]:
        if not self._changed:
            return []
        stored = [key for subject in self._changed for key in self._stored.get(subject, ())]
        lasting = [
            (*key_of(self.open[subject.rule][subject]), json.dumps(self._lasting[subject]))
            for subject in self._changed & self._lasting.keys()
        ]
        tables = {
            "changed": tabulate(stored, *Key._fields),
            "found": self.list_changed(db),
            "lasting": tabulate(lasting, *Key._fields, "figures"),
        }
        return [Write(_REPLACE, tables)]
