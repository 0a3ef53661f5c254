"""Makes one connection see the tables as they stood at an earlier time."""

from datetime import datetime

from duckdb import DuckDBPyConnection

# The column that says when a row came to be, by the first of these names that the table has.
_TIMED = """
    SELECT table_name, arg_min(column_name, place) FROM (
        SELECT *, list_position(['window_end', 'pending_at', 'reported_at', 'received_at',
                                 'noticed_at', 'queued_at', 'created_at', 'started_at'],
                                column_name) AS place
        FROM duckdb_columns()
        WHERE database_name = current_database() AND schema_name = 'main' AND NOT internal
    ) WHERE place IS NOT NULL GROUP BY table_name"""


def rewind(db: DuckDBPyConnection, moment: datetime) -> None:
    """Temporary views hide the later rows. What rows say, such as a run's status, stays as now."""
    [(database,)] = db.execute("SELECT current_database()").fetchall()
    db.execute(
        ";".join(
            f'CREATE TEMP VIEW "{table}" AS FROM "{database}".main."{table}" '
            f"WHERE {column} <= '{moment.isoformat()}'::TIMESTAMPTZ"
            for table, column in db.execute(_TIMED).fetchall()
        )
    )
