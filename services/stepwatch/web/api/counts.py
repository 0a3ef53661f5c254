"""Counts what the store holds, for the status. It reads no step, no detail and no archive file."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from stepwatch.alert_settings import OWN_RULES, Rules
from stepwatch.store.database import FILE_NAME, Store

MOST_ALLOCATORS = 16
# Half of the time that Prometheus gives a scrape by default.
_RETRY_SECONDS = 5

_RUNS = "SELECT status, count(*) FROM runs GROUP BY ALL"
_ALERTS = "SELECT rule, state, count(*) FROM alerts WHERE state <> 'resolved' GROUP BY ALL"
_TOTALS = """
    SELECT
        (SELECT count(*) FROM internal.letters) AS dead_letters,
        (SELECT count(*) FROM internal.letters
         WHERE received_at > $now - INTERVAL 15 MINUTE) AS recent_dead_letters,
        (SELECT coalesce(sum(count), 0) FROM drops
         WHERE reported_at BETWEEN $now - INTERVAL 15 MINUTE AND $now + INTERVAL 2 MINUTE
        ) AS recent_drops,
        (SELECT count(*) FROM gaps) AS gaps,
        (SELECT count(*) FROM gaps WHERE noticed_at > $now - INTERVAL 15 MINUTE) AS recent_gaps,
        (SELECT coalesce(sum(count), 0) FROM gaps) AS gap_messages,
        (SELECT coalesce(sum(size_bytes), 0) FROM internal.archive_files) AS archive_bytes,
        count(*) FILTER (state = 'queued') AS notifications_queued,
        count(*) FILTER (state = 'queued' AND attempts > 0) AS notifications_retrying,
        count(*) FILTER (state = 'failed') AS notifications_failed,
        coalesce(epoch($now) - epoch(min(queued_at) FILTER (state = 'queued')), 0)
            AS notification_wait_seconds
    FROM internal.outbox"""

_RUNNING = "(SELECT DISTINCT job, run FROM workers WHERE status = 'running')"
# A window ends after its steps, and a producer's clock may be a little ahead.
_RECENT = "window_end BETWEEN $now - INTERVAL 4 MINUTE AND $now + INTERVAL 2 MINUTE"
_JOBS = f"""
    SELECT job, count(rule), greatest(min(epoch(limit_at)) - epoch($now), 0), count(limit_at) > 0
    FROM {_RUNNING} LEFT JOIN (FROM alerts WHERE state = 'firing') USING (job, run)
    GROUP BY job
    ORDER BY min(limit_at) NULLS LAST, count(rule) DESC, job"""
_MEMORY = f"""
    WITH peaks AS (
        SELECT job, run, allocator, max(max_peak_bytes) AS peak
        FROM internal.rollup_memory SEMI JOIN {_RUNNING} USING (job, run)
        WHERE window_minutes = 1 AND {_RECENT} AND max_peak_bytes IS NOT NULL
          AND job IN (SELECT unnest($jobs::VARCHAR[]))
        GROUP BY ALL
    ), allocators AS (
        SELECT job, allocator, max(peak) AS peak,
               max(peak / nullif(points[-1].limit_bytes, 0)) AS share
        FROM peaks LEFT JOIN internal.run_curves USING (job, run, allocator) GROUP BY ALL
    )
    FROM allocators
    QUALIFY row_number() OVER (
        PARTITION BY job ORDER BY share DESC NULLS LAST, peak DESC, allocator) <= {MOST_ALLOCATORS}
    ORDER BY job, allocator"""
_LATENCY = f"""
    SELECT job, phase, p50_ms / 1000, p95_ms / 1000, p99_ms / 1000
    FROM internal.rollup_jobs
    WHERE window_minutes = 5 AND {_RECENT} AND job IN (SELECT unnest($jobs::VARCHAR[]))
    QUALIFY row_number() OVER (PARTITION BY job, phase ORDER BY window_end DESC) = 1
    ORDER BY job, phase"""


@dataclass(frozen=True)
class Totals:
    dead_letters: int
    recent_dead_letters: int
    recent_drops: int
    gaps: int
    recent_gaps: int
    gap_messages: int
    archive_bytes: int
    notifications_queued: int
    notifications_retrying: int
    notifications_failed: int
    notification_wait_seconds: float


@dataclass(frozen=True)
class JobMemory:
    peak_bytes: int
    limit_ratio: float | None


@dataclass(frozen=True)
class JobLatency:
    p50_seconds: float | None
    p95_seconds: float | None
    p99_seconds: float | None


@dataclass(frozen=True)
class RunningJob:
    firing_alerts: int
    seconds_to_limit: float | None
    memory: dict[str, JobMemory]
    """By allocator."""
    latency: dict[str, JobLatency]
    """By phase."""


@dataclass(frozen=True)
class Counts:
    store_bytes: int
    totals: Totals
    runs: dict[str, int]
    """By status."""
    alerts: dict[str, dict[str, int]]
    """The open ones, by rule and state."""
    jobs: dict[str, RunningJob]
    """Troubled ones first."""
    jobs_left_out: int


def read_counts(store: Store, most_jobs: int, now: datetime) -> Counts:
    """From one snapshot. Raises `UnavailableError` if the store is down, or too slow."""
    with store.cursor() as db:
        timer = threading.Timer(_RETRY_SECONDS, db.interrupt)
        timer.start()
        try:
            db.begin()

            def rows(sql: str, **params: object) -> list[tuple[Any, ...]]:
                return db.execute(sql, params).fetchall()

            [totals] = rows(_TOTALS, now=now)
            runs, open_alerts, running = rows(_RUNS), rows(_ALERTS), rows(_JOBS, now=now)
            jobs = {
                job: RunningJob(firing, seconds if is_forecast else None, {}, {})
                for job, firing, seconds, is_forecast in running[:most_jobs]
            }
            for job, allocator, *figures in rows(_MEMORY, now=now, jobs=list(jobs)):
                jobs[job].memory[allocator] = JobMemory(*figures)
            for job, phase, *figures in rows(_LATENCY, now=now, jobs=list(jobs)):
                jobs[job].latency[phase] = JobLatency(*figures)
        finally:
            timer.cancel()
            timer.join()
    rules = [*Rules.model_fields, *OWN_RULES, *(rule for rule, _, _ in open_alerts)]
    alerts = {rule: {"pending": 0, "firing": 0} for rule in rules}
    for rule, state, count in open_alerts:
        alerts[rule][state] = count
    statuses = dict.fromkeys(("running", "finished", "stopped", "failed", "lost"), 0) | dict(runs)
    left_out = len(running) - len(jobs)
    return Counts(_measure_file(store), Totals(*totals), statuses, alerts, jobs, left_out)


def _measure_file(store: Store) -> int:
    size = 0
    for name in (FILE_NAME, f"{FILE_NAME}.wal"):
        # A checkpoint removes the log.
        with suppress(FileNotFoundError):
            size += (store.folder / name).stat().st_size
    return size
