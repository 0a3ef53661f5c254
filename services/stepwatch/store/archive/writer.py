"""Writes the archive's files, and removes those that no query can need any more."""

import os
import uuid
from contextlib import suppress
from datetime import date
from pathlib import Path

from duckdb import DuckDBPyConnection

from stepwatch.errors import explain_os_errors
from stepwatch.store.archive.catalog import File, Table, find_folder
from stepwatch.store.archive.sorted_parquet import write_sorted
from stepwatch.store.database import Store

_SPAN = "SELECT min({table.time}), max({table.time}), count(*) FROM ({rows})"
_UNUSED = "FROM internal.written_files ANTI JOIN internal.archive_files USING (path)"


def write_file(
    store: Store, db: DuckDBPyConnection, table: Table, day: date, rows: str
) -> list[File]:
    """Put a query's rows, if it has any, safely on the disk. Nothing reads them until listed.

    Never call it beside `sweep`, which would take the file for one that a crash left.
    """
    [(first_at, last_at, count)] = db.execute(_SPAN.format(table=table, rows=rows)).fetchall()
    if not count:
        return []
    path = f"{table.name}/day={day}/{uuid.uuid4().hex}.parquet"
    with store.transaction() as own:
        own.execute("INSERT INTO internal.written_files VALUES (?)", [path])
    target = find_folder(db) / path
    with explain_os_errors("write to the archive"):
        target.parent.mkdir(parents=True, exist_ok=True)
        write_sorted(db, rows, count, table.order, target, store.folder)
        for written in (target, *target.parents[:4]):
            sync(written)
        return [File(table.name, path, first_at, last_at, count, target.stat().st_size)]


def sweep(store: Store, readers_seconds: float) -> None:
    """Files that an open query or a backup may still read are left for the next call."""
    with store.cursor() as db:
        folder, unused = find_folder(db), [path for (path,) in db.execute(_UNUSED).fetchall()]
    if not unused or not store.outlast_readers(readers_seconds):
        return
    with explain_os_errors("write to the archive"):
        for path in unused:
            remove_file(folder / path)
    with store.transaction() as db:
        db.execute("DELETE FROM internal.written_files WHERE list_contains(?, path)", [unused])


def remove_file(path: Path) -> None:
    """With the last file of a day goes its folder."""
    path.unlink(missing_ok=True)
    with suppress(OSError):
        path.parent.rmdir()


def sync(path: Path) -> None:
    """A file's bytes, or a folder's names, will outlive a power cut."""
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
