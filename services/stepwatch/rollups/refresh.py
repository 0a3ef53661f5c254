"""One pass over the minutes that ingest has marked stale.

It reads no clock. Live steps, late steps, imports and a week of downtime all take this one path.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta

from duckdb import DuckDBPyConnection

from stepwatch.rollups import latency, memory, ops, windows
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
    SELECT job, run, worker, phase, window_end, bool_or(traced) AS traced
    FROM internal.stale_minutes WHERE window_end BETWEEN $first AND $last GROUP BY ALL"""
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

    db.execute(windows.FIND.format(keys=windows.SERIES, table="rollup_latency"), bounds)
    for table in ("rollup_latency", "rollup_memory"):
        db.execute(windows.FORGET.format(keys=windows.SERIES, table=table), bounds)
    latency.insert_series(db, bounds)
    db.execute(memory.INSERT_MINUTES, bounds)
    db.execute(memory.INSERT_LONGER, bounds)

    db.execute(windows.FIND.format(keys=windows.JOB, table="rollup_jobs"), bounds)
    db.execute(windows.FORGET.format(keys=windows.JOB, table="rollup_jobs"), bounds)
    latency.insert_jobs(db, bounds)

    if db.execute("FROM stale WHERE traced LIMIT 1").fetchall():
        db.execute(ops.FORGET, bounds)
        db.execute(ops.INSERT, bounds)
