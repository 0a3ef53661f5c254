"""Everything slow, off the streams' path: one thread summarises and seals, and one publishes."""

import logging
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.gateway.tfdbg.chunks import OVERHEAD_BYTES, Budget
from stepwatch.gateway.tfdbg.naming import UNNAMED
from stepwatch.topics.contract import Publisher
from stepwatch.wire.envelope import Origin, Sealer
from stepwatch.wire.v1.debug_pb2 import Debug
from stepwatch.wire.v1.envelope_pb2 import TOPIC_DEBUG_EVENTS, Envelope
from stepwatch.wire.v1.payload_pb2 import Payload

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_RETRY_SECONDS = 1.0
_PAYLOAD_BYTES = 8 << 20
_ENVELOPES_AT_ONCE = 64
_MOST_DROP_COUNTERS = 10_000
_LOG_SECONDS = 30
_FULL = "debugger events that did not fit in the listener's buffer"

Work = Callable[[Debug], object]


class Buffer:
    """No method blocks but `close`. What does not fit the budget is counted, and reported."""

    def __init__(self, publisher: Publisher, budget: Budget) -> None:
        self.budget = budget
        self.problem: str | None = None
        self.dropped = 0
        self._publisher = publisher
        self._sealer = Sealer()
        self._work: deque[tuple[Origin, Work, int]] = deque()
        self._sealed: deque[tuple[Envelope, int]] = deque()
        self._drops: Counter[tuple[Origin, str]] = Counter()
        self._drops_lock = threading.Lock()
        self._quiet_until = 0.0
        self._closing = threading.Event()
        self._sealing = threading.Thread(target=self._seal_all, name="tfdbg-seal", daemon=True)
        self._sending = threading.Thread(target=self._send_all, name="tfdbg-send", daemon=True)
        self._sealing.start()
        self._sending.start()

    def add(self, origin: Origin, work: Work, size: int) -> None:
        """`work` will add rows to a message. The caller has taken its `size` from the budget."""
        self._work.append((origin, work, size))

    def offer(self, origin: Origin, work: Work, size: int) -> None:
        if self.budget.take(size + OVERHEAD_BYTES):
            self.add(origin, work, size + OVERHEAD_BYTES)
        else:
            self.drop(origin, _FULL)

    def drop(self, origin: Origin, reason: str, count: int = 1) -> None:
        with self._drops_lock:
            if len(self._drops) >= _MOST_DROP_COUNTERS and (origin, reason) not in self._drops:
                origin = Origin(UNNAMED, "other")
            self._drops[origin, reason] += count
            self.dropped += count
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _LOG_SECONDS
            log.warning("job %r: dropped %s; the drops table has the counts", origin.job, reason)

    def close(self, seconds: float) -> None:
        self._closing.set()
        self._sending.join(seconds)
        if unsent := len(self._work) + len(self._sealed):
            log.error("stopped with %d batches of debugger events unsent: %s", unsent, self.problem)

    def _seal_all(self) -> None:
        while not self._closing.wait(_TICK_SECONDS):
            self._seal_waiting()
        self._seal_waiting()

    def _seal_waiting(self) -> None:
        batches: dict[Origin, list[tuple[Work, int]]] = defaultdict(list)
        for _ in range(len(self._work)):
            origin, work, size = self._work.popleft()
            batches[origin].append((work, size))
        for origin, batch in batches.items():
            batch.reverse()
            while batch:
                self._seal_some(origin, batch)

    def _seal_some(self, origin: Origin, batch: list[tuple[Work, int]]) -> None:
        payload, count, taken = Payload(), 0, 0
        while batch and taken < _PAYLOAD_BYTES:
            work, size = batch.pop()
            count, taken = count + 1, taken + size
            try:
                work(payload.debug)
            except Exception:
                log.exception("a fault in Stepwatch, while reading a debugger event")
                self.drop(origin, "debugger events that the listener failed to read")
        self.budget.give(taken)
        try:
            envelope = self._sealer.seal(origin, TOPIC_DEBUG_EVENTS, payload)
        except BadInputError:
            self.drop(origin, "debugger events over the size limit", count)
            return
        size = len(envelope.payload) + OVERHEAD_BYTES
        if self.budget.take(size):
            self._sealed.append((envelope, size))
        else:
            self.drop(origin, _FULL, count)

    def _send_all(self) -> None:
        while True:
            finished = not self._sealing.is_alive()
            if not self._sealed:
                self._seal_drops()
            if self._sealed:
                self._send_some()
            elif finished:
                return
            else:
                time.sleep(_TICK_SECONDS)

    def _seal_drops(self) -> None:
        """Outside the budget, so that the report of a full buffer cannot itself be dropped."""
        with self._drops_lock:
            drops, self._drops = self._drops, Counter()
        for (origin, reason), count in drops.items():
            payload = Payload()
            payload.drops.add(at_micros=time.time_ns() // 1000, reason=reason, count=count)
            self._sealed.append((self._sealer.seal(origin, TOPIC_DEBUG_EVENTS, payload), 0))

    def _send_some(self) -> None:
        batch = [self._sealed[i] for i in range(min(len(self._sealed), _ENVELOPES_AT_ONCE))]
        try:
            self._publisher.publish([envelope for envelope, _ in batch])
        # A topic that refuses large messages has a wrong setting, so they wait for it to be fixed.
        except (UnavailableError, BadInputError) as error:
            if self.problem is None:
                log.error("debugger events are waiting in memory: %s", error)
            self.problem = str(error)
            time.sleep(_RETRY_SECONDS)
            return
        self.problem = None
        for _ in batch:
            self.budget.give(self._sealed.popleft()[1])
        self._seal_drops()
