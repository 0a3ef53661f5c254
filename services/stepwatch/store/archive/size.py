"""Finds how many of the oldest rows must move for the DuckDB file to be within its size.

For each column of each row group, DuckDB keeps a little metadata outside its memory limit. So the
file's size bounds that memory too.
"""

from datetime import UTC, datetime, timedelta
from itertools import accumulate

from duckdb import DuckDBPyConnection

from stepwatch.store.archive.catalog import TABLES

# Each rollup pass reads an hour back, and would open every file of a table if one were that recent.
KEPT = timedelta(hours=2)
# Going well under the size, in whole periods, makes a few large files and not one at every pass.
_TARGET_SHARE = 0.75
_PERIOD_SECONDS = 900

_USED_BYTES = """
    SELECT used_blocks * block_size FROM pragma_database_size()
    WHERE database_name = current_database()"""
_STORED_ROWS = """
    SELECT sum(estimated_size) FROM duckdb_tables()
    WHERE database_name = current_database() AND schema_name = 'internal'
      AND list_contains(?, table_name)"""
_TIMES = " UNION ALL ".join(f"SELECT {t.time} FROM internal.{t.name}" for t in TABLES.values())
_PERIODS = f"""
    SELECT epoch_us(moment) // 1000000 // {_PERIOD_SECONDS} * {_PERIOD_SECONDS}, count(*)
    FROM ({_TIMES}) AS times (moment) GROUP BY ALL ORDER BY 1"""


def find_cutoff(db: DuckDBPyConnection, most_bytes: int, now: datetime) -> datetime | None:
    """The time before which rows should move, or None if none should."""
    [(used_bytes,)] = db.execute(_USED_BYTES).fetchall()
    if used_bytes <= most_bytes:
        return None
    periods: list[tuple[int, int]] = db.execute(_PERIODS).fetchall()
    [(stored_rows,)] = db.execute(_STORED_ROWS, [list(TABLES)]).fetchall()
    # Rows that have moved take their room until a checkpoint, and must not be counted again.
    rows = sum(count for _, count in periods)
    row_bytes = used_bytes / max(stored_rows, rows, 1)
    if rows * row_bytes <= most_bytes:
        return None
    excess_rows = rows - _TARGET_SHARE * most_bytes / row_bytes
    # While ingest works through a backlog, the recent rows are hours behind the clock.
    newest = max((start for start, _ in periods if start <= now.timestamp()), default=0)
    cutoff = None
    for (start, _), total in zip(periods, accumulate(count for _, count in periods), strict=True):
        if start + _PERIOD_SECONDS > newest - KEPT.total_seconds():
            break
        cutoff = datetime.fromtimestamp(start + _PERIOD_SECONDS, UTC)
        if total >= excess_rows:
            break
    return cutoff
