"""The debugger's rows into the store, inside the caller's transaction."""

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.store.database import append
from stepwatch.store.lake.changes import mark_runs

# Jobs send these again and again, and the latest row with a key replaces the one before.
_KEYS = {
    "graph_nodes": "job, run, worker, device, node",
    "internal.stacks": "stack_id",
    "internal.source_texts": "text_id",
    "internal.calls": "job, run, worker, kind, call_key, graph_version, stack_id",
    "internal.op_stacks": "job, run, node",
    "internal.files": "job, run, file",
}
_REPLACE = """
    DELETE FROM {table} WHERE ({keys}) IN (SELECT ({keys}) FROM arriving);
    INSERT INTO {table} BY NAME
    SELECT DISTINCT ON ({keys}) * EXCLUDE (place) FROM arriving ORDER BY place DESC"""
# Runs share stacks and texts, so another's rows change too if an id comes with other contents.
_SHARED_BY = {
    "internal.stacks": ("internal.calls", "internal.op_stacks"),
    "internal.source_texts": ("internal.files",),
}
_SHARERS = """(
    FROM {user} SEMI JOIN (
        SELECT * EXCLUDE (place) FROM arriving
        EXCEPT FROM {table} SEMI JOIN arriving USING ({keys})) USING ({keys}))"""
_MARK_EXPLAINED = "INSERT INTO internal.stale_debug SELECT DISTINCT job, run, NULL FROM arriving"
_MARK_BAD = """
    INSERT INTO internal.stale_debug
    SELECT job, run, min(started_at) FROM arriving WHERE nan_count > 0 OR inf_count > 0
    GROUP BY ALL"""
_ACTIVITY = """
    SELECT job, run, worker, min(started_at) AS started_at, max(watched_at) AS last_seen_at,
           true AS is_debugged
    FROM arriving GROUP BY ALL"""


def write_debug(db: DuckDBPyConnection, tables: dict[str, pa.Table], has_lake: bool) -> pa.Table:
    """Returns when each worker was first and last seen in them."""
    for table, keys in _KEYS.items():
        rows = tables[table]
        if rows.num_rows:
            db.register("arriving", rows.append_column("place", pa.array(np.arange(len(rows)))))
            for user in _SHARED_BY.get(table, ()) if has_lake else ():
                mark_runs(db, user, _SHARERS.format(user=user, table=table, keys=keys))
            db.execute(_REPLACE.format(table=table, keys=keys))
            if "run" in rows.column_names:
                db.execute(_MARK_EXPLAINED)
                if has_lake:
                    mark_runs(db, table, "arriving")
    append(db, "internal.debug_tensors", tables["debug_tensors"])
    db.register("arriving", tables["debug_tensors"])
    db.execute(_MARK_BAD)
    return db.sql(_ACTIVITY).to_arrow_table()
