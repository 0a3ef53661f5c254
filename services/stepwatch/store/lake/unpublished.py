"""What retention may not delete yet, because the lake does not have it."""

from datetime import date

from duckdb import DuckDBPyConnection

from stepwatch.store.lake.changes import is_tracking
from stepwatch.store.lake.pending import select_differences
from stepwatch.store.lake.tables import read_tables

_MARKS = "(FROM internal.lake_changes UNION ALL BY NAME FROM internal.lake_pending)"
_DAYS = f"SELECT DISTINCT unnest([first_at::DATE, last_at::DATE]) FROM {_MARKS}"
_SPARE = "DELETE FROM doomed WHERE (job, run) IN (SELECT (job, run) FROM ({}) WHERE run NOT NULL)"
_FORGET = "DELETE FROM internal.lake_digests WHERE (job, run) IN (SELECT (job, run) FROM doomed)"


def is_copying(db: DuckDBPyConnection) -> bool:
    """Whether the lake is being given everything. Until it has it, nothing may go."""
    return bool(db.execute("FROM internal.lake WHERE is_tracking AND NOT is_whole").fetchall())


def list_days(db: DuckDBPyConnection) -> set[date]:
    return {day for (day,) in db.execute(_DAYS).fetchall()} if is_tracking(db) else set()


def spare_runs(db: DuckDBPyConnection) -> None:
    """Take the runs that have something to publish out of the table `doomed`."""
    if is_copying(db):
        db.execute("DELETE FROM doomed")
    elif is_tracking(db) and db.execute("FROM doomed LIMIT 1").fetchall():
        db.execute(_SPARE.format(f"FROM {_MARKS}"))
        for table in read_tables(db):
            if table.owner and not table.sources:
                db.execute(_SPARE.format(select_differences(table)))


def leave_in_lake(db: DuckDBPyConnection) -> None:
    """The runs in `doomed` are going by age. With no digests, the publisher will not miss them."""
    db.execute(_FORGET)
