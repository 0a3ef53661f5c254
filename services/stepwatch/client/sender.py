"""The background thread that seals records into envelopes and publishes them."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from stepwatch.client.destination import Destination
from stepwatch.client.records import StepRecord, TraceRecord
from stepwatch.client.warn import warn_once
from stepwatch.errors import BadInputError
from stepwatch.topics.contract import Publisher
from stepwatch.wire.envelope import MAX_PAYLOAD_BYTES, Origin, Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEP_STATS, TOPIC_STEPS, Envelope
from stepwatch.wire.v1.payload_pb2 import Heartbeat, Payload

_TICK_SECONDS = 0.5
_HEARTBEAT_SECONDS = 10
_MOST_BYTES = 2 * MAX_PAYLOAD_BYTES
_STEP_BYTES = 1024


class Sender:
    """Holds at most `_MOST_BYTES` of records while the destination is away, and drops the rest."""

    def __init__(
        self, origin: Origin, destination: Destination, heartbeat: Callable[[], Heartbeat | None]
    ) -> None:
        self._origin = origin
        self._destination = destination
        self._heartbeat = heartbeat
        self._sealer = Sealer()
        self._records: deque[StepRecord | TraceRecord] = deque()
        self._added_bytes = self._taken_bytes = 0
        self._sealed: list[Envelope] = []
        self._publisher: Publisher | None = None
        self._beat_at = 0.0
        self._drops: Counter[str] = Counter()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="stepwatch-sender", daemon=True)
        self._thread.start()

    def add(self, record: StepRecord | TraceRecord) -> None:
        if self._added_bytes - self._taken_bytes > _MOST_BYTES:
            self.drop("steps that did not fit in the send queue")
            return
        self._added_bytes += _size(record)
        self._records.append(record)

    def drop(self, reason: str) -> None:
        self._drops[reason] += 1
        warn_once(reason, f"dropping {reason}")

    def close(self, seconds: float) -> None:
        self._closing.set()
        self._thread.join(seconds)
        if self._thread.is_alive():
            warn_once("unsent", "the run ended before all of its steps were sent")

    def _run(self) -> None:
        while True:
            last = self._closing.is_set()
            if self._publish():
                self._seal(beat=last or time.monotonic() >= self._beat_at)
                if self._publish() and last:
                    break
            if last:
                time.sleep(_TICK_SECONDS)
            self._closing.wait(_TICK_SECONDS)
        if self._publisher is not None:
            self._publisher.close()

    def _seal(self, beat: bool) -> None:
        summary = Payload(heartbeat=self._heartbeat() if beat else None)
        if beat:
            self._beat_at = time.monotonic() + _HEARTBEAT_SECONDS
        for _ in range(len(self._records)):
            record = self._records.popleft()
            self._taken_bytes += _size(record)
            try:
                if isinstance(record, StepRecord):
                    record.add_to(summary)
                else:
                    trace = self._sealer.seal(self._origin, TOPIC_STEP_STATS, record.payload())
                    self._sealed.append(trace)
            except ValueError as error:
                warn_once("record", f"a step or a trace was dropped: {error}")
        drops, self._drops = self._drops, Counter()
        for reason, count in drops.items():
            summary.drops.add(at_micros=time.time_ns() // 1000, reason=reason, count=count)
        if summary.ByteSize():
            self._sealed.insert(0, self._sealer.seal(self._origin, TOPIC_STEPS, summary))

    def _publish(self) -> bool:
        try:
            if self._sealed:
                self._publisher = self._publisher or self._destination.open()
                self._publisher.publish(self._sealed)
        except BadInputError as error:
            warn_once("refused", f"steps were refused: {error}")
        except Exception as error:
            warn_once("outage", f"{error}; the job goes on, and sending will be tried again")
            return False
        self._sealed = []
        return True


def _size(record: StepRecord | TraceRecord) -> int:
    return len(record.content) if isinstance(record, TraceRecord) else _STEP_BYTES
