"""The open DuckDB file. One process holds it, and its threads each take a cursor."""

import glob
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.store.archive import catalog
from stepwatch.store.comments import apply_comments
from stepwatch.store.migrate import find_pending, migrate, read_migrations

FILE_NAME = "stepwatch.duckdb"
_STAGING = "staging"
# What DuckDB needs for each of its threads. With more threads, large queries run out of memory.
_THREAD_MB = 128

# The order matters: after the last, nothing can be set. With `common_subplan`, a query that
# reads a view of traces twice would first copy all its recent rows into memory.
_LOCK_DOWN = """
    SET GLOBAL memory_limit = '{memory_mb}MiB';
    SET GLOBAL allowed_directories = [{folders}];
    SET GLOBAL threads = least(current_setting('threads'), {most_threads});
    SET GLOBAL disabled_optimizers = 'common_subplan';
    SET GLOBAL TimeZone = 'UTC';
    SET GLOBAL python_enable_replacements = false;
    SET GLOBAL enable_external_access = false;
    SET GLOBAL lock_configuration = true"""

# Failures of the disk, of memory or of the instance, as opposed to faults in our SQL.
_OUTAGES = (
    duckdb.ConnectionException,
    duckdb.FatalException,
    duckdb.InterruptException,
    duckdb.IOException,
    duckdb.OutOfMemoryException,
    duckdb.TransactionException,
)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def is_conflict(error: UnavailableError) -> bool:
    """Whether a transaction only lost to another, and so stored nothing and harmed nothing."""
    cause = error.__cause__
    return isinstance(cause, duckdb.TransactionException) and "conflict" in str(cause).lower()


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder that SQL may write to. What a crash leaves goes at the next opening."""
    (folder / _STAGING).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=(folder / _STAGING).resolve()) as name:
        yield Path(name)


class Store:
    """The caller holds the folder's lock (see `folder.py`).

    Nothing in this process may open the file by other means: closing it would drop DuckDB's lock.
    """

    def __init__(self, folder: Path, memory_mb: int = 512, forget_missing: bool = False) -> None:
        self.folder = folder
        self._forget_missing = forget_missing
        self._path = folder / FILE_NAME
        self._memory_mb = memory_mb
        # Held around a transaction that rewrites rollups. Of two at once, one would be aborted.
        self.rollup_lock = threading.Lock()
        # Held around a transaction that adds traces or removes kinds, or one could lose its kinds.
        self.kinds_lock = threading.Lock()
        # Held around a transaction that saves a silence, or one sent twice could be stored twice.
        self.silences_lock = threading.Lock()
        self._changed = threading.Condition()
        self._cursors: set[DuckDBPyConnection] = set()
        self._holds: set[object] = set()
        shutil.rmtree(folder / _STAGING, ignore_errors=True)
        self._db: DuckDBPyConnection | None = self._open()

    @property
    def is_open(self) -> bool:
        """False from the moment that `close` or `reopen` begins to wait for the cursors."""
        return self._db is not None

    def _open(self) -> DuckDBPyConnection:
        if "?" in str(self._path):
            raise BadInputError(f"DuckDB cannot use {self.folder}, since its path holds a ?")
        migrations = read_migrations()
        try:
            if self._path.exists():
                # Opening to write would checkpoint a file that we may have to leave untouched.
                with duckdb.connect(self._path, read_only=True) as db:
                    find_pending(db, migrations)
            db = duckdb.connect(self._path, config={"memory_limit": f"{self._memory_mb}MiB"})
            try:
                migrate(db, migrations)
                apply_comments(db)
                catalog.open_views(db, self._forget_missing)
                # A scan is checked both by its pattern and by the files that this matches.
                archived = str(catalog.find_folder(db))
                folders = (archived, glob.escape(archived), (self.folder / _STAGING).resolve())
                db.execute(
                    _LOCK_DOWN.format(
                        folders=", ".join(map(catalog.quote, folders)),
                        memory_mb=self._memory_mb,
                        most_threads=max(self._memory_mb // _THREAD_MB, 1),
                    )
                )
            except BaseException:
                db.close()
                raise
        except BadInputError as error:
            raise BadInputError(f"cannot open {self._path}: {error}") from error
        except (*_OUTAGES, duckdb.SerializationException) as error:
            raise UnavailableError(f"cannot open {self._path}: {first_line(error)}") from error
        return db

    @contextmanager
    def cursor(self) -> Iterator[DuckDBPyConnection]:
        """A connection for one thread. Leaving the block rolls back what was not committed."""
        try:
            with self._changed:
                if self._db is None:
                    raise UnavailableError("the store is closed")
                cursor = self._db.cursor()
                self._cursors.add(cursor)
            try:
                yield cursor
            finally:
                with self._changed:
                    self._cursors.remove(cursor)
                    self._changed.notify_all()
                    cursor.close()
        except _OUTAGES as error:
            raise UnavailableError(f"the store failed: {first_line(error)}") from error

    @contextmanager
    def transaction(self) -> Iterator[DuckDBPyConnection]:
        """Commits if the block ends well. A commit can raise though it was stored, so after
        `UnavailableError`, `reopen` and read the progress again.

        Never catch a DuckDB error inside the block: an aborted transaction commits as nothing.
        """
        with self.cursor() as cursor:
            cursor.begin()
            yield cursor
            cursor.commit()

    @contextmanager
    def holding_files(self) -> Iterator[None]:
        """Keeps the archive's present files on the disk, as a cursor does."""
        hold = object()
        with self._changed:
            self._holds.add(hold)
        try:
            yield
        finally:
            with self._changed:
                self._holds.remove(hold)
                self._changed.notify_all()

    def outlast_readers(self, seconds: float) -> bool:
        """Whether all who may be reading the files of an earlier snapshot were done in time."""
        with self._changed:
            readers = self._holds | self._cursors
            return self._changed.wait_for(
                lambda: readers.isdisjoint(self._holds | self._cursors), seconds
            )

    def reopen(self) -> None:
        """A failed checkpoint, or a query that ran out of memory, can invalidate the instance."""
        self.close()
        db = self._open()
        with self._changed:
            self._db = db

    def close(self) -> None:
        """Interrupts whatever is running, and waits for it."""
        with self._changed:
            db, self._db = self._db, None
            while self._cursors:
                for cursor in self._cursors:
                    cursor.interrupt()
                self._changed.wait(0.1)
        if db is not None:
            with suppress(*_OUTAGES):
                db.close()


def append(db: DuckDBPyConnection, table: str, rows: pa.Table) -> None:
    """Insert rows by column name. `table` is one of our own names, never a user's."""
    if rows.num_rows:
        # A transaction keeps whatever it registered until it ends, so the rows are only lent.
        loan = SimpleNamespace(__arrow_c_stream__=rows.__arrow_c_stream__)
        db.register("appended", loan)
        db.execute(f"INSERT INTO {table} BY NAME FROM appended")
        db.unregister("appended")
        del loan.__arrow_c_stream__


def find_bounds(rows: pa.Table) -> dict[str, object]:
    """The `$first` and `$last` of the rows' `started_at`, which keep history out of a scan."""
    span = pc.min_max(rows["started_at"])
    return {"first": span["min"].as_py(), "last": span["max"].as_py()}
