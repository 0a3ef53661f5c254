"""One pass over the minutes that ingest has marked stale.

It reads no clock. Live steps, late steps, imports and a week of downtime all take this one path.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta

from duckdb import DuckDBPyConnection

from stepwatch.rollups import latency, memory, operations, ops, windows
from stepwatch.rollups.glances import refresh_glances
from stepwatch.store.archive import thaw
from stepwatch.store.database import Store

# A slice is one transaction. A gap also ends it, so that an old import beside live steps does not
# make it scan all that lies between them.
_SLICE_SERIES_MINUTES = 50_000
_SLICE_GAP = timedelta(hours=2)

_STALE_MINUTES = """
    SELECT window_end, count(DISTINCT (job, run, worker, phase)) FROM internal.stale_minutes
    GROUP BY ALL ORDER BY window_end"""
_CLAIM = """
    CREATE TEMP TABLE stale AS
    SELECT job, run, worker, phase, window_end, bool_or(COLUMNS('has_.*'))
    FROM internal.stale_minutes WHERE window_end BETWEEN $first AND $last GROUP BY ALL"""
_REACHED = """
    SELECT job, run, min(window_end) AS first_at, max(window_end) + INTERVAL 59 MINUTE AS last_at
    FROM stale GROUP BY ALL"""
_TABLES = ["rollup_latency", "rollup_memory", "rollup_jobs", "rollup_ops", "rollup_operations"]
_CLEAR = "DELETE FROM internal.stale_minutes WHERE window_end BETWEEN $first AND $last"


def refresh_rollups(store: Store) -> None:
    """Runs beside ingest, but not beside itself. What a crash interrupts stays marked."""
    with store.cursor() as db:
        minutes = db.execute(_STALE_MINUTES).fetchall()
    for bounds in _slices(minutes):
        with store.transaction() as db:
            _refresh_slice(db, bounds)


def _slices(minutes: list[tuple[datetime, int]]) -> Iterator[latency.Bounds]:
    bounds: latency.Bounds = {}
    size = 0
    for minute, series in minutes:
        if bounds and (size >= _SLICE_SERIES_MINUTES or minute - bounds["last"] > _SLICE_GAP):
            yield bounds
            bounds, size = {}, 0
        bounds = {"first": bounds.get("first", minute), "last": minute}
        size += series
    if bounds:
        yield bounds


def _refresh_slice(db: DuckDBPyConnection, bounds: latency.Bounds) -> None:
    db.execute(_CLAIM, bounds)
    db.execute(_CLEAR, bounds)
    thaw(db, _TABLES, _REACHED)

    def clear_windows(table: str, keys: str, filled: str, changed: str) -> None:
        names = {"table": table, "keys": keys, "filled": filled, "changed": changed}
        db.execute(windows.FIND.format(**names), bounds)
        db.execute(windows.FORGET.format(**names), bounds)

    clear_windows("rollup_latency", windows.SERIES, "has_steps", "has_steps")
    latency.insert_series(db, bounds)

    clear_windows("rollup_memory", windows.SERIES, "has_memory", "has_memory")
    db.execute(memory.INSERT_MINUTES, bounds)
    db.execute(memory.INSERT_LONGER, bounds)

    clear_windows("rollup_jobs", windows.JOB, "has_steps", "has_steps OR has_memory")
    latency.insert_jobs(db, bounds)
    refresh_glances(db, bounds)

    for rollup, flag in ((ops, "has_traces"), (operations, "has_operations")):
        if db.execute(f"FROM stale WHERE {flag} LIMIT 1").fetchall():
            db.execute(rollup.FORGET, bounds)
            db.execute(rollup.INSERT, bounds)
