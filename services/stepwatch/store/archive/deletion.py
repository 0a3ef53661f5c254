"""Deletes from both tiers, by run or by age, inside the caller's transaction."""

from collections.abc import Sequence
from datetime import datetime

from duckdb import DuckDBPyConnection

from stepwatch.errors import BadInputError
from stepwatch.store.archive import catalog, unlisted
from stepwatch.store.archive.catalog import File, Table, quote
from stepwatch.store.archive.writer import write_file
from stepwatch.store.database import Store
from stepwatch.store.lake import changes, unpublished
from stepwatch.wire.clocks import FIRST_DATE, is_dated

_TABLES_OF_RUNS = """
    SELECT schema_name || '.' || table_name FROM duckdb_columns()
    WHERE database_name = current_database() AND column_name = 'run'
      AND table_oid IN (SELECT table_oid FROM duckdb_tables() WHERE NOT temporary)"""
# A silence's run is a glob, and a group must stay to send its resolution. The rest is work to do.
_KEPT = {
    *("main.silences", "internal.alert_groups", "internal.stale_minutes"),
    *("internal.lake_changes", "internal.lake_pending", "internal.lake_digests"),
}
_FORGET_SHARED = """
    DELETE FROM internal.source_texts
    WHERE text_id NOT IN (SELECT text_id FROM internal.files WHERE text_id IS NOT NULL);
    DELETE FROM internal.stacks WHERE stack_id NOT IN (
        SELECT stack_id FROM internal.calls UNION SELECT stack_id FROM internal.op_stacks)"""

# The job's own rollups counted the run's steps, so the next rollup pass makes them again.
_MARK_STALE = """
    INSERT INTO internal.stale_minutes BY NAME
    SELECT DISTINCT job, run, worker, phase, window_end, true AS has_steps, true AS has_memory
    FROM (FROM rollup_latency UNION ALL BY NAME FROM rollup_memory)
    WHERE {} AND window_minutes = 1"""
# Rows with no date are as old as the last time that any of their run's were stored.
_UNDATED = """
    SELECT job, run FROM internal.workers WHERE started_at < $first_date
    GROUP BY ALL HAVING max(stored_at) {} date_trunc('day', $before)"""
_EXPIRED = f"""
    SELECT job, run FROM runs WHERE last_seen_at < date_trunc('day', $before) - INTERVAL 1 MINUTE
    EXCEPT ({_UNDATED.format(">=")})"""


def delete_run(db: DuckDBPyConnection, store: Store, job: str, run: str) -> None:
    statuses = db.execute(
        "SELECT status FROM workers WHERE job = ? AND run = ?", [job, run]
    ).fetchall()
    if not statuses:
        raise BadInputError(f"job {job} has no run named {run}")
    if ("running",) in statuses:
        raise BadInputError(f"run {run} of job {job} is still running")
    unlisted.delete_run(store, job, run)
    its_own = f"job = {quote(job)} AND run = {quote(run)}"
    db.execute(_MARK_STALE.format(its_own))
    _delete_archived(db, store, catalog.list_files(db), its_own)
    db.execute("CREATE TEMP TABLE doomed AS SELECT ? AS job, ? AS run", [job, run])
    changes.mark_deleted(db)
    _delete_doomed(db)


def _delete_archived(
    db: DuckDBPyConnection, store: Store, files: Sequence[File], condition: str
) -> None:
    for file in files:
        table, rows = catalog.TABLES[file.name], catalog.scan(catalog.find_folder(db), [file.path])
        if "run" in table.owner and db.execute(f"FROM {rows} WHERE {condition} LIMIT 1").fetchall():
            others = f"FROM {rows} WHERE NOT ({condition})"
            rest = write_file(store, db, table, file.first_at.date(), others)
            catalog.replace_files(db, table, [file.path], rest)


def drop_undated(
    db: DuckDBPyConnection, store: Store, tables: Sequence[Table], before: datetime
) -> None:
    """Runs of any age share the files of rows with no date, so those are written again."""
    _choose_doomed(db, _UNDATED.format("<"), before)
    runs = db.execute("FROM doomed").fetchall()
    if not runs:
        return
    names = ", ".join(f"({quote(job)}, {quote(run)})" for job, run in runs)
    expired = f"(job, run) IN (SELECT (job, run) FROM (VALUES {names}) AS expired (job, run))"
    if any(table.name in ("rollup_latency", "rollup_memory") for table in tables):
        db.execute(_MARK_STALE.format(f"{expired} AND window_end < ?"), [FIRST_DATE])
    files = [file for table in tables for file in catalog.list_files(db, table.name)]
    _delete_archived(db, store, [file for file in files if not is_dated(file.last_at)], expired)


def drop_files(db: DuckDBPyConnection, tables: Sequence[Table], before: datetime) -> None:
    """Whole UTC days go at once, so that no trace is left with only some of its parts."""
    if unpublished.is_copying(db):
        return
    waiting = unpublished.list_days(db)
    for table in tables:
        files = [file for file in catalog.list_files(db, table.name) if is_dated(file.last_at)]
        days = {file.path: file.last_at.date() for file in files}
        if old := [
            path for path, day in days.items() if day < before.date() and day not in waiting
        ]:
            catalog.replace_files(db, table, old)


def drop_runs(db: DuckDBPyConnection, before: datetime) -> None:
    """Forget the runs whose every day `drop_files` has dropped."""
    _choose_doomed(db, _EXPIRED, before)
    if db.execute("FROM doomed LIMIT 1").fetchall():
        unpublished.leave_in_lake(db)
        _delete_doomed(db)


def _choose_doomed(db: DuckDBPyConnection, expired: str, before: datetime) -> None:
    params = {"before": before, "first_date": FIRST_DATE}
    db.execute(f"CREATE TEMP TABLE doomed AS {expired}", params)
    unpublished.spare_runs(db)


def _delete_doomed(db: DuckDBPyConnection) -> None:
    for part in catalog.TRACE_PARTS:
        db.execute(
            f"""DELETE FROM internal.{part.name} WHERE trace_id IN (
                SELECT trace_id FROM internal.traces SEMI JOIN doomed USING (job, run))"""
        )
    for (table,) in db.execute(_TABLES_OF_RUNS).fetchall():
        if table not in _KEPT:
            db.execute(f"DELETE FROM {table} WHERE (job, run) IN (SELECT (job, run) FROM doomed)")
    db.execute(_FORGET_SHARED)
