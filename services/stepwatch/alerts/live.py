"""One alert pass over what ingest has marked stale."""

import logging
from collections.abc import Iterator
from datetime import datetime, timedelta

from duckdb import DuckDBPyConnection

from stepwatch.alert_settings import AlertSettings, Rules
from stepwatch.alerts.episodes import Episodes
from stepwatch.alerts.findings import Finding, Key, Points
from stepwatch.alerts.judge import Judge
from stepwatch.alerts.rules import non_finite
from stepwatch.alerts.rules.sql import run_sql_rule
from stepwatch.alerts.rules.stalled import find_stalls
from stepwatch.alerts.series import Series, read_points
from stepwatch.store.database import Store

log = logging.getLogger(__name__)

_HISTORY = timedelta(days=7)
_IDLE = timedelta(hours=1)
_NEW_SERIES_AT_ONCE = 500

_STALE = """
    SELECT job, run, worker, phase, min(since), min(workers.started_at)
    FROM internal.stale_series LEFT JOIN internal.workers USING (job, run, worker)
    GROUP BY ALL ORDER BY job, run"""

# An alert outlives its worker by a day, to be seen. An import has no heartbeat, so it stays.
_OVER = """
    SELECT job, run, worker, phase, allocator, rule
    FROM alerts JOIN internal.workers USING (job, run, worker)
    WHERE state = 'firing' AND status <> 'running' AND last_seen_at < $now - INTERVAL 1 DAY
       OR state = 'pending' AND status IS DISTINCT FROM 'running'
          AND last_seen_at < $now - INTERVAL 1 HOUR"""


class LiveAlerts:
    """Runs beside ingest, but not beside itself. What a crash interrupts stays marked."""

    def __init__(self, store: Store, settings: AlertSettings) -> None:
        self._store = store
        self._settings = settings
        self._judge = Judge(settings)
        self._touched: dict[Series, datetime] = {}

    def run(self, now: datetime) -> None:
        try:
            with self._store.transaction() as db:
                self._run(db, now)
        except BaseException:
            # It has seen steps that the store still marks as new.
            self._judge, self._touched = Judge(self._settings), {}
            raise
        idle = [series for series, at in self._touched.items() if now - at > _IDLE]
        if idle:
            self._judge.unfollow(idle)
            for series in idle:
                del self._touched[series]

    def drop_removed_rules(self, now: datetime) -> None:
        """Resolve what is open of rules that are gone or turned off. Only a server knows that."""
        own = {rule.name for rule in self._settings.sql} | {"rule_failed"}
        with self._store.transaction() as db:
            episodes = Episodes.load(db)
            for key in list(episodes.open):
                is_on = key.rule in Rules.model_fields and self._judge.is_on(key.job, key.rule)
                if not is_on and key.rule not in own:
                    episodes.apply(Finding(key, "quiet", now.timestamp()))
            episodes.save(db)

    def _run(self, db: DuckDBPyConnection, now: datetime) -> None:
        judge, episodes = self._judge, Episodes.load(db)
        judge.failures = {}
        judge.record(db, episodes, judge.find(db, episodes, self._arrivals(db, now)))
        with judge.guarded("stalled"):
            judge.record(db, episodes, list(find_stalls(db, judge.rules_for, episodes)))
        with judge.guarded("non_finite"):
            for job, run, at in non_finite.claim_runs(db):
                if judge.is_on(job, "non_finite"):
                    non_finite.revise(db, episodes, job, run, at)
        for rule in self._settings.sql:
            with judge.guarded(rule.name):
                judge.record(db, episodes, list(run_sql_rule(self._store, rule, episodes, now)))
        self._report_failures(episodes, now)
        own = {rule.name for rule in self._settings.sql}
        for key in map(Key._make, db.execute(_OVER, {"now": now}).fetchall()):
            if key.rule not in own:
                episodes.apply(Finding(key, "quiet", now.timestamp()))
        episodes.save(db)

    def _arrivals(
        self, db: DuckDBPyConnection, now: datetime
    ) -> Iterator[tuple[Series, str | None, Points, float]]:
        followed, new, since = [], [], {}
        for *names, first_new, began in db.execute(_STALE).fetchall():
            series = Series(*names)
            self._touched[series], since[series] = now, first_new.timestamp()
            if self._judge.follows(series):
                followed.append((series, first_new))
            else:
                new.append((series, min(first_new, max(began or first_new, first_new - _HISTORY))))
        db.execute("DELETE FROM internal.stale_series")
        chunks = [new[i : i + _NEW_SERIES_AT_ONCE] for i in range(0, len(new), _NEW_SERIES_AT_ONCE)]
        for wanted in (followed, *chunks):
            for series, allocator, points in read_points(db, wanted):
                yield series, allocator, points, since[series]

    def _report_failures(self, episodes: Episodes, now: datetime) -> None:
        failing = {
            Key("stepwatch", rule, None, None, None, "rule_failed"): reason
            for rule, reason in self._judge.failures.items()
        }
        for key in [k for k in episodes.open if k.rule == "rule_failed" and k not in failing]:
            episodes.apply(Finding(key, "quiet", now.timestamp()))
        for key, reason in failing.items():
            summary = f"The rule {key.run} is failing: {reason}"
            if key not in episodes.open:
                log.error(summary)
            episodes.apply(Finding(key, "firing", now.timestamp(), summary=summary))
