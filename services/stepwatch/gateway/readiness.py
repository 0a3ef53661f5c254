"""Whether publishing works, as the latest attempt found."""

import logging
import threading
from collections.abc import Callable, Sequence

from stepwatch.errors import UnavailableError
from stepwatch.topics.contract import BatchPublisher, Outcome, Position, Report
from stepwatch.wire.v1.envelope_pb2 import Envelope

log = logging.getLogger(__name__)

_PROBE_SECONDS = 2


class WatchedPublisher:
    """A gateway that is not ready gets no traffic, so `probe` finds out when an outage ends.

    `probe` may block, and raises `UnavailableError` while the topics are away.
    """

    def __init__(self, publisher: BatchPublisher, probe: Callable[[], object]) -> None:
        self.problem: str | None = None
        self._publisher = publisher
        self._probe = probe
        self._closing = threading.Event()
        threading.Thread(target=self._watch, name="readiness", daemon=True).start()

    def publish(self, envelopes: Sequence[Envelope]) -> list[Position]:
        try:
            positions = self._publisher.publish(envelopes)
        except UnavailableError as error:
            self._fail(error)
            raise
        self._recover()
        return positions

    def submit(self, requests: Sequence[Sequence[Envelope]], report: Report) -> None:
        def note(index: int, outcome: Outcome) -> None:
            if isinstance(outcome, list):
                self._recover()
            elif isinstance(outcome, UnavailableError):
                self._fail(outcome)
            report(index, outcome)

        try:
            self._publisher.submit(requests, note)
        except UnavailableError as error:
            self._fail(error)
            raise

    def close(self) -> None:
        self._closing.set()
        self._publisher.close()

    def _fail(self, error: UnavailableError) -> None:
        if self.problem is None:
            log.error("cannot publish: %s", error)
        self.problem = str(error)

    def _recover(self) -> None:
        if self.problem is not None:
            self.problem = None
            log.info("the topics answer again")

    def _watch(self) -> None:
        while not self._closing.wait(_PROBE_SECONDS):
            if self.problem is None:
                continue
            try:
                self._probe()
            except UnavailableError:
                continue
            except Exception:
                log.exception("a fault in Stepwatch, while probing the topics")
            else:
                self._recover()
