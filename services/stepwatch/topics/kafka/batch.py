"""Keeps track of the requests of one `submit`, whose outcomes come from several threads."""

import threading
import time
from collections.abc import Sequence

from stepwatch.errors import BadInputError, StepwatchError
from stepwatch.topics.contract import Outcome, Report
from stepwatch.wire.v1.envelope_pb2 import Envelope


class Batch:
    """A broker's refusal of one message fails all that the producer holds, with the same error.

    So a refused request is not reported, but kept in `refused` to be tried alone.
    """

    def __init__(
        self, requests: Sequence[Sequence[Envelope]], report: Report, seconds: float
    ) -> None:
        self.report = report
        self.refused: dict[int, Sequence[Envelope]] = {}
        self.has_failed = False
        self._deadline = time.monotonic() + seconds
        self._open = dict(enumerate(requests))
        self._lock = threading.Lock()
        self._is_done = threading.Event()

    def settle(self, index: int, outcome: Outcome) -> None:
        """Only a request's first outcome counts."""
        with self._lock:
            if (request := self._open.pop(index, None)) is None:
                return
            self.has_failed |= isinstance(outcome, StepwatchError)
            if isinstance(outcome, BadInputError):
                self.refused[index] = request
            else:
                self.report(index, outcome)
            if not self._open:
                self._is_done.set()

    def wait(self) -> list[int]:
        """Returns the requests that had no outcome in time."""
        if self._open:
            self._is_done.wait(max(self._deadline - time.monotonic(), 0))
        with self._lock:
            return list(self._open)
