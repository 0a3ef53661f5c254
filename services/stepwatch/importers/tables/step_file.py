"""The steps of one table in a temporary SQLite file, so that memory does not grow with the rows."""

import marshal
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stepwatch.wire.v1.payload_pb2 import Phase

# A reading's peak, held and limit bytes, then its duration, gap and wait.
Values = tuple[int | None, int | None, int | None, int | None, int | None, int | None]

_UNSAVED_ROWS = 10_000
_FEW_STEPS = 16

_CREATE = """
    PRAGMA temp_store = FILE;
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -16384;
    CREATE TABLE steps (id INTEGER PRIMARY KEY, worker, phase, number, start, copy, rows)"""
_INDEX = """
    CREATE INDEX by_number ON steps (worker, phase, number) WHERE number IS NOT NULL;
    CREATE INDEX by_start ON steps (worker, phase, number, start) WHERE number IS NOT NULL"""
_SAVE = """
    INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET rows = excluded.rows"""
_NUMBERED = "SELECT * FROM steps INDEXED BY {} WHERE worker = ? AND phase = ? AND number = ? "
_LAST = _NUMBERED.format("by_number") + "ORDER BY id DESC LIMIT 1"
_LAST_AT = _NUMBERED.format("by_start") + "AND start = ? ORDER BY id DESC LIMIT 1"
_AFTER = _NUMBERED.format("by_number") + "AND id > ? ORDER BY id"
_AFTER_WITHIN = _NUMBERED.format("by_start") + "AND id > ? AND start BETWEEN ? AND ? ORDER BY id"
_ALL = "SELECT * FROM steps ORDER BY worker, start, id"

# A worker's index, a phase and a step's number.
Key = tuple[int, Phase, int]


@dataclass(slots=True)
class Step:
    """A sample too, which has no number and no duration."""

    # Counts up in the order of the file. It is not the id that is stored.
    id: int
    worker: int
    phase: Phase
    number: int | None
    start_micros: int
    # Tells apart the steps that share a number and a start, as they can when times are coarse.
    copy: int
    rows: dict[str | None, Values]


class StepFile:
    """Raises `sqlite3.OperationalError` if the disk is full. Not even a crash leaves the file."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_CREATE)
        self._unsaved: dict[int, Step] = {}
        self._unsaved_rows = 0

    def save(self, step: Step) -> None:
        """Call it for each row that a step gains."""
        self._unsaved[step.id] = step
        self._unsaved_rows += len(step.rows)
        if self._unsaved_rows >= _UNSAVED_ROWS:
            self._flush()

    def find_last(self, key: Key) -> Step | None:
        return next(self._search(_LAST, key), None)

    def find_last_at(self, key: Key, start_micros: int) -> Step | None:
        return next(self._search(_LAST_AT, (*key, start_micros)), None)

    def find_after(self, key: Key, after: int, span: tuple[int, int] | None) -> Iterator[Step]:
        """The steps with later ids, in order. Those that start outside `span` may be left out."""
        for count, step in enumerate(self._search(_AFTER, (*key, after)), 1):
            yield step
            # A number that recurs all through the file would otherwise be scanned for every row.
            if span and count == _FEW_STEPS:
                yield from self._search(_AFTER_WITHIN, (*key, step.id, *span))
                return

    def read_all(self) -> Iterator[Step]:
        """By worker, then by time."""
        self._flush()
        return map(_load, self._db.execute(_ALL))

    def close(self) -> None:
        self._db.close()

    @cached_property
    def _indexed(self) -> sqlite3.Connection:
        """Most tables are in order and are never searched, so they need not pay for indexes."""
        self._db.executescript(_INDEX)
        return self._db

    def _search(self, sql: str, params: tuple[int, ...]) -> Iterator[Step]:
        self._flush()
        return map(_load, self._indexed.execute(sql, params))

    def _flush(self) -> None:
        if self._unsaved:
            self._db.executemany(_SAVE, map(_dump, self._unsaved.values()))
            self._unsaved.clear()
            self._unsaved_rows = 0


def _dump(step: Step) -> tuple[object, ...]:
    rows = marshal.dumps(step.rows)
    return step.id, step.worker, step.phase, step.number, step.start_micros, step.copy, rows


def _load(record: tuple[Any, ...]) -> Step:
    id_, worker, phase, number, start, copy, rows = record
    return Step(id_, worker, phase, number, start, copy, marshal.loads(rows))
