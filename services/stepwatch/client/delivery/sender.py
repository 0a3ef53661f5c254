"""Takes records from the job's threads, and seals them into the spool twice a second."""

import mmap
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Protocol

from stepwatch.client.delivery.background import Background, guarded
from stepwatch.client.delivery.drops import spool_drops
from stepwatch.client.delivery.shipper import Shipper
from stepwatch.client.delivery.spool import Losses, Spool
from stepwatch.client.delivery.spool_files import HEARTBEAT, RECORDS
from stepwatch.client.delivery.trace_queue import TraceQueue
from stepwatch.client.options import Options
from stepwatch.client.records import LogRecord, StepRecord, TraceRecord
from stepwatch.client.warn import warn_once
from stepwatch.wire.envelope import Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_OPERATIONS, TOPIC_STEP_STATS, TOPIC_STEPS, Topic
from stepwatch.wire.v1.payload_pb2 import STATUS_FAILED, Heartbeat, Payload

_TICK_SECONDS = 0.5
_HEARTBEAT_SECONDS = 10
_ADOPT_EVERY_SECONDS = 2
_ADOPT_FOR_SECONDS = 0.25
_OUTAGE_SECONDS = 60
_THREAD_RETRY_SECONDS = 10
_CLOSE_SECONDS = 4
_LEAST_TRACE_SECONDS = 0.25
_DEVICE_POLL_SECONDS = 0.01
_MOST_RECORDS = 200_000
_RECORDS_AT_ONCE = 5_000
_RESERVE_BYTES = 8 << 20


class Record(Protocol):
    def add_to(self, payload: Payload) -> None: ...


