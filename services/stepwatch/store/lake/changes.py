"""Marks what a transaction changes, in that transaction, so that the publisher misses nothing.

A mark names a worker and a stretch of time inside one period. It may cover more than changed.
"""

from collections.abc import Mapping
from datetime import UTC, datetime

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.store.lake.tables import DELETED_RUN

IS_TRACKING = "SELECT is_tracking FROM internal.lake"
"""Marks are made only while this is true."""

_MARK = """
    INSERT INTO internal.lake_changes BY NAME
    SELECT * EXCLUDE (moment), {period} AS period, {removes} AS removes,
           min(moment) AS first_at, max(moment) AS last_at, count(*) AS row_count
    FROM ({rows}) GROUP BY ALL"""
_MARK_RUNS = """
    INSERT INTO internal.lake_changes BY NAME
    SELECT DISTINCT ? AS source, job, run, true AS removes FROM {rows}"""
_HAD_LAKE = "FROM internal.lake WHERE url IS NOT NULL"
_JOB_WINDOWS = """
    SELECT 'rollup_jobs' AS source, job, window_end AS moment
    FROM internal.stale_minutes SEMI JOIN doomed USING (job, run)"""


def period_of(time: str) -> str:
    """SQL for the number of the ten minutes that a time is in."""
    return f"epoch_us({time}) // 600000000"


def is_tracking(db: DuckDBPyConnection) -> bool:
    return db.execute(IS_TRACKING).fetchall() == [(True,)]


def mark(db: DuckDBPyConnection, rows: str, removes: bool = False) -> None:
    """`rows` is a query for `source` and `moment`, and the job, run and worker if they have one."""
    db.execute(_MARK.format(rows=rows, period=period_of("moment"), removes=removes))


def mark_arrivals(db: DuckDBPyConnection, sources: Mapping[str, pa.Table]) -> None:
    """Each table has job, run, worker and started_at. One statement marks them all."""
    parts = [
        rows.select(["job", "run", "worker", "started_at"])
        .rename_columns(["job", "run", "worker", "moment"])
        .append_column("source", pa.repeat(source, rows.num_rows))
        for source, rows in sources.items()
        if rows.num_rows
    ]
    if parts:
        db.register("marked", pa.concat_tables(part.cast(parts[0].schema) for part in parts))
        mark(db, "FROM marked")


def mark_runs(db: DuckDBPyConnection, source: str, rows: str) -> None:
    """For rows that have no time. `rows` is a table or a subquery with job and run."""
    db.execute(_MARK_RUNS.format(rows=rows), [source])


def mark_deleted(db: DuckDBPyConnection) -> None:
    """The runs in `doomed`. Also while no lake is set, or setting it again would keep them."""
    if db.execute(_HAD_LAKE).fetchall():
        mark_runs(db, DELETED_RUN, "doomed")
        mark(db, _JOB_WINDOWS, removes=True)


def name_store(db: DuckDBPyConnection) -> None:
    """A backup calls it too, so that a lake that is set later knows the restored store."""
    db.execute("UPDATE internal.lake SET store_id = hash(uuid()) >> 1 WHERE store_id IS NULL")


def start_tracking(db: DuckDBPyConnection, url: str) -> None:
    """No other transaction may be writing. What changed unmarked is found by copying it all."""
    name_store(db)
    if not is_tracking(db):
        db.execute("UPDATE internal.lake_tables SET columns = NULL")
    db.execute("UPDATE internal.lake SET published_at = NULL WHERE url <> ?", [url])
    db.execute(
        """UPDATE internal.lake SET url = $url, is_tracking = true, is_whole = false
           WHERE NOT is_tracking OR url <> $url""",
        {"url": url},
    )


def stop_tracking(db: DuckDBPyConnection) -> None:
    """A copy of everything would not remove what is gone, so those marks stay."""
    if is_tracking(db):
        db.execute("UPDATE internal.lake SET is_tracking = false")
        for table in ("lake_changes", "lake_pending"):
            db.execute(f"DELETE FROM internal.{table} WHERE NOT removes")


def note_restore(db: DuckDBPyConnection) -> None:
    db.execute("UPDATE internal.lake SET restored_at = ?, is_whole = false", [datetime.now(UTC)])
