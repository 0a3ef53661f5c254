"""Topics for one machine: a table in a SQLite file, which several processes may open."""

import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from stepwatch.errors import UnavailableError
from stepwatch.topics.contract import (
    Extent,
    Message,
    OffsetLostError,
    Partition,
    Position,
    topic_names,
)
from stepwatch.wire.envelope import split
from stepwatch.wire.v1.envelope_pb2 import Envelope

FILE_NAME = "topics.sqlite"
_BUSY_SECONDS = 10
_POLL_BYTES = 4 << 20
_POLL_MESSAGES = 20_000
_IDLE_SECONDS = 0.02
_TRIM_MESSAGES = 2_000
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


class _File:
    def __init__(self, folder: Path, prefix: str) -> None:
        self._path = folder / FILE_NAME
        self._names = topic_names(prefix)
        self._lock = threading.Lock()
        with self._explained():
            folder.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(
                self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._use_wal()
            # An acknowledged message must outlive a power cut.
            self._db.execute("PRAGMA synchronous = FULL")
            # VACUUM would otherwise need a folder for temporary files.
            self._db.execute("PRAGMA temp_store = MEMORY")
            self._db.execute(f"PRAGMA journal_size_limit = {_POLL_BYTES}")
        with self._transaction():
            for statement in _TABLES:
                self._db.execute(statement)
            self._db.executemany(
                "INSERT OR IGNORE INTO topics VALUES (?, ?, 0)",
                [(name, f"embedded:{uuid.uuid4()}") for name in self._names.values()],
            )

    def _use_wal(self) -> None:
        # SQLite does not apply its busy time-out to this switch, and new files are raced for.
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._db.execute("PRAGMA journal_mode = WAL")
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
        with self._lock, self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def close(self) -> None:
        with self._lock:
            self._db.close()


class EmbeddedPublisher(_File):
    def publish(self, envelopes: Sequence[Envelope]) -> list[Position]:
        positions = []
        with self._transaction():
            ends = dict(self._db.execute("SELECT name, next_offset FROM topics"))
            for envelope in envelopes:
                name = self._names[envelope.topic]
                for value in split(envelope):
                    self._db.execute(
                        "INSERT INTO messages VALUES (?, ?, ?)", (name, ends[name], value)
                    )
                    ends[name] += 1
                positions.append(Position(Partition(name, 0), ends[name] - 1))
            self._db.executemany(
                "UPDATE topics SET next_offset = ? WHERE name = ?",
                [(end, name) for name, end in ends.items()],
            )
        return positions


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
