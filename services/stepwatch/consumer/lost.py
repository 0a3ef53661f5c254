"""What silence means, once ingest has caught up."""

from datetime import datetime

from duckdb import DuckDBPyConnection

_TAKE_OUT = """
    DELETE FROM internal.workers WHERE status = 'running' AND last_seen_at < $before RETURNING *"""


def note_progress(db: DuckDBPyConnection, caught_up_at: datetime, since: datetime) -> None:
    db.execute("DELETE FROM internal.progress")
    db.execute("INSERT INTO internal.progress VALUES (?, ?)", [caught_up_at, since])


def mark_lost(db: DuckDBPyConnection, silent_since: datetime) -> None:
    """All that was published up to now must be stored, or a backlog would look like silence."""
    db.register("taken", db.sql(_TAKE_OUT, params={"before": silent_since}).to_arrow_table())
    db.execute("INSERT INTO internal.workers SELECT * REPLACE ('lost' AS status) FROM taken")
