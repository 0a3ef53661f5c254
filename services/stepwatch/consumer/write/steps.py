"""Rows of `steps` and `step_memory` into the store, inside the caller's transaction.

A step's summary and its trace come on different topics, in either order. So whatever is stored of
an arriving step is taken out, and put back merged. Most steps come once, and are only appended.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection

from stepwatch.store.archive.catalog import unarchive
from stepwatch.store.database import find_bounds
from stepwatch.wire.clocks import ELAPSED_METHOD


class _Target(NamedTuple):
    """A step has one row, or one for each value of `within`. The queries read `new` and `taken`."""

    name: str
    within: str | None
    as_stored: str
    merged: str


# The rules have seen a step that is stored again.
_FIRST_BATCH = "min(coalesce(batch, 0)) AS batch"
_STEPS = _Target(
    "steps",
    None,
    "SELECT * EXCLUDE (timed_ms, traced_ms), coalesce(timed_ms, traced_ms) AS duration_ms FROM new",
    f"""SELECT job, run, worker, step_id, started_at, min(phase) AS phase, max(step) AS step,
              coalesce(max(timed_ms), max(duration_ms), max(traced_ms)) AS duration_ms,
              max(gap_ms) AS gap_ms, max(sync_wait_ms) AS sync_wait_ms,
              bool_or(traced) AS traced, {_FIRST_BATCH}
       FROM (FROM new UNION ALL BY NAME FROM taken) GROUP BY ALL ORDER BY started_at""",
)
# A method says how the peak was got, so there is none without one. But this one is about the times.
_ELAPSED = f"if(method = '{ELAPSED_METHOD}', method, NULL)"
_MEMORY = _Target(
    "step_memory",
    "allocator",
    f"SELECT * REPLACE (if(peak_bytes IS NULL, {_ELAPSED}, method) AS method) FROM new",
    f"""SELECT job, run, worker, step_id, started_at, allocator, min(phase) AS phase,
              max(step) AS step, max(peak_bytes) AS peak_bytes, max(held_bytes) AS held_bytes,
              max(limit_bytes) AS limit_bytes,
              coalesce(arg_max(method, peak_bytes), max({_ELAPSED})) AS method,
              max(reserved_bytes) AS reserved_bytes, {_FIRST_BATCH}
       FROM (FROM new UNION ALL BY NAME FROM taken) GROUP BY ALL ORDER BY started_at""",
)

_IS_ARCHIVED = """
    FROM internal.archive_files WHERE name = $name AND first_at <= $last AND last_at >= $first"""
_TOUCHED = """
    SELECT job, run, min(started_at) AS first_at, max(started_at) AS last_at
    FROM new GROUP BY ALL"""
# The bounds keep history out of the scans.
_STORED_IDS = """
    SELECT step_id FROM internal.{} SEMI JOIN new USING (step_id, started_at)
    WHERE started_at BETWEEN $first AND $last"""
_TAKE_OUT = """
    DELETE FROM internal.{} AS stored USING new
    WHERE stored.started_at BETWEEN $first AND $last
      AND stored.step_id = new.step_id AND stored.started_at = new.started_at
      AND stored.job = new.job AND stored.run = new.run AND stored.worker = new.worker
    RETURNING *"""


def write_steps(db: DuckDBPyConnection, steps: pa.Table, memory: pa.Table, batch: int) -> None:
    for target, rows in ((_STEPS, steps), (_MEMORY, memory)):
        if rows.num_rows:
            _write(db, target, rows.append_column("batch", pa.repeat(batch, len(rows))))


def _write(db: DuckDBPyConnection, target: _Target, rows: pa.Table) -> None:
    bounds, insert = find_bounds(rows), f"INSERT INTO internal.{target.name} BY NAME "
    db.register("new", rows)
    if db.execute(_IS_ARCHIVED, bounds | {"name": target.name}).fetchall():
        unarchive(db, [target.name], _TOUCHED)
    stored = db.sql(_STORED_IDS.format(target.name), params=bounds).to_arrow_table()["step_id"]
    repeated = pa.chunked_array([*stored.chunks, _find_repeated_ids(rows, target.within)])
    if len(repeated):
        is_repeated = pc.is_in(rows["step_id"], repeated)
        db.register("new", rows.filter(is_repeated))
        db.register("taken", db.sql(_TAKE_OUT.format(target.name), params=bounds).to_arrow_table())
        db.execute(insert + target.merged)
        db.register("new", rows.filter(pc.invert(is_repeated)))
    db.execute(f"{insert}{target.as_stored} ORDER BY started_at")


def _find_repeated_ids(rows: pa.Table, within: str | None) -> pa.Array:
    keys = [rows["step_id"].to_numpy()]
    if within:
        keys.append(rows[within].combine_chunks().dictionary_encode().indices.to_numpy())
    ordered = np.array(keys)[:, np.lexsort(keys)]
    return pa.array(ordered[0, 1:][~np.diff(ordered).any(axis=0)])
