"""The thread that empties the spool into the destination. It alone ever waits on the network."""

import math
import random
import threading
import time

from stepwatch.client.destination import Destination
from stepwatch.client.patience import PATIENCE_SECONDS
from stepwatch.client.spool import Spool
from stepwatch.client.warn import warn_once
from stepwatch.errors import BadInputError, BusyError, DeniedError
from stepwatch.topics.contract import Publisher
from stepwatch.wire.v1.envelope_pb2 import Envelope

_ENVELOPES_AT_ONCE = 64
_BYTES_AT_ONCE = 8 << 20
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 5.0


class Shipper:
    def __init__(self, spool: Spool, destination: Destination) -> None:
        self.problem = "it has not answered"
        self._spool = spool
        self._destination = destination
        self._publisher: Publisher | None = None
        self._give_up_at = math.inf
        self._wake = threading.Event()
        self._closing = threading.Event()
        # Not the module's generator: the job may have seeded it, and expects its own sequence.
        self._jitter = random.Random()
        self._thread = threading.Thread(target=self._run, name="stepwatch-ship", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def close(self, seconds: float | None) -> None:
        """Waits until the spool is empty, an attempt made from now on fails, or the time is up.

        A server's Retry-After is no failure while there is time to obey it.
        """
        self._give_up_at = time.monotonic() + (PATIENCE_SECONDS if seconds is None else seconds)
        self._closing.set()
        self._wake.set()
        self._thread.join(seconds)

    def _run(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            self._wake.wait()
            self._wake.clear()
            last = self._closing.is_set()
            try:
                while len(self._spool):
                    self._ship_some()
                    pause = _FIRST_PAUSE_SECONDS
            except Exception as error:
                self.problem = str(error)
                kind = "denied" if isinstance(error, DeniedError) else "outage"
                warn_once(kind, f"{error}; the job goes on, and its steps wait in the spool")
                if isinstance(error, BusyError):
                    last = not self._stay_away(error.retry_seconds + pause * self._jitter.random())
                else:
                    self._closing.wait(pause * self._jitter.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                self._wake.set()
            if last:
                break
        if self._publisher is not None:
            self._publisher.close()

    def _stay_away(self, seconds: float) -> bool:
        """False, at once, if `close` cannot wait so long."""
        until = time.monotonic() + max(seconds, _FIRST_PAUSE_SECONDS)
        self._closing.wait(until - time.monotonic())
        if until > self._give_up_at:
            return False
        time.sleep(max(until - time.monotonic(), 0))
        return True

    def _ship_some(self) -> None:
        self._publisher = self._publisher or self._destination.open()
        with self._spool.oldest(_ENVELOPES_AT_ONCE, _BYTES_AT_ONCE) as batch:
            self._ship(self._publisher, batch)

    def _ship(self, publisher: Publisher, batch: dict[str, Envelope]) -> None:
        if len(batch) > 1 and self._destination.kind == "url":
            # Each is a request anyway. Repeating those before a refusal could use up a rate limit.
            self._ship_each(publisher, batch)
            return
        refused = None
        try:
            publisher.publish(list(batch.values()))
        except BadInputError as error:
            if len(batch) > 1:
                self._ship_each(publisher, batch)
                return
            warn_once("refused", f"the server refused some records: {error}")
            refused = "records that the server refused"
        for name in batch:
            self._spool.remove(name, lost_because=refused)

    def _ship_each(self, publisher: Publisher, batch: dict[str, Envelope]) -> None:
        for name, envelope in batch.items():
            self._ship(publisher, {name: envelope})
