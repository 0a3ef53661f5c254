"""The thread that empties the spool into the destination."""

import math
import random
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, cast

from stepwatch.client.delivery.background import Background, guarded
from stepwatch.client.delivery.destination import Destination
from stepwatch.client.delivery.retry import RETRY_SECONDS
from stepwatch.client.delivery.spool import Spool
from stepwatch.client.warn import warn_once
from stepwatch.errors import BadInputError, BusyError, DeniedError
from stepwatch.topics.contract import Publisher
from stepwatch.wire.batches import MOST_BATCH_BYTES
from stepwatch.wire.v1.envelope_pb2 import Envelope

if TYPE_CHECKING:
    from stepwatch.client.delivery.http import GatewayPublisher

_ENVELOPES_AT_ONCE = 64
_BYTES_AT_ONCE = 8 << 20
# After this long on one batch, the spool is asked again, in case something more urgent has come.
_BATCH_SECONDS = 0.25
# What an envelope's tag and length add to a request that holds several.
_FRAMING_BYTES = 4
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 5.0
_STOP_SECONDS = 1.0


class Shipper:
    """If it has no thread, `wait` does the sending.

    A busy gateway may ask for a pause between requests. What is spooled meanwhile then goes in one
    request, after the pause or as soon as anything is wanted at once.
    """

    def __init__(
        self, spool: Spool, destination: Destination, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock = clock
        self.problem = "it has not answered"
        self.has_answered = False
        self._spool = spool
        self._destination = destination
        self._publisher: Publisher | None = None
        self._changed = threading.Condition()
        self._attempts = self._last_failed_attempt = 0
        self._is_sending = self._is_stopped = self._is_urgent = self._ends_pause = False
        self._retry_at = self._busy_until = self._paused_until = 0.0
        self._pause = _FIRST_PAUSE_SECONDS
        self._failing_since = math.inf
        # Not the module's generator: the job may have seeded it, and expects its own sequence.
        self._jitter = random.Random()
        self.thread = Background("stepwatch-ship", self._run)
        self.thread.start()

    def failing_seconds(self) -> float:
        """How long every attempt has failed."""
        return max(self._clock() - self._failing_since, 0)

    def wake(self, ends_pause: bool = False) -> None:
        if len(self._spool):
            with self._changed:
                self._ends_pause |= ends_pause
                self._changed.notify_all()

    def wait(self, seconds: float | None) -> None:
        """Waits until the spool is empty, an attempt made from now on fails, or the time is up.

        A server's Retry-After is no failure while there is time to obey it.
        """
        deadline = self._clock() + (RETRY_SECONDS if seconds is None else seconds)

        def is_over() -> bool:
            has_failed = self._last_failed_attempt > earlier or self._busy_until > deadline
            return has_failed or self._is_stopped or not len(self._spool)

        if self.thread.is_running():
            with self._changed:
                earlier = self._attempts
                self._is_urgent = True
                self._changed.notify_all()
                self._changed.wait_for(is_over, seconds)
        # Kafka's producer needs a thread of its own.
        elif self._destination.kind != "kafka":
            earlier = self._attempts
            while not is_over() and self._clock() < deadline:
                time.sleep(max(self._busy_until - self._clock(), 0))
                self._attempts += 1
                self._attempt(deadline)

    def close(self, seconds: float | None) -> None:
        """Like `wait`, and then sends no more."""
        self.wait(seconds)
        self.stop()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            is_idle = not self._is_sending
            self._changed.notify_all()
        if is_idle:
            self.thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        while not self._is_stopped:
            guarded(self._attempt_when_due)
        if self._publisher is not None:
            guarded(self._publisher.close)

    def _attempt_when_due(self) -> None:
        with self._changed:
            if self._is_stopped:
                return
            paused_until = 0 if self._ends_pause else self._paused_until
            retry_at = 0 if self._is_urgent else max(self._retry_at, paused_until)
            delay = max(retry_at, self._busy_until) - self._clock()
            if delay > 0 or not len(self._spool):
                self._changed.wait(delay if delay > 0 else None)
                return
            self._is_sending, self._is_urgent, self._ends_pause = True, False, False
            self._paused_until = 0
            self._attempts += 1
        self._attempt(None)

    def _attempt(self, deadline: float | None) -> None:
        try:
            if deadline is None:
                self._publisher = self._publisher or self._destination.open()
                self._ship_some(self._publisher)
            else:
                with closing(self._destination.open(deadline)) as publisher:
                    self._ship_some(publisher)
        except Exception as error:
            self._back_off(error)
        finally:
            with self._changed:
                self._is_sending = False
                self._changed.notify_all()

    def _back_off(self, error: Exception) -> None:
        with suppress(MemoryError):
            self.problem = str(error)
            kind = "denied" if isinstance(error, DeniedError) else "outage"
            warn_once(kind, f"{error}; the job goes on, and its steps wait in the spool")
        now, pause = self._clock(), self._pause
        self._failing_since = min(self._failing_since, now)
        self._pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if isinstance(error, BusyError):
            self.has_answered = True
            seconds = error.retry_seconds + pause * self._jitter.random()
            self._busy_until = now + max(seconds, _FIRST_PAUSE_SECONDS)
        else:
            self._retry_at = now + pause * self._jitter.uniform(0.5, 1)
            self._last_failed_attempt = self._attempts

    def _ship_some(self, publisher: Publisher) -> None:
        waiting = len(self._spool)
        with self._spool.oldest(_ENVELOPES_AT_ONCE, _BYTES_AT_ONCE) as batch:
            if not batch:
                return
            if self._destination.kind != "url":
                self._ship(publisher, batch)
                return
            gateway = cast("GatewayPublisher", publisher)
            together = _take_small(batch) if gateway.pause_seconds else {}
            if len(together) > 1 and gateway.publish_together(list(together.values())):
                self._note_sent(together)
                count = len(together)
            else:
                # Repeating those before a refusal could use up a rate limit.
                count = self._ship_each(gateway, batch)
        # A backlog is sent without pauses. The jitter keeps a fleet from sending all at once.
        if count >= waiting:
            seconds = gateway.pause_seconds * self._jitter.uniform(0.8, 1.2)
            self._paused_until = self._clock() + seconds

    def _ship(self, publisher: Publisher, batch: dict[str, Envelope]) -> None:
        try:
            publisher.publish(list(batch.values()))
        except BadInputError as error:
            if len(batch) > 1:
                self._ship_each(publisher, batch)
            else:
                warn_once("refused", f"the server refused some records: {error}")
                self._note_sent(batch, "records that the server refused")
        else:
            self._note_sent(batch)

    def _note_sent(self, batch: dict[str, Envelope], refused: str | None = None) -> None:
        self.has_answered = True
        self._pause, self._failing_since = _FIRST_PAUSE_SECONDS, math.inf
        for name in batch:
            self._spool.remove(name, lost_because=refused)

    def _ship_each(self, publisher: Publisher, batch: dict[str, Envelope]) -> int:
        """Returns how many there was time for."""
        until = self._clock() + _BATCH_SECONDS
        for count, (name, envelope) in enumerate(batch.items(), 1):
            self._ship(publisher, {name: envelope})
            if self._is_stopped or self._clock() > until:
                return count
        return len(batch)


def _take_small(batch: dict[str, Envelope]) -> dict[str, Envelope]:
    """The first ones, as many as fit in one request."""
    taken, size = {}, 0
    for name, envelope in batch.items():
        size += envelope.ByteSize() + _FRAMING_BYTES
        if size > MOST_BATCH_BYTES:
            break
        taken[name] = envelope
    return taken
