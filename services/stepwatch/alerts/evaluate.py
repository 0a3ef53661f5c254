"""The `memory_growth` rule, over the series that ingest has marked stale."""

from datetime import UTC, datetime
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from stepwatch.alerts.growth import Growth, find_growth
from stepwatch.store.database import Store
from stepwatch.units import format_bytes, format_seconds
from stepwatch.wire.times import LATEST_MICROS

_POINTS = 4096

_CLAIM = """
    CREATE TEMP TABLE stale AS SELECT DISTINCT * FROM internal.stale_series;
    DELETE FROM internal.stale_series"""
_SINCE = "SELECT min(started_at) FROM internal.workers SEMI JOIN stale USING (job, run, worker)"
_SERIES = f"""
    SELECT job, run, worker, phase, allocator, arg_max(limit_bytes, started_at),
           arg_max([epoch(started_at), step, peak_bytes], started_at, {_POINTS})
    FROM step_memory SEMI JOIN stale USING (job, run, worker, phase)
    WHERE started_at >= ? AND peak_bytes IS NOT NULL AND step IS NOT NULL
    GROUP BY ALL"""
_FIRING = """
    SELECT job, run, worker, phase, allocator FROM alerts
    WHERE rule = 'memory_growth' AND state = 'firing'"""
_FIRE = """
    INSERT INTO alerts (job, run, worker, phase, allocator, rule, state, fired_at, fired_step,
                        onset_step, bytes_per_step, limit_at, summary)
    VALUES (?, ?, ?, ?, ?, 'memory_growth', 'firing', ?, ?, ?, ?, ?, ?)"""
_RESOLVE = """
    UPDATE alerts SET state = 'resolved', resolved_at = ?, resolved_step = ?
    WHERE (job, run, worker, phase, allocator) = (?, ?, ?, ?, ?)
      AND rule = 'memory_growth' AND state = 'firing'"""


def evaluate_alerts(store: Store) -> None:
    """Runs beside ingest, but not beside itself. What a crash interrupts stays marked."""
    with store.transaction() as db:
        db.execute(_CLAIM)
        [(since,)] = db.execute(_SINCE).fetchall()
        firing = set(db.execute(_FIRING).fetchall())
        for *key, limit_bytes, newest_first in db.execute(_SERIES, [since]).fetchall():
            points = np.array(newest_first[::-1]).T
            growth = find_growth(points[1], points[2])
            if growth is not None and tuple(key) not in firing:
                _fire(db, key, points, growth, limit_bytes)
            elif growth is None and tuple(key) in firing:
                db.execute(_RESOLVE, [_time(points[0, -1]), int(points[1, -1]), *key])


def _fire(
    db: DuckDBPyConnection, key: list[str], points: Any, growth: Growth, limit_bytes: int | None
) -> None:
    (began, onset, _), (now, step, size) = points[:, growth.onset_index], points[:, -1]
    summary = (
        f"{key[-1]} memory has grown by {format_bytes(growth.bytes_per_step)} a step "
        f"since step {onset:.0f}, to {format_bytes(size)}."
    )
    limit_at = None
    if limit_bytes is not None and step > onset:
        left = max(limit_bytes - size, 0) / growth.bytes_per_step * (now - began) / (step - onset)
        limit_at = _time(min(now + left, LATEST_MICROS / 1e6))
        summary += (
            f" It reaches its limit of {format_bytes(limit_bytes)} in {format_seconds(left)}."
        )
    figures = [_time(now), int(step), int(onset), growth.bytes_per_step, limit_at, summary]
    db.execute(_FIRE, key + figures)


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