class Sender:
    """Belongs to one process. Nothing raises, and only `flush` and `close` block."""

    def __init__(
        self,
        options: Options,
        heartbeat: Callable[[], Heartbeat | None],
        records_at_once: int = _RECORDS_AT_ONCE,
    ) -> None:
        self._records_at_once = records_at_once
        self._options = options
        self._heartbeat = heartbeat
        self._sealer = Sealer()
        self._reserve = _reserve_address_space()
        self.spool = Spool(options.spool, options.destination, options.spool_bytes)
        self.spool.open()
        self._steps: deque[Record] = deque()
        self._logs: deque[Record] = deque()
        self._operations: deque[Record] = deque()
        self._traces = TraceQueue(lambda trace: self._seal(TOPIC_STEP_STATS, trace, 1), self.drop)
        self._drops: Losses = Counter()
        self._drops_lock = threading.Lock()
        # Held while records are in neither a queue nor the spool, so `flush` cannot miss them.
        self._sealing = threading.RLock()
        self._adopting = threading.RLock()
        self._closing = threading.Event()
        self._is_closed = False
        self._beat_at = self._adopt_at = 0.0
        self._shipper = Shipper(self.spool, options.destination)
        self._ticker = Background("stepwatch-seal", self._run_ticks)
        self._tracer = Background("stepwatch-trace", self._run_traces)
        self._start_threads()

    def add_step(self, record: Record) -> None:
        """A step, or anything else for the steps topic."""
        self._add(self._steps, record, "steps")

    def add_log(self, record: LogRecord) -> None:
        self._add(self._logs, record, "logged numbers")

    def add_operation(self, record: Record) -> None:
        self._add(self._operations, record, "operations")

    def add_trace(self, record: TraceRecord) -> None:
        self._traces.add(record)

    def drop(self, reason: str, count: int = 1, detail: str = "") -> None:
        with self._drops_lock:
            self._drops[self._options.origin, reason] += count
        warn_once(reason, f"dropping {reason}{detail}")

    def flush(self, seconds: float) -> None:
        """Spools all that waits and a heartbeat, so that the process may be killed afterwards.

        Then waits until it is delivered, an attempt fails, or `seconds` have passed since the
        call. Traces get half that time, and at least a quarter second, or are counted as dropped.
        """
        if self._is_closed:
            return
        deadline = time.monotonic() + seconds
        self._seal_everything(max(seconds / 2, _LEAST_TRACE_SECONDS))
        guarded(lambda: self._deliver(max(deadline - time.monotonic(), 0)))

    def release_reserve(self) -> None:
        """Gives a job that has reached RLIMIT_AS the room to report its end."""
        if self._reserve is not None:
            self._reserve.close()

    def close(self, seconds: float = _CLOSE_SECONDS, *, warn_unsent: bool = True) -> None:
        """Spools all that waits and the last heartbeat, then waits up to `seconds` for the server.

        What the disk did not take would be lost, so it gets the default wait at least.
        """
        if self._closing.is_set():
            return
        self.release_reserve()
        self._closing.set()
        self._seal_everything(max(seconds, _CLOSE_SECONDS))
        guarded(lambda: self._deliver_last(seconds))
        self._is_closed = True
        guarded(self._traces.close)
        guarded(self._shipper.stop)
        guarded(lambda: self._warn_of_leftovers(warn_unsent))
        with self._adopting:
            guarded(self.spool.close)

    def _add(self, queue: deque[Record], record: Record, what: str) -> None:
        if len(queue) < _MOST_RECORDS:
            queue.append(record)
        else:
            self.drop(f"{what} that came faster than they could be spooled")
        if self._start_at is not None and time.monotonic() > self._start_at:
            self._start_threads()

    def _start_threads(self) -> None:
        self._start_at: float | None = None
        threads = (self._shipper.thread, self._ticker, self._tracer)
        if not self._closing.is_set() and not all(thread.start() for thread in threads):
            self._start_at = time.monotonic() + _THREAD_RETRY_SECONDS

    def _run_ticks(self) -> None:
        while not self._closing.is_set():
            self._seal_summaries(time.monotonic() >= self._beat_at, only_ready=True)
            guarded(self._tend_adopted)
            with suppress(MemoryError):
                self._closing.wait(_TICK_SECONDS)

    def _run_traces(self) -> None:
        while self._traces.wait(None):
            guarded(self._traces.seal_next)

    def _tend_adopted(self) -> None:
        if time.monotonic() < self._adopt_at:
            return
        with self._adopting:
            if self._closing.is_set():
                return
            if self.spool.adopt(_ADOPT_FOR_SECONDS):
                self._adopt_at = time.monotonic() + _ADOPT_EVERY_SECONDS
            if self._shipper.failing_seconds() > _OUTAGE_SECONDS:
                self.spool.trim_adopted()
                self._seal_drops()
        self._shipper.wake()

    def _seal_everything(self, trace_seconds: float) -> None:
        if self._closing.is_set():
            guarded(self._wait_for_logs)
        self._seal_summaries(with_heartbeat=True, only_ready=False)
        guarded(lambda: self._traces.drain(trace_seconds, self._tracer.is_running()))
        guarded(self._seal_drops)

    def _wait_for_logs(self) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS / 2
        with self._sealing:
            while self._logs and not _is_ready(self._logs[-1]) and time.monotonic() < deadline:
                time.sleep(_DEVICE_POLL_SECONDS)

    def _deliver(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        if seconds and self._adopting.acquire(timeout=seconds):
            try:
                self.spool.adopt(seconds / 2)
            finally:
                self._adopting.release()
        self._shipper.wait(max(deadline - time.monotonic(), 0))
        # Sending finds what is refused or unreadable.
        if self._seal_drops():
            self._shipper.wait(max(deadline - time.monotonic(), 0))
            self._seal_drops()

    def _deliver_last(self, seconds: float) -> None:
        if self.spool.count_in_memory():
            seconds = max(seconds, _CLOSE_SECONDS)
        self._deliver(seconds)
        # Jobs that are too short to see a long outage must not fill the disk between them.
        if seconds >= _CLOSE_SECONDS and not self._shipper.has_answered:
            self.spool.trim_adopted()
            self._seal_drops()

    def _warn_of_leftovers(self, warn_unsent: bool) -> None:
        in_memory = self.spool.count_in_memory()
        if in_memory:
            warn_once("lost", "some records could be neither sent nor spooled, and are lost")
        if warn_unsent and len(self.spool) > in_memory:
            warn_once(
                "unsent",
                f"some records are still in {self._options.spool}; the next run on this machine, "
                "or `stepwatch resend`, will send them",
            )

    def _seal_summaries(self, with_heartbeat: bool, only_ready: bool) -> None:
        """A number that a device has yet to compute stays in its queue, until closing."""
        with self._sealing:
            steps = (self._steps, only_ready), (self._logs, not self._closing.is_set())
            guarded(lambda: self._seal_queues(TOPIC_STEPS, *steps))
            guarded(lambda: self._seal_queues(TOPIC_OPERATIONS, (self._operations, False)))
            if with_heartbeat:
                guarded(self._seal_heartbeat)
            guarded(self._seal_drops)

    def _seal_queues(self, topic: Topic, *queues: tuple[deque[Record], bool]) -> None:
        waiting = chain.from_iterable(_take(queue, only_ready) for queue, only_ready in queues)
        while records := list(islice(waiting, self._records_at_once)):
            try:
                payload = Payload()
                for record in records:
                    record.add_to(payload)
                self._seal(topic, payload, len(records))
            except Exception as error:
                self.drop("records that could not be encoded", len(records), f": {error!r}")

    def _seal_heartbeat(self) -> None:
        """In an envelope of its own, so that it can overtake a backlog and no step does."""
        if (heartbeat := self._heartbeat()) is not None:
            # A failure waits its turn, since the post-mortem needs the steps before it.
            kind = RECORDS if heartbeat.status == STATUS_FAILED else HEARTBEAT
            self._seal(TOPIC_STEPS, Payload(heartbeat=heartbeat), 0, kind)
        self._beat_at = time.monotonic() + _HEARTBEAT_SECONDS

    def _seal_drops(self) -> bool:
        """Whether there were any."""
        with self._sealing:
            losses = self.spool.take_lost()
            for _, reason in losses:
                warn_once(reason, f"dropping {reason}")
            with self._drops_lock:
                losses.update(self._drops)
                self._drops.clear()
            if losses:
                spool_drops(self.spool, self._sealer, losses, self._options.origin)
                self._shipper.wake()
            return bool(losses)

    def _seal(self, topic: Topic, payload: Payload, records: int, kind: str = RECORDS) -> None:
        self.spool.add(self._sealer.seal(self._options.origin, topic, payload), records, kind)
        # A heartbeat shows that the worker lives, or how it ended. Traces would fill the spool.
        self._shipper.wake(ends_pause=payload.HasField("heartbeat") or topic == TOPIC_STEP_STATS)


def _is_ready(record: Record) -> bool:
    return not isinstance(record, (StepRecord, LogRecord)) or record.is_ready()


def _take(queue: deque[Record], only_ready: bool) -> Iterator[Record]:
    """Those that are there now, in order."""
    for _ in range(len(queue)):
        if not queue or (only_ready and not _is_ready(queue[0])):
            return
        yield queue.popleft()


def _reserve_address_space() -> mmap.mmap | None:
    """Untouched, it takes no RAM."""
    try:
        return mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY)
    except (OSError, MemoryError):
        return None
