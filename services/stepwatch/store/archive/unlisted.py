"""Files in the archive that this store never wrote: a restored store finds those of the one before.

No query reads them. They may be the only copy of their rows, so they go only when asked for: by
deleting a run, by an age for deleting, or all at once.
"""

import re
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import duckdb

from stepwatch.errors import explain_os_errors
from stepwatch.store.archive import catalog
from stepwatch.store.archive.catalog import Table, quote
from stepwatch.store.archive.sorted_parquet import write_sorted
from stepwatch.store.archive.writer import remove_file, sync
from stepwatch.store.database import Store
from stepwatch.wire.clocks import FIRST_DATE

_KNOWN = "SELECT path FROM internal.written_files UNION SELECT path FROM internal.archive_files"
_FILE = re.compile(catalog.FILE_PATTERN)


def find(store: Store) -> list[Path]:
    """Never call it beside `write_file`."""
    with store.cursor() as db:
        folder, known = catalog.find_folder(db), {path for (path,) in db.execute(_KNOWN).fetchall()}
    paths = {path.relative_to(folder).as_posix() for path in folder.glob("*/*/*.parquet")}
    ours = (path for path in paths - known if _FILE.fullmatch(path))
    return sorted(folder / path for path in ours if path.partition("/")[0] in catalog.TABLES)


def remove(paths: Iterable[Path]) -> None:
    with explain_os_errors("write to the archive"):
        for path in paths:
            remove_file(path)


def drop_days(store: Store, tables: Sequence[Table], before: datetime) -> None:
    names, first_kept = {table.name for table in tables}, f"day={before.date()}"
    old = [p for p in find(store) if p.parts[-3] in names and p.parent.name < first_kept]
    # Rows with no date were stored before their file was written, and no more is known of them.
    first_dated = f"day={FIRST_DATE.date()}"
    remove(p for p in old if p.parent.name >= first_dated or p.stat().st_mtime < before.timestamp())


def delete_run(store: Store, job: str, run: str) -> None:
    """The job's own rollups counted the run, and no pass will correct these, so they go too."""
    for path in find(store):
        table, rows = catalog.TABLES[path.parts[-3]], catalog.scan(path.parent, [path.name])
        its_own = f"job = {quote(job)}"
        if "run" in table.owner:
            its_own += f" AND run = {quote(run)}"
        with store.cursor() as db, explain_os_errors("write to the archive"):
            own = others = 0
            # A file that a crash cut short cannot be read, by anyone.
            with suppress(duckdb.InvalidInputException):
                counts = f"SELECT count(*) FILTER ({its_own}), count(*) FILTER (NOT ({its_own}))"
                [(own, others)] = db.execute(f"{counts} FROM {rows}").fetchall()
            if own and others:
                target = path.with_stem(uuid.uuid4().hex)
                rest = f"FROM {rows} WHERE NOT ({its_own})"
                write_sorted(db, rest, others, table.order, target, store.folder)
                sync(target)
                sync(target.parent)
            if own:
                remove_file(path)
