"""Topics for one machine: a table in a SQLite file, which several processes may open.

SQLite before 3.51.3 can lose a commit that resets the write-ahead log while another connection is
starting a checkpoint (sqlite.org/wal.html#walresetbug). So automatic checkpoints are off, and ours
run under the write lock, where nobody can commit.
"""

import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

from stepwatch.errors import UnavailableError
from stepwatch.topics.contract import (
    Extent,
    Message,
    OffsetLostError,
    Partition,
    Position,
    Report,
    topic_names,
)
from stepwatch.wire.envelope import split
from stepwatch.wire.v1.envelope_pb2 import Envelope

FILE_NAME = "topics.sqlite"
_BUSY_SECONDS = 10
_LOG_BYTES = 4 << 20
_POLL_BYTES = 4 << 20
_POLL_MESSAGES = 20_000
_IDLE_SECONDS = 0.02
_TRIM_MESSAGES = 2_000
_INSERT_ROWS, _INSERT_BYTES = 256, 128 << 10
_SPARE_BYTES, _COPIED_BYTES = 4 << 20, 32 << 20

_TABLES = (
    """CREATE TABLE IF NOT EXISTS topics (
        name TEXT PRIMARY KEY, incarnation TEXT NOT NULL, next_offset INTEGER NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS messages (
        topic TEXT NOT NULL, offset INTEGER NOT NULL, value BLOB NOT NULL,
        UNIQUE (topic, offset))""",
)
_EXTENT = """
    SELECT incarnation,
           coalesce((SELECT min(offset) FROM messages WHERE topic = name), next_offset),
           next_offset
    FROM topics WHERE name = ?"""
_TRIM = "DELETE FROM messages WHERE topic = ? AND offset < ?"
_ROOM = """
    SELECT freelist_count * page_size, (page_count - freelist_count) * page_size
    FROM pragma_freelist_count, pragma_page_count, pragma_page_size"""
_READ = "SELECT offset, value FROM messages WHERE topic = ? AND offset >= ? ORDER BY offset LIMIT ?"

_Row = tuple[str, int, bytes]


class _File:
    def __init__(self, folder: Path, prefix: str) -> None:
        self._path = folder.absolute() / FILE_NAME
        self._log = self._path.with_name(f"{FILE_NAME}-wal")
        self._names = topic_names(prefix)
        self._lock = threading.Lock()
        with self._explained():
            folder.mkdir(parents=True, exist_ok=True)
            self._db = self._connect()
            self._use_wal()
            # VACUUM would otherwise need a folder for temporary files.
            self._db.execute("PRAGMA temp_store = MEMORY")
            self._db.execute("PRAGMA wal_autocheckpoint = 0")
            # A log that starts again is cut to this size, so a longer one needs a checkpoint.
            self._db.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
        with self._transaction():
            for statement in _TABLES:
                self._db.execute(statement)
            self._db.executemany(
                "INSERT OR IGNORE INTO topics VALUES (?, ?, 0)",
                [(name, f"embedded:{uuid.uuid4()}") for name in self._names.values()],
            )

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )

    def _use_wal(self) -> None:
        # SQLite does not apply its busy time-out to this switch, and new files are raced for.
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._db.execute("PRAGMA journal_mode = WAL")
                # An acknowledged message must outlive a power cut.
                self._db.execute("PRAGMA synchronous = FULL")
                # Some builds overwrite what they delete, which would write every message twice.
                self._db.execute("PRAGMA secure_delete = OFF")
                return
            except sqlite3.OperationalError as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(_IDLE_SECONDS)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise UnavailableError(f"cannot use the topics in {self._path}: {error}") from error

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock:
            with self._explained(), self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield
            # The commit stands whatever happens here, and the next one tries again.
            with suppress(sqlite3.Error, OSError):
                if self._log.stat().st_size > _LOG_BYTES:
                    self._checkpoint()

    def _checkpoint(self) -> None:
        """Through a second connection, since one that is in a transaction cannot checkpoint."""
        with closing(self._connect()) as other, self._db:
            self._db.execute("BEGIN IMMEDIATE")
            other.execute("PRAGMA synchronous = FULL")
            other.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        with self._lock:
            self._db.close()


