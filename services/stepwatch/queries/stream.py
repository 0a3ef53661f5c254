"""A user's query, read batch by batch from one snapshot."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from stepwatch.queries.execution import Execution
from stepwatch.queries.limits import Limits
from stepwatch.queries.messages import Request
from stepwatch.queries.pool import find_lake_pool, find_pool, wait_for_turn
from stepwatch.queries.sources import LakeSource
from stepwatch.store.database import Store


class Stream:
    """Any thread may read or close it. There is no row limit, and each batch has the time limit.

    It takes a turn as other queries do, but only until its first batch. A longer result then goes
    on under one of the turns that are kept for streams, so a slow reader holds up no other query.
    """

    def __init__(
        self, source: Store | LakeSource, sql: str, params: Mapping[str, Any], limits: Limits
    ) -> None:
        pool = find_pool(limits, source) if isinstance(source, Store) else find_lake_pool(limits)
        request = Request(sql, params, {}, None, None, limits.batch_rows, limits.result_mb)
        self._reading = threading.Lock()

        def start() -> bool:
            """Returns whether more rows may follow."""
            with wait_for_turn(pool.user_turns, limits):
                self._execution = Execution(pool, source, request, limits)
                first = self._execution.read()
                assert first is not None
                self.schema: pa.Schema = first.schema
                self._batches = deque(first.to_batches())
                return not self._execution.may_be_over or self._read_more()

        if not start():
            return
        if pool.stream_turns.acquire(blocking=False):
            self._execution.on_end(pool.stream_turns.release)
            return
        # It must not wait with a process and a snapshot in hand, so it starts again.
        self._execution.close()
        with ExitStack() as turn:
            turn.enter_context(wait_for_turn(pool.stream_turns, limits))
            start()
            self._execution.on_end(turn.pop_all().close)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return self

    def __next__(self) -> pa.RecordBatch:
        with self._reading:
            while not self._batches:
                if not self._read_more():
                    raise StopIteration
            self._execution.raise_if_failed()
            return self._batches.popleft()

    def _read_more(self) -> bool:
        rows = self._execution.read()
        if rows is not None:
            self._batches.extend(rows.to_batches())
        return rows is not None

    def close(self) -> None:
        self._execution.close()
