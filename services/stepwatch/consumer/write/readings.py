"""Rows of `metrics` and `utilization` into the store, inside the caller's transaction."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

_ADD = "INSERT INTO internal.{} BY NAME FROM arriving_readings ORDER BY started_at"
_MARK_STALE = """
    INSERT INTO internal.stale_minutes BY NAME
    SELECT DISTINCT job, run, worker, phase, internal.minute_end(started_at) AS window_end,
           true AS has_metrics
    FROM arriving_readings"""
_ACTIVITY = """
    SELECT job, run, worker, min(started_at) AS started_at, max(started_at) AS last_seen_at
    FROM arriving_readings GROUP BY ALL"""


def write_readings(
    db: DuckDBPyConnection, tables: Mapping[str, pa.Table], batch: int
) -> list[pa.Table]:
    """Returns when their workers were seen."""
    activity = []
    for name, rows in tables.items():
        if name == "metrics":
            db.register("arriving_readings", _number(rows, batch))
            db.execute(_MARK_STALE)
        else:
            db.register("arriving_readings", rows)
        db.execute(_ADD.format(name))
        activity.append(db.sql(_ACTIVITY).to_arrow_table())
    return activity


def _number(rows: pa.Table, batch: int) -> pa.Table:
    places = pa.array(np.arange(len(rows), dtype=np.int32))
    numbered = rows.append_column("batch", pa.repeat(batch, len(rows)))
    return numbered.append_column("place", places)
