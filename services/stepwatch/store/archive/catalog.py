"""The Parquet tier: which tables have one, which files hold their rows, and the views over those.

Files are outside DuckDB's snapshots. So a file never changes, and a view names its files: a query
sees the list of its own snapshot, and with it each row exactly once.
"""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from duckdb import DuckDBPyConnection

from stepwatch.errors import BadInputError

FOLDER_NAME = "archive"
FILE_PATTERN = r"[a-z_]+/day=[0-9-]+/[0-9a-f]+\.parquet"


@dataclass(frozen=True)
class Table:
    """`internal.NAME` has the recent rows, and `source` shows them as the files hold them."""

    name: str
    source: str
    time: str
    order: str
    owner: str = "job, run"


def _of_steps(name: str, order: str = "started_at") -> Table:
    return Table(name, f"internal.{name}", "started_at", f"job, run, worker, {order}")


def _of_traces(name: str, order: str) -> Table:
    order = f"job, run, worker, started_at, trace_id, {order}"
    return Table(name, f"internal.named_{name}", "started_at", order)


def _of_windows(name: str, order: str, owner: str = "job, run") -> Table:
    return Table(name, f"internal.{name}", "window_end", f"{owner}, {order}, window_end", owner)


# Sorted by run, so that a query on one run skips the row groups of the others.
TRACE_PARTS = (
    _of_traces("nodes", "node_index"),
    _of_traces("node_memory", "node_index, memory_index"),
    _of_traces("node_allocations", "node_index, memory_index, allocation_index"),
    _of_traces("node_outputs", "node_index, output_index"),
    _of_traces("node_references", "node_index, reference_index"),
    _of_traces("profiled_ops", "device, lane, start_ns"),
    _of_traces("devices", "device_index"),
)
# The tables of a group move together. A trace's parts come before what their sources join them to.
DETAIL = (
    (*TRACE_PARTS, _of_steps("traces")),
    (_of_steps("operations"),),
    (_of_steps("debug_tensors"),),
)
SUMMARIES = (
    (_of_steps("steps"),),
    (_of_steps("step_memory"),),
    (_of_steps("metrics", "name, started_at, batch, place"),),
    (_of_steps("utilization", "device, started_at"),),
    (_of_windows("rollup_latency", "worker, phase, window_minutes"),),
    (_of_windows("rollup_memory", "worker, phase, allocator, window_minutes"),),
    (_of_windows("rollup_jobs", "phase, window_minutes", owner="job"),),
    (_of_windows("rollup_ops", "op_type"),),
    (_of_windows("rollup_operations", "operation"),),
    (_of_windows("rollup_metrics", "worker, phase, name"),),
)
TABLES = {table.name: table for group in (*DETAIL, *SUMMARIES) for table in group}


class File(NamedTuple):
    name: str
    path: str
    first_at: datetime
    last_at: datetime
    row_count: int
    size_bytes: int


_DATABASE = "SELECT path FROM duckdb_databases() WHERE database_name = current_database()"
_FILES = f"""
    SELECT {", ".join(File._fields)} FROM internal.archive_files
    WHERE name = coalesce(?, name) ORDER BY first_at, path"""
_ADD_FILE = """
    INSERT INTO internal.archive_files
    SELECT ?, ?, ?, ?, ?, ?, max(version) FROM internal.migrations"""
_ALIKE = """
    SELECT list(path ORDER BY first_at, path), max(last_at) FROM internal.archive_files
    WHERE name = ? GROUP BY migration ORDER BY migration"""
_OVERLAPPING = """
    SELECT DISTINCT name, path FROM internal.archive_files AS file, ({touched}) AS touched
    WHERE list_contains($names, name)
      AND file.first_at <= touched.last_at AND file.last_at >= touched.first_at"""
_HOLDS = """
    FROM {file} JOIN ({touched}) USING ({table.owner})
    WHERE {table.time} BETWEEN first_at AND last_at LIMIT 1"""


def quote(text: object) -> str:
    """A literal, for the few statements that take no parameters."""
    return "'" + str(text).replace("'", "''") + "'"


def find_folder(db: DuckDBPyConnection) -> Path:
    [(database,)] = db.execute(_DATABASE).fetchall()
    return Path(database).with_name(FOLDER_NAME).resolve()


def scan(folder: Path, paths: Iterable[str], are_alike: bool = False) -> str:
    """SQL that reads these files. The folder's own name is no pattern, and no partition.

    Unless they are known to have the same columns, all are opened to find out.
    """
    names = ", ".join(quote(glob.escape(str(folder / path))) for path in paths)
    return f"read_parquet([{names}], hive_partitioning = false, union_by_name = {not are_alike})"


def list_files(db: DuckDBPyConnection, name: str | None = None) -> list[File]:
    return [File(*row) for row in db.execute(_FILES, [name]).fetchall()]


def replace_files(
    db: DuckDBPyConnection, table: Table, old: Sequence[str], new: Sequence[File] = ()
) -> None:
    """Inside the caller's transaction. The old files stay on the disk for earlier snapshots."""
    db.execute("DELETE FROM internal.archive_files WHERE list_contains(?, path)", [list(old)])
    for file in new:
        db.execute(_ADD_FILE, list(file))
    _define_view(db, table)


def _define_view(db: DuckDBPyConnection, table: Table) -> None:
    # The bound is always true. It lets a query on later times drop the files unopened.
    parts = [
        f"FROM {scan(find_folder(db), paths, are_alike=True)} "
        f"WHERE {table.time} <= {quote(last_at.isoformat())}::TIMESTAMPTZ"
        for paths, last_at in db.execute(_ALIKE, [table.name]).fetchall()
    ]
    rows = " UNION ALL BY NAME ".join(parts) or f"FROM {table.source} WHERE false"
    db.execute(f"CREATE OR REPLACE VIEW archive.{table.name} AS {rows}")


def open_views(db: DuckDBPyConnection, forget_missing: bool) -> None:
    """Views hold whole paths, and the folder may have moved since they were made."""
    folder, files = find_folder(db), list_files(db)
    missing = [file.path for file in files if not _is_whole(folder / file.path, file.size_bytes)]
    if missing and not forget_missing:
        raise BadInputError(
            f"{len(missing)} file(s) of its archive are missing or cut short, such as "
            f"{folder / missing[0]}: put them back, or run `stepwatch archive --forget-missing`"
        )
    with db.cursor() as cursor:
        cursor.begin()
        for name in {file.name for file in files}:
            replace_files(cursor, TABLES[name], missing)
        cursor.commit()


def _is_whole(path: Path, size_bytes: int) -> bool:
    return path.is_file() and path.stat().st_size == size_bytes


def unarchive(db: DuckDBPyConnection, names: list[str], touched: str) -> None:
    """Bring back the files whose rows the caller's transaction may change.

    `touched` is a query for job, run, first_at and last_at. Retention archives the rows again.
    """
    for name, path in db.execute(_OVERLAPPING.format(touched=touched), {"names": names}).fetchall():
        table, file = TABLES[name], scan(find_folder(db), [path])
        if db.execute(_HOLDS.format(file=file, touched=touched, table=table)).fetchall():
            db.execute(f"INSERT INTO internal.{name} BY NAME FROM {file} ORDER BY {table.time}")
            replace_files(db, table, [path])
