"""Deletes from both tiers, by run or by age, inside the caller's transaction."""

from collections.abc import Sequence
from datetime import datetime

from duckdb import DuckDBPyConnection

from stepwatch.errors import BadInputError
from stepwatch.store.archive import catalog, unlisted
from stepwatch.store.archive.catalog import Table, quote
from stepwatch.store.archive.writer import write_file
from stepwatch.store.database import Store

_TABLES_OF_RUNS = """
    SELECT schema_name || '.' || table_name FROM duckdb_columns()
    WHERE database_name = current_database() AND column_name = 'run'
      AND table_oid IN (SELECT table_oid FROM duckdb_tables() WHERE NOT temporary)"""
# A silence's run is a glob, and a group must stay to send its resolution.
_KEPT = {"main.silences", "internal.alert_groups", "internal.stale_minutes"}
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
    WHERE job = ? AND run = ? AND window_minutes = 1"""
_EXPIRED = """
    SELECT job, run FROM runs WHERE last_seen_at < date_trunc('day', ?) - INTERVAL 1 MINUTE"""


def delete_run(db: DuckDBPyConnection, store: Store, job: str, run: str) -> None:
    statuses = db.execute(
        "SELECT status FROM workers WHERE job = ? AND run = ?", [job, run]
    ).fetchall()
    if not statuses:
        raise BadInputError(f"job {job} has no run named {run}")
    if ("running",) in statuses:
        raise BadInputError(f"run {run} of job {job} is still running")
    unlisted.delete_run(store, job, run)
    db.execute(_MARK_STALE, [job, run])
    its_own = f"job = {quote(job)} AND run = {quote(run)}"
    for file in catalog.list_files(db):
        table, rows = catalog.TABLES[file.name], catalog.scan(catalog.find_folder(db), [file.path])
        if "run" in table.owner and db.execute(f"FROM {rows} WHERE {its_own} LIMIT 1").fetchall():
            others = f"FROM {rows} WHERE NOT ({its_own})"
            rest = write_file(store, db, table, file.first_at.date(), others)
            catalog.replace_files(db, table, [file.path], rest)
    db.execute("CREATE TEMP TABLE doomed AS SELECT ? AS job, ? AS run", [job, run])
    _delete_doomed(db)


def drop_files(db: DuckDBPyConnection, tables: Sequence[Table], before: datetime) -> None:
    """Whole UTC days go at once, so that no trace is left with only some of its parts."""
    for table in tables:
        files = catalog.list_files(db, table.name)
        if old := [file.path for file in files if file.last_at.date() < before.date()]:
            catalog.replace_files(db, table, old)


def drop_runs(db: DuckDBPyConnection, before: datetime) -> None:
    """Forget the runs whose every day `drop_files` has dropped."""
    db.execute(f"CREATE TEMP TABLE doomed AS {_EXPIRED}", [before])
    if db.execute("FROM doomed LIMIT 1").fetchall():
        _delete_doomed(db)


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
