"""A user's query, read batch by batch from one snapshot."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from stepwatch.errors import BadInputError, StepwatchError, UnavailableError
from stepwatch.queries.guard import Limits, guarded, start_query
from stepwatch.store.database import Store

BATCH_ROWS = 16_384
_WATCH_SECONDS = 0.1


class Stream:
    """Any thread may read or close it. There is no row limit, and each batch has the time limit.

    It gives up its cursor at the end, on an error, when the store closes, and when nobody has
    read for `idle_seconds`. Unless that was the true end, every later read raises.
    """

    def __init__(self, store: Store, sql: str, params: Mapping[str, Any], limits: Limits) -> None:
        self._store = store
        self._limits = limits
        self._turn = threading.Lock()
        self._ended = threading.Event()
        self._error: BaseException | None = None
        with ExitStack() as opened:
            self._db = opened.enter_context(store.cursor())
            with guarded(self._db, limits.seconds):
                self._reader = opened.enter_context(start_query(self._db, sql, params, BATCH_ROWS))
            self.schema: pa.Schema = self._reader.schema
            self._opened = opened.pop_all()
        self._read_at = time.monotonic()
        threading.Thread(target=self._watch, name="query-stream", daemon=True).start()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return self

    def __next__(self) -> pa.RecordBatch:
        with self._turn:
            if not self._ended.is_set():
                try:
                    if (batch := self._produce()) is not None:
                        return batch
                    self._end(None)
                except BaseException as error:
                    self._end(self._find_outage() or error)
            raise self._error or StopIteration

    def close(self) -> None:
        """Waits for a batch that is being produced."""
        with self._turn:
            self._end(BadInputError("the stream is closed"))

    def _produce(self) -> pa.RecordBatch | None:
        with guarded(self._db, self._limits.seconds):
            batch = next(self._reader, None)
        self._read_at = time.monotonic()
        return batch

    def _watch(self) -> None:
        idle_seconds = self._limits.idle_seconds
        while not self._ended.wait(_WATCH_SECONDS):
            with self._turn:
                if outage := self._find_outage():
                    self._end(outage)
                elif time.monotonic() - self._read_at > idle_seconds:
                    reason = f"the stream was closed after {idle_seconds:g} seconds without a read"
                    self._end(UnavailableError(reason))

    def _find_outage(self) -> StepwatchError | None:
        # A closing store waits for its cursors, and its interrupt does not reach an idle one.
        try:
            with self._store.cursor():
                return None
        except UnavailableError as error:
            return error

    def _end(self, error: BaseException | None) -> None:
        if not self._ended.is_set():
            self._error = error
            self._ended.set()
            self._opened.close()
