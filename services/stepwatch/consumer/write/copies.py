"""A step that is dated by its file keeps the time that it was first stored with.

The store knows a step by its id and its start, and a copy of a file has another time.
"""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection

from stepwatch.consumer.flatten.batch import Rows

# A sample has no row of steps, and a step may have no memory.
_FIRST_STARTS = """
    WITH stored AS (
        SELECT job, run, worker, step_id, min(started_at) AS stored_at
        FROM (SELECT job, run, worker, step_id, started_at FROM steps
              UNION ALL SELECT job, run, worker, step_id, started_at FROM step_memory)
        WHERE job = $job AND run = $run AND step_id IN (SELECT step_id FROM file_dated)
        GROUP BY ALL)
    SELECT DISTINCT job, run, worker, step_id, started_at,
           coalesce(stored_at, min(started_at) OVER (PARTITION BY worker, step_id)) AS first_at
    FROM file_dated LEFT JOIN stored USING (job, run, worker, step_id)
    WHERE job = $job AND run = $run"""
_ORIGIN = ("job", "run", "worker")


def keep_first_starts(db: DuckDBPyConnection, rows: Rows) -> Rows:
    if not rows.file_dated:
        return rows
    dated = pa.concat_tables(rows.file_dated)
    db.register("file_dated", dated)
    # One run at a time, so that the files of other runs are not read.
    runs = db.sql("SELECT DISTINCT job, run FROM file_dated").to_arrow_table().to_pylist()
    starts = pa.concat_tables(db.sql(_FIRST_STARTS, params=run).to_arrow_table() for run in runs)
    moved = starts.filter(pc.not_equal(starts["started_at"], starts["first_at"]))
    if not moved.num_rows:
        return rows
    traces = rows.traces
    if traces:
        keys = _move(traces["internal.traces"], moved)
        traces = {name: _follow_trace(table, keys) for name, table in traces.items()}
    return replace(
        rows,
        steps=_move(rows.steps, moved),
        memory=_move(rows.memory, moved),
        # A snapshot's sites have no step id, but they have the time of its sample.
        sites=_move(rows.sites, moved, "reported_at", by=()),
        traces=traces,
    )


def _move(
    table: pa.Table, moved: pa.Table, time: str = "started_at", by: tuple[str, ...] = ("step_id",)
) -> pa.Table:
    places = pc.index_in(
        _join_keys(table, [*_ORIGIN, *by], time), _join_keys(moved, [*_ORIGIN, *by], "started_at")
    )
    first = moved["first_at"].take(places).cast(table[time].type)
    return _set(table, time, pc.coalesce(first, table[time]))


def _join_keys(table: pa.Table, names: list[str], time: str) -> pa.ChunkedArray:
    columns = [*(table[name] for name in names), table[time].cast(pa.int64())]
    return pc.binary_join_element_wise(*(column.cast(pa.string()) for column in columns), "\0")


def _follow_trace(table: pa.Table, keys: pa.Table) -> pa.Table:
    if not {"trace_id", "started_at"} <= set(table.column_names):
        return table
    places = pc.index_in(table["trace_id"], keys["trace_id"])
    return _set(table, "started_at", keys["started_at"].take(places))


def _set(table: pa.Table, name: str, values: pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, values)
