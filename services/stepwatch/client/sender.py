"""Takes records from the job's threads, and seals them into the spool twice a second."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from stepwatch.client.destination import importing
from stepwatch.client.options import Options
from stepwatch.client.records import OperationRecord, StepRecord, TraceRecord
from stepwatch.client.shipper import Shipper
from stepwatch.client.spool import Spool
from stepwatch.client.warn import warn_once
from stepwatch.wire.envelope import MAX_PAYLOAD_BYTES, Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_OPERATIONS, TOPIC_STEP_STATS, TOPIC_STEPS, Topic
from stepwatch.wire.v1.payload_pb2 import Heartbeat, Payload

_TICK_SECONDS = 0.5
_HEARTBEAT_SECONDS = 10
_ADOPT_SECONDS = 60
_CLOSE_SECONDS = 4
_MOST_RECORDS = 200_000
_MOST_TRACE_BYTES = 2 * MAX_PAYLOAD_BYTES
_RECORDS_AT_ONCE = 5_000


class Sender:
    """Belongs to one process. Traces have their own thread, as reading one can take seconds."""

    def __init__(
        self,
        options: Options,
        heartbeat: Callable[[], Heartbeat | None],
        each_tick: Callable[[], object],
    ) -> None:
        self._options = options
        self._heartbeat = heartbeat
        self._each_tick = each_tick
        self._sealer = Sealer()
        self.spool = Spool(options.spool, options.destination, options.spool_bytes)
        self.spool.open()
        self._shipper = Shipper(self.spool, options.destination)
        self._steps: deque[StepRecord] = deque()
        self._operations: deque[OperationRecord] = deque()
        self._traces: deque[TraceRecord] = deque()
        self._trace_bytes = 0
        self._drops: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._traces_waiting = threading.Event()
        self._beat_at = self._adopt_at = 0.0
        self._tracer = self._repeat(self._seal_traces, self._traces_waiting)
        self._summariser = self._repeat(self._seal_summaries, self._closing)

    def add_step(self, record: StepRecord) -> None:
        if len(self._steps) < _MOST_RECORDS:
            self._steps.append(record)
        else:
            self.drop("steps that came faster than they could be spooled")

    def add_operation(self, record: OperationRecord) -> None:
        if len(self._operations) < _MOST_RECORDS:
            self._operations.append(record)
        else:
            self.drop("operations that came faster than they could be spooled")

    def add_trace(self, record: TraceRecord) -> None:
        with self._lock:
            if fits := self._trace_bytes + len(record.content) <= _MOST_TRACE_BYTES:
                self._trace_bytes += len(record.content)
                self._traces.append(record)
        if fits:
            # At once: traces that pile up until a tick would look like a leak on the heap.
            self._traces_waiting.set()
        else:
            self.drop("traces that came faster than they could be spooled")

    def drop(self, reason: str, count: int = 1, detail: str = "") -> None:
        with self._lock:
            self._drops[reason] += count
        warn_once(reason, f"dropping {reason}{detail}")

    def close(self) -> None:
        self._closing.set()
        self._traces_waiting.set()
        deadline = time.monotonic() + 2 * _CLOSE_SECONDS
        for thread in (self._tracer, self._summariser):
            thread.join(max(deadline - time.monotonic(), 1))
        self._shipper.close(_CLOSE_SECONDS)
        in_memory = self.spool.count_in_memory()
        if in_memory:
            warn_once("lost", "some records could be neither sent nor spooled, and are lost")
        if len(self.spool) > in_memory:
            warn_once(
                "unsent",
                f"some records are still in {self._options.spool}; the next run on this machine, "
                "or `stepwatch resend`, will send them",
            )
        self.spool.close()

    def _repeat(self, work: Callable[[], None], wake: threading.Event) -> threading.Thread:
        def run() -> None:
            while True:
                last = self._closing.is_set()
                try:
                    work()
                except Exception as error:
                    warn_once("fault", f"a fault in the sender: {error!r}")
                if last:
                    return
                if not self._closing.is_set():
                    wake.wait(_TICK_SECONDS)

        thread = threading.Thread(target=run, name="stepwatch-seal", daemon=True)
        thread.start()
        return thread

    def _seal_summaries(self) -> None:
        closing, now = self._closing.is_set(), time.monotonic()
        if closing:
            # Only to report the traces' drops, so the last steps go first.
            self._seal_records()
            self._tracer.join(_CLOSE_SECONDS)
        payload = Payload()
        if closing or now >= self._beat_at:
            self._beat_at = now + _HEARTBEAT_SECONDS
            payload = Payload(heartbeat=self._heartbeat())
        self._seal_records(payload)
        if now >= self._adopt_at:
            self._adopt_at = now + _ADOPT_SECONDS
            self.spool.adopt()
            self._shipper.wake()

    def _seal_records(self, first: Payload | None = None) -> None:
        self._seal_queue(TOPIC_STEPS, self._steps, first or Payload())
        self._seal_queue(TOPIC_OPERATIONS, self._operations, Payload())
        for reason, count in self.spool.take_lost().items():
            self.drop(reason, count)
        with self._lock:
            drops, self._drops = self._drops, Counter()
        if drops:
            at = time.time_ns() // 1000
            report = [{"at_micros": at, "reason": r, "count": n} for r, n in drops.items()]
            # If the report is itself pushed out of the spool, its counts go into the next.
            envelope = self._sealer.seal(self._options.origin, TOPIC_STEPS, Payload(drops=report))
            self.spool.add(envelope, drops.total(), make_room=False)
            self._shipper.wake()

    def _seal_queue(
        self, topic: Topic, records: deque[StepRecord] | deque[OperationRecord], payload: Payload
    ) -> None:
        waiting = len(records)
        while waiting or payload.HasField("heartbeat"):
            count = min(waiting, _RECORDS_AT_ONCE)
            for _ in range(count):
                records.popleft().add_to(payload)
            self._seal(topic, payload, count)
            waiting, payload = waiting - count, Payload()

    def _seal_traces(self) -> None:
        self._traces_waiting.clear()
        for _ in range(len(self._traces)):
            record = self._traces.popleft()
            try:
                self._seal(TOPIC_STEP_STATS, record.payload(), 1)
            except ValueError as error:
                self.drop("traces that could not be read", detail=f": {error}")
            finally:
                with self._lock:
                    self._trace_bytes -= len(record.content)
        with importing:
            self._each_tick()

    def _seal(self, topic: Topic, payload: Payload, records: int) -> None:
        self.spool.add(self._sealer.seal(self._options.origin, topic, payload), records)
        self._shipper.wake()
