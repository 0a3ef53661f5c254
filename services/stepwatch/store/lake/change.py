"""What the publisher hands to the lake's process for one table, and how both write Parquet."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.store.archive.catalog import quote

STORE, COMMIT = "lake_store", "lake_commit"
"""The columns that say which store published a row, and in which of its commits."""

FILE_BYTES = 256 << 20
# DuckDB holds a row group in memory, for each of its threads.
_FORMAT = f"""
    FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, WRITE_BLOOM_FILTER false, RETURN_STATS,
    ROW_GROUP_SIZE 65536, ROW_GROUP_SIZE_BYTES '16MiB', FILE_SIZE_BYTES {FILE_BYTES}"""


@dataclass(frozen=True)
class Change:
    """Making it twice leaves the same rows as making it once.

    The rows of `files` take the place of those that agree with one of them in `key` and, if
    `is_timed`, in `time`. The rows in `removed` and `undone` go too.
    """

    name: str
    number: int
    schema: pa.Schema
    time: str | None
    key: tuple[str, ...]
    is_timed: bool
    files: list[Path]
    removed: pa.Table
    """It has the columns of `key`, and first_at and last_at."""
    undone: tuple[int, int] | None = None
    """The first and last numbers of this store's commits whose rows go."""

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.removed.num_rows or self.undone)


def write_parquet(db: DuckDBPyConnection, rows: str, folder: Path) -> list[Path]:
    """Stream a query's rows into a new folder. Returns the files that have rows."""
    written = db.execute(f"COPY ({rows}) TO {quote(folder)} ({_FORMAT})").fetchall()
    return [Path(path) for path, count, *_ in written if count]
