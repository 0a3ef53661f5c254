"""Flattened rows into the store, inside the caller's transaction."""

from datetime import datetime

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.consumer.flatten.batch import Rows
from stepwatch.consumer.write.copies import keep_first_starts
from stepwatch.consumer.write.debug import write_debug
from stepwatch.consumer.write.readings import write_readings
from stepwatch.consumer.write.steps import write_steps
from stepwatch.consumer.write.traces import write_traces
from stepwatch.consumer.write.workers import write_workers
from stepwatch.store.database import append, find_bounds
from stepwatch.store.lake import changes

_BEGIN_BATCH = f"SELECT nextval('internal.batch_numbers'), ({changes.IS_TRACKING})"
_ADD_OPERATIONS = """
    INSERT INTO internal.operations BY NAME
    SELECT DISTINCT ON (job, run, worker, operation_id, started_at) *
    FROM arriving_operations
    ANTI JOIN (FROM operations WHERE started_at BETWEEN $first AND $last)
        USING (job, run, worker, operation_id, started_at)
    ORDER BY started_at"""

# A file that is imported twice has the same diagnosis.
_ADD_SITES = """
    INSERT INTO memory_sites BY NAME
    SELECT DISTINCT * EXCLUDE (own), own.file, own.line, nullif(own.code, '') AS code
    FROM (SELECT *, coalesce(list_filter(stack, lambda f: f.is_user)[-1], stack[-1]) AS own
          FROM arriving_sites
          ANTI JOIN memory_sites USING (job, run, worker, reported_at, allocator))"""

_MARK_STALE = """
    INSERT INTO internal.stale_minutes BY NAME
    SELECT job, run, worker, phase, internal.minute_end(started_at) AS window_end,
           coalesce(bool_or(COLUMNS('has_.*')), false)
    FROM (
        SELECT *, true AS has_steps, traced AS has_traces FROM arriving_steps
        UNION ALL BY NAME SELECT *, true AS has_memory FROM arriving_memory
        UNION ALL BY NAME SELECT *, true AS has_operations FROM arriving_operations
    )
    GROUP BY ALL"""

_ACTIVITY = """
    SELECT job, run, worker, min(started_at) AS started_at,
           max(make_timestamptz(epoch_us(started_at)
               + (coalesce(timed_ms, traced_ms, 0) * 1000)::BIGINT)) AS last_seen_at,
           last_seen_at AS last_step_at, arg_max(step, started_at) AS last_step,
           arg_max(coalesce(timed_ms, traced_ms), started_at) AS last_step_ms,
           bool_or(phase = 'train') AS trains
    FROM arriving_steps GROUP BY job, run, worker
    UNION ALL BY NAME
    SELECT job, run, worker, min(started_at) AS started_at, max(ended_at) AS last_seen_at,
           true AS has_operations
    FROM arriving_operations GROUP BY ALL
    UNION ALL BY NAME
    SELECT job, run, worker, min(started_at) AS started_at, max(started_at) AS last_seen_at
    FROM (FROM arriving_memory UNION ALL BY NAME
          SELECT job, run, worker, reported_at AS started_at FROM arriving_sites) GROUP BY ALL
    UNION ALL BY NAME
    SELECT *, least(heartbeat_at, process_started_at) AS started_at, heartbeat_at AS last_seen_at,
           false AS is_debugged
    FROM arriving_heartbeats"""


def write_rows(db: DuckDBPyConnection, rows: Rows, heard_at: datetime | None) -> None:
    """Steps, traces and operations have ids, so writing them again changes nothing.

    Other rows are stored once because their envelope is.
    """
    rows = keep_first_starts(db, rows)
    db.register("arriving_steps", rows.steps)
    db.register("arriving_memory", rows.memory)
    db.register("arriving_operations", rows.operations)
    db.register("arriving_heartbeats", rows.heartbeats)
    db.register("arriving_sites", rows.sites)
    if rows.traces:
        write_traces(db, rows.traces)
    append(db, "drops", rows.drops)
    [(batch, has_lake)] = db.execute(_BEGIN_BATCH).fetchall()
    write_steps(db, rows.steps, rows.memory, batch)
    if rows.operations.num_rows:
        db.execute(_ADD_OPERATIONS, find_bounds(rows.operations))
    if rows.sites.num_rows:
        db.execute(_ADD_SITES)
    db.execute(_MARK_STALE)
    activity = [db.sql(_ACTIVITY).to_arrow_table(), *write_readings(db, rows.readings, batch)]
    if rows.debug:
        activity.append(write_debug(db, rows.debug, has_lake))
    write_workers(db, pa.concat_tables(activity, promote_options="default"), batch, heard_at)
    if has_lake:
        changes.mark_arrivals(db, _list_sources(rows))


def _list_sources(rows: Rows) -> dict[str, pa.Table]:
    """By their names in `store/lake/tables.py`."""
    sources = {
        "steps": rows.steps,
        "step_memory": rows.memory,
        "operations": rows.operations,
        "memory_sites": rows.sites.rename_columns({"reported_at": "started_at"}),
        **rows.readings,
    }
    if rows.traces:
        sources["traces"] = rows.traces["internal.traces"]
    if rows.debug:
        sources["debug_tensors"] = rows.debug["debug_tensors"]
    return sources