class EmbeddedPublisher(_File):
    def publish(self, envelopes: Sequence[Envelope]) -> list[Position]:
        partitions = {topic: Partition(name, 0) for topic, name in self._names.items()}
        positions = []

        def make_rows(ends: dict[str, int]) -> Iterator[_Row]:
            for envelope in envelopes:
                partition = partitions[envelope.topic]
                name = partition.topic
                for value in split(envelope):
                    yield name, ends[name], value
                    ends[name] += 1
                positions.append(Position(partition, ends[name] - 1))

        with self._transaction():
            starts = dict(self._db.execute("SELECT name, next_offset FROM topics"))
            ends = dict(starts)
            for rows in _group_rows(make_rows(ends)):
                insert = "INSERT INTO messages VALUES " + ", ".join(["(?, ?, ?)"] * len(rows))
                self._db.execute(insert, list(chain.from_iterable(rows)))
            self._db.executemany(
                "UPDATE topics SET next_offset = ? WHERE name = ?",
                [(end, name) for name, end in ends.items() if end != starts[name]],
            )
        return positions

    def submit(self, requests: Sequence[Sequence[Envelope]], report: Report) -> None:
        try:
            positions = iter(self.publish(list(chain.from_iterable(requests))))
        except Exception as error:
            if len(requests) == 1 or _is_locked(error):
                raise
            # One of them may be too large for the room that is left on the disk.
            self._submit_each(requests, report)
        else:
            for index, request in enumerate(requests):
                report(index, list(islice(positions, len(request))))

    def _submit_each(self, requests: Sequence[Sequence[Envelope]], report: Report) -> None:
        for index, request in enumerate(requests):
            try:
                report(index, self.publish(request))
            except Exception as error:
                if _is_locked(error):
                    raise
                report(index, error)


def _group_rows(rows: Iterator[_Row]) -> Iterator[list[_Row]]:
    """Many to a statement, since after each one this thread waits for the interpreter's lock.

    A cached statement keeps a copy of its values, so a large row goes alone.
    """
    group: list[_Row] = []
    size = 0
    for row in rows:
        if group and (len(group) == _INSERT_ROWS or size + len(row[2]) > _INSERT_BYTES):
            yield group
            group, size = [], 0
        group.append(row)
        size += len(row[2])
    if group:
        yield group


def _is_locked(error: Exception) -> bool:
    """Whether the wait for another writer timed out, which each request would only repeat."""
    return getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


class EmbeddedReader(_File):
    def __init__(self, folder: Path, prefix: str) -> None:
        super().__init__(folder, prefix)
        self._offsets: dict[Partition, int] = {}

    def claim(self, store: str) -> None:
        """The topics lie in the store's own folder, whose lock already keeps others out."""

    def extents(self) -> dict[Partition, Extent]:
        with self._explained():
            return {
                Partition(name, 0): Extent(*self._db.execute(_EXTENT, (name,)).fetchone())
                for name in self._names.values()
            }

    def seek(self, offsets: Mapping[Partition, int]) -> None:
        self._offsets = dict(offsets)

    def poll(self, wait_seconds: float) -> list[Message]:
        deadline = time.monotonic() + wait_seconds
        while True:
            with self._explained():
                messages = [m for partition in self._offsets for m in self._read(partition)]
            if messages or time.monotonic() >= deadline:
                return messages
            time.sleep(_IDLE_SECONDS)

    def tell(self) -> dict[Partition, int]:
        return dict(self._offsets)

    def mirror(self, offsets: Mapping[Partition, int]) -> None:
        """No outside tool reads these topics."""

    def trim(self, offsets: Mapping[Partition, int]) -> None:
        """In short transactions, since publishers wait for each."""
        for partition, extent in self.extents().items():
            end = offsets.get(partition, 0)
            for start in range(extent.start, end, _TRIM_MESSAGES):
                with self._transaction():
                    self._db.execute(_TRIM, (partition.topic, min(start + _TRIM_MESSAGES, end)))
        self._shrink()

    def _shrink(self) -> None:
        """This copies what is in use, so it waits until that is little. Free pages are reused."""
        with self._lock, self._explained():
            free, used = self._db.execute(_ROOM).fetchone()
            if free > max(_SPARE_BYTES, 10 * used) and used < _COPIED_BYTES:
                self._db.execute("VACUUM")
                self._checkpoint()

    def _read(self, partition: Partition) -> list[Message]:
        messages = []
        size = 0
        arguments = (partition.topic, self._offsets[partition], _POLL_MESSAGES)
        with closing(self._db.execute(_READ, arguments)) as rows:
            for offset, value in rows:
                if offset != self._offsets[partition]:
                    raise OffsetLostError
                messages.append(Message(Position(partition, offset), value))
                self._offsets[partition] += 1
                size += len(value)
                if size >= _POLL_BYTES:
                    break
        return messages
