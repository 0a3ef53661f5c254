"""The thread that empties the spool into the destination. It alone ever waits on the network."""

import random
import threading

from stepwatch.client.destination import Destination
from stepwatch.client.spool import Spool
from stepwatch.client.warn import warn_once
from stepwatch.errors import BadInputError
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
        self._wake = threading.Event()
        self._closing = threading.Event()
        # Not the module's generator: the job may have seeded it, and expects its own sequence.
        self._jitter = random.Random()
        self._thread = threading.Thread(target=self._run, name="stepwatch-ship", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def close(self, seconds: float | None) -> None:
        """Waits until the spool is empty, an attempt made from now on fails, or the time is up."""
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
                warn_once("outage", f"{error}; the job goes on, and its steps wait in the spool")
                self._closing.wait(pause * self._jitter.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                self._wake.set()
            if last:
                break
        if self._publisher is not None:
            self._publisher.close()

    def _ship_some(self) -> None:
        self._publisher = self._publisher or self._destination.open()
        with self._spool.oldest(_ENVELOPES_AT_ONCE, _BYTES_AT_ONCE) as batch:
            self._ship(self._publisher, batch)

    def _ship(self, publisher: Publisher, batch: dict[str, Envelope]) -> None:
        refused = None
        try:
            publisher.publish(list(batch.values()))
        except BadInputError as error:
            if len(batch) > 1:
                for name, envelope in batch.items():
                    self._ship(publisher, {name: envelope})
                return
            warn_once("refused", f"the server refused some records: {error}")
            refused = "records that the server refused"
        for name in batch:
            self._spool.remove(name, lost_because=refused)
