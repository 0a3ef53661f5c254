"""One query in a query process, as the store's process follows it from start to end."""

import math
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

import duckdb
import pyarrow as pa

from stepwatch.errors import BadInputError, StepwatchError, UnavailableError
from stepwatch.queries.limits import Limits, too_slow
from stepwatch.queries.messages import Ended, Request, Rows, Scan, Started
from stepwatch.queries.pool import Pool
from stepwatch.queries.sources import LakeSource, open_source
from stepwatch.store.database import Store, first_line

_START_SECONDS = 120


class Execution:
    """The caller has a turn in the pool. Any thread may read or close it.

    It gives up its process and its cursor at the end, on an error, when the store closes, and when
    nobody has read for `idle_seconds`. Unless that was the true end, every later read raises.
    """

    def __init__(
        self, pool: Pool, source: Store | LakeSource, request: Request, limits: Limits
    ) -> None:
        self._pool, self._request, self._limits = pool, request, limits
        self._is_stream = request.most_rows is None
        self._reading = threading.Lock()
        # Keeps a late `_stop` from killing a process that has gone on to another query.
        self._ending = threading.RLock()
        self._has_started = self._has_ended = self._can_go_on = False
        self._error: BaseException | None = None
        self._deadline = time.monotonic() + _START_SECONDS
        self._idle_deadline = math.inf
        # Whether the rows that were last read fell short of a batch, as the last ones do.
        self.may_be_over = False
        with ExitStack() as opened:
            self._child = pool.take()
            opened.callback(lambda: pool.give_back(self._child, self._can_go_on))
            self._source = opened.enter_context(open_source(source))
            self._held = opened.pop_all()
        self._child.check = self._check

    def read(self) -> pa.Table | None:
        """The next rows, or None after the last. The first call gives a table, or raises."""
        with self._reading:
            if not self._has_ended:
                try:
                    self._idle_deadline = math.inf
                    if not self._has_started:
                        self._start()
                    elif self._is_stream:
                        self._deadline = time.monotonic() + self._limits.seconds
                    if (rows := self._receive()) is not None:
                        if self._is_stream:
                            self._deadline = math.inf
                        self._idle_deadline = time.monotonic() + self._limits.idle_seconds
                        return rows
                    self._end(None)
                except BaseException as error:
                    self._end(self._explain(error))
            self.raise_if_failed()
            return None

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        """Stops the query at once, even while another thread waits for its rows."""
        if self._has_ended:
            return
        closed = BadInputError("the stream is closed")
        if not self._reading.acquire(blocking=False):
            self._stop(closed)
            self._reading.acquire()
        try:
            self._end(closed)
        finally:
            self._reading.release()

    def on_end(self, release: Callable[[], object]) -> None:
        """Calls it when the query has ended, which may be now."""
        with self._reading:
            self._held.callback(release)
            if self._has_ended:
                self._held.close()

    def _start(self) -> None:
        try:
            self._send_query()
        except EOFError:
            # It may have been killed a moment ago, while idle. That is no fault of this query.
            with self._ending:
                if self._child.error is not None:
                    raise
                dead, self._child = self._child, self._pool.take()
                self._child.check = self._check
            self._pool.give_back(dead, can_go_on=False)
            self._send_query()
        self._deadline = time.monotonic() + self._limits.seconds
        self._has_started = True

    def _send_query(self) -> None:
        child = self._child
        child.channel.send(self._source.prepare(child, self._request, self._pool.capacity))
        started, _ = child.channel.receive()
        assert isinstance(started, Started)

    def _receive(self) -> pa.Table | None:
        channel = self._child.channel
        while True:
            message, body = channel.receive()
            match message:
                case Scan():
                    self._source.answer(message, channel)
                case Rows(may_be_last):
                    self.may_be_over = may_be_last
                    return self._source.label(pa.ipc.open_stream(body).read_all())
                case Ended(error, can_go_on):
                    self._can_go_on = can_go_on
                    if error is not None:
                        raise error
                    return None

    def _explain(self, error: BaseException) -> BaseException:
        if cause := self._child.error or self._source.find_outage():
            return cause
        if isinstance(error, EOFError):
            status = self._child.close()
            if self._has_started and status in (-signal.SIGSEGV, -signal.SIGABRT):
                return BadInputError("the query crashed its process. Try it in another form")
            return UnavailableError(f"the query's process ended ({status}); try again")
        if isinstance(error, duckdb.Error | pa.ArrowException | OSError):
            return UnavailableError(f"the store failed: {first_line(error)}")
        return error

    def _check(self) -> None:
        now = time.monotonic()
        if error := self._child.error or self._source.find_outage():
            self._stop(error)
        elif now > self._deadline:
            late = UnavailableError("the query's process did not start")
            self._stop(too_slow(self._limits.seconds) if self._has_started else late)
        elif now > self._idle_deadline:
            seconds = self._limits.idle_seconds
            reason = f"the stream was closed after {seconds:g} seconds without a read"
            self._stop(UnavailableError(reason))

    def _stop(self, error: StepwatchError) -> None:
        """Never waits for the reader: if there is one, that finds the process gone, and ends it."""
        with self._ending:
            if self._has_ended:
                return
            self._child.kill(error)
            self._source.interrupt()
        if self._reading.acquire(blocking=False):
            try:
                self._end(error)
            finally:
                self._reading.release()

    def _end(self, error: BaseException | None) -> None:
        with self._ending:
            if self._has_ended:
                return
            self._error, self._has_ended = error, True
        self._held.close()
