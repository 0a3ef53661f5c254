"""One pass over the minutes that ingest has marked stale.

No result depends on the clock. Live steps, late steps, imports and a week of downtime all take
this one path.
"""

import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import chain
from typing import NamedTuple

from duckdb import DuckDBPyConnection

from stepwatch.rollups import latency, memory, operations, ops, windows
from stepwatch.rollups.metrics import refresh_metrics
from stepwatch.rollups.run_summaries import refresh_run_summaries
from stepwatch.store.archive.catalog import TABLES, unarchive
from stepwatch.store.database import Store
from stepwatch.store.lake import changes

# A slice is one transaction. A gap also ends it, so that an old import beside live steps does not
# make it scan all that lies between them.
_SLICE_MINUTES = 5_000
_GAP = timedelta(hours=2)
_MOST_STRETCHES = 20
_GRACE = timedelta(seconds=5)

# Its end, and how many series changed in it.
_Minute = tuple[datetime, int]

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
_TABLES = [name for name in TABLES if name.startswith("rollup_")]
_CLEAR = "DELETE FROM internal.stale_minutes WHERE window_end BETWEEN $first AND $last"
# What the lake is told of. A job's windows go when the only run in them is deleted.
_WINDOWS = "SELECT '{table}' AS source, {owner}, window_end AS moment FROM windows"
_MINUTES = """
    SELECT source, job, run, worker, window_end AS moment
    FROM stale, (VALUES ('rollup_metrics', has_metrics OR has_steps), ('rollup_ops', has_traces),
                        ('rollup_operations', has_operations)) AS rollups (source, is_changed)
    WHERE is_changed"""


class PassLimits(NamedTuple):
    seconds: float = 5
    slice_series_minutes: int = 20_000
    open_series: int = 500
    """A minute in which more series changed is rolled up only when it is over."""


_USUAL_LIMITS = PassLimits()


def refresh_rollups(
    store: Store, now: datetime | None = None, limits: PassLimits = _USUAL_LIMITS
) -> None:
    """Runs beside ingest, but not beside itself. What a crash interrupts stays marked.

    Given `now`, it starts with the times nearest to it and stops after a few seconds, so that no
    import and no wrong clock holds up the live rollups.
    """
    deadline = time.monotonic() + limits.seconds
    with store.cursor() as db:
        minutes = db.execute(_STALE_MINUTES).fetchall()
    if now is not None:
        minutes = [minute for minute in minutes if not _can_wait(minute, now, limits.open_series)]
    for stretch in _find_stretches(minutes, now):
        for bounds in _slices(stretch, limits.slice_series_minutes):
            with store.rollup_lock, store.transaction() as db:
                _refresh_slice(db, bounds)
            if now is not None and time.monotonic() > deadline:
                return


def _can_wait(minute: _Minute, now: datetime, most_series: int) -> bool:
    """Each pass reads an hour back, so a large fleet's minute is rolled up once, when over."""
    end, series = minute
    return series > most_series and -_GRACE < end - now <= timedelta(minutes=1)


def _find_stretches(minutes: list[_Minute], now: datetime | None) -> list[list[_Minute]]:
    stretches: list[list[_Minute]] = []
    for minute in minutes:
        if not stretches or minute[0] - stretches[-1][-1][0] > _GAP:
            stretches.append([])
        stretches[-1].append(minute)
    if not stretches:
        return []
    moment = now or minutes[-1][0]
    index = min(range(len(stretches)), key=lambda n: abs(stretches[n][-1][0] - moment))
    sides = [stretches[:index], stretches[index + 1 :]]
    if len(stretches) > _MOST_STRETCHES:
        # Times scattered over decades would take a transaction each.
        sides = [[list(chain(*side))] for side in sides]
    return [stretches[index], *sides[0], *sides[1]]


def _slices(minutes: list[_Minute], most_size: int) -> Iterator[windows.Bounds]:
    first = size = 0
    for index, (minute, series) in enumerate(minutes):
        size += series
        full = size >= most_size or index - first >= _SLICE_MINUTES
        if full or index == len(minutes) - 1:
            yield {"first": minutes[first][0], "last": minute}
            first, size = index + 1, 0


def _refresh_slice(db: DuckDBPyConnection, bounds: windows.Bounds) -> None:
    db.execute(_CLAIM, bounds)
    db.execute(_CLEAR, bounds)
    unarchive(db, _TABLES, _REACHED)
    if has_lake := changes.is_tracking(db):
        changes.mark(db, _MINUTES)

    def clear_windows(table: str, keys: str, filled: str, changed: str) -> None:
        names = {"table": table, "keys": keys, "filled": filled, "changed": changed}
        db.execute(windows.FIND.format(**names), bounds)
        db.execute(windows.FORGET.format(**names), bounds)
        if has_lake:
            owner = keys.removesuffix(", phase")
            changes.mark(db, _WINDOWS.format(table=table, owner=owner), removes=owner == "job")

    with_waits = latency.has_waits(db, bounds)
    clear_windows("rollup_latency", windows.SERIES, "has_steps", "has_steps")
    latency.insert_series(db, bounds, with_waits)
    refresh_metrics(db, bounds)

    clear_windows("rollup_memory", windows.SERIES, "has_memory", "has_memory")
    db.execute(memory.INSERT_MINUTES, bounds)
    db.execute(memory.INSERT_LONGER, bounds)

    clear_windows("rollup_jobs", windows.JOB, "has_steps", "has_steps OR has_memory")
    latency.insert_jobs(db, bounds, with_waits)
    refresh_run_summaries(db, bounds)

    for rollup, flag in ((ops, "has_traces"), (operations, "has_operations")):
        if db.execute(f"FROM stale WHERE {flag} LIMIT 1").fetchall():
            db.execute(rollup.FORGET, bounds)
            db.execute(rollup.INSERT, bounds)
