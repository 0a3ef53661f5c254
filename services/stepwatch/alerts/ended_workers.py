"""Ends the alerts of workers that have ended."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from stepwatch.alerts.contract import Alert, Finding, Key, Rule
from stepwatch.alerts.database import Database
from stepwatch.alerts.episodes import Episodes, key_of
from stepwatch.alerts.points import tabulate

_KEPT_FOR = {"pending": timedelta(hours=1), "firing": timedelta(days=1)}
_ENDINGS = {
    "finished": "The worker has finished.",
    "stopped": "The worker was stopped.",
    "failed": "The worker has died: see its post-mortem.",
    "lost": "The worker has died: see its post-mortem.",
}

# A forked child sends no heartbeats, and ends with its run. An import's end is not known.
_WORKERS = """
    SELECT job, run, worker, coalesce(status, CASE WHEN is_run_over THEN 'finished' END),
           last_seen_at, last_step, greatest(stored_at, last_seen_at)
    FROM (
        SELECT *, bool_and(status <> 'running') OVER (PARTITION BY job, run) AS is_run_over
        FROM internal.workers SEMI JOIN alerted USING (job, run)
    ) SEMI JOIN alerted USING (job, run, worker)
    WHERE status IS DISTINCT FROM 'running'"""
_LAST_RESOLVED = """
    SELECT job, run, worker, phase, allocator, rule, max(resolved_at)
    FROM alerts SEMI JOIN alerted USING (job, run, worker) WHERE state = 'resolved' GROUP BY ALL"""


def end_alerts(
    db: Database, rules: Sequence[Rule], episodes: Episodes, now: datetime | None
) -> None:
    """A backtest has no `now`, and so nothing in it expires."""
    alerts = [
        (rule, subject, alert)
        for rule in rules
        if rule.after_worker_ends != "keep"
        for subject, alert in episodes.open[rule.name].items()
    ]
    if not alerts:
        return
    db.register("alerted", tabulate([key_of(a) for *_, a in alerts], "job", "run", "worker"))
    workers = {row[:3]: row[3:] for row in db.execute(_WORKERS).fetchall()}
    resolved = _find_last_resolved(db, episodes) if now and workers else {}
    for rule, subject, alert in alerts:
        if (worker := workers.get(key_of(alert)[:3])) is None:
            continue
        status, last_seen_at, step, stored_at = worker
        if status and rule.after_worker_ends == "resolve":
            if not episodes.is_stored(subject) and _began_by(alert, resolved.get(subject)):
                # Its last points came after its last heartbeat, and tell nothing new.
                episodes.forget(subject)
                continue
            episodes.apply(
                Finding(subject, "quiet", last_seen_at.timestamp(), step, _ENDINGS[status])
            )
        elif now and now > stored_at + _KEPT_FOR[alert.state]:
            episodes.apply(Finding(subject, "quiet", now.timestamp(), step))


def _find_last_resolved(db: Database, episodes: Episodes) -> dict[Key, datetime]:
    rows = sorted(db.execute(_LAST_RESOLVED).fetchall(), key=lambda row: row[-1])
    return {episodes.identify(Key(*key)): at for *key, at in rows if key[-1] in episodes.open}


def _began_by(alert: Alert, moment: datetime | None) -> bool:
    return moment is not None and alert.pending_at <= moment
