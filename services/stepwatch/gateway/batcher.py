"""Publishes the requests that are waiting together, and answers each when the topics have it."""

import asyncio
import copy
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from stepwatch.errors import BusyError, StepwatchError
from stepwatch.topics.contract import BatchPublisher, Outcome, Position
from stepwatch.wire.v1.envelope_pb2 import Envelope

# A batch costs far more than a request, so the next one gathers for longer the more requests the
# last one had. A lone sender never waits.
_GATHER_SECONDS_EACH, _LONGEST_GATHER_SECONDS = 0.001, 0.025
_RETRY_SECONDS = 2

_Answer = asyncio.Future[list[Position]]


class Batcher:
    """Used from one event loop. The publisher gets one batch at a time, in a thread of its own."""

    def __init__(self, publisher: BatchPublisher, turn_seconds: float = 10) -> None:
        self._publisher = publisher
        self._turn_seconds = turn_seconds
        self._thread = ThreadPoolExecutor(1, "intake")
        self._waiting: deque[tuple[float, Sequence[Envelope], _Answer]] = deque()
        self._task: asyncio.Task[None] | None = None
        self._outcomes: list[tuple[_Answer, Outcome]] = []
        self._outcomes_lock = threading.Lock()

    def publish(self, envelopes: Sequence[Envelope]) -> _Answer:
        """As `Publisher.publish`. After `BusyError`, none of them was given to the topics."""
        loop = asyncio.get_running_loop()
        answer: _Answer = loop.create_future()
        self._waiting.append((loop.time() + self._turn_seconds, envelopes, answer))
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._submit_all())
        return answer

    async def _submit_all(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            _, requests, answers = zip(*self._waiting, strict=True)
            self._waiting.clear()
            gather_seconds = min(_GATHER_SECONDS_EACH * (len(answers) - 1), _LONGEST_GATHER_SECONDS)
            next_at = loop.time() + gather_seconds
            submitted = loop.run_in_executor(self._thread, self._submit, requests, answers, loop)
            while not submitted.done():
                await asyncio.wait([submitted], timeout=self._turn_seconds / 10)
                self._refuse_overdue(loop.time())
            await asyncio.sleep(max(next_at - loop.time(), 0))

    def _refuse_overdue(self, now: float) -> None:
        while self._waiting and self._waiting[0][0] < now:
            refusal = BusyError("too many requests wait to be published", _RETRY_SECONDS)
            _settle(self._waiting.popleft()[2], refusal)

    def _submit(
        self,
        requests: Sequence[Sequence[Envelope]],
        answers: Sequence[_Answer],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        report = partial(self._report, loop, answers)
        try:
            self._publisher.submit(requests, report)
        except Exception as error:
            for index in range(len(answers)):
                report(index, error)

    def _report(
        self,
        loop: asyncio.AbstractEventLoop,
        answers: Sequence[_Answer],
        index: int,
        outcome: Outcome,
    ) -> None:
        """Wakes the loop once for all the outcomes that come before it runs."""
        with self._outcomes_lock:
            self._outcomes.append((answers[index], outcome))
            is_first = len(self._outcomes) == 1
        if is_first:
            # The loop is closed if the server stopped while the topics were away.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        with self._outcomes_lock:
            outcomes, self._outcomes = self._outcomes, []
        for answer, outcome in outcomes:
            _settle(answer, outcome)


def _settle(answer: _Answer, outcome: Outcome) -> None:
    if answer.done():
        return
    if isinstance(outcome, StepwatchError):
        # Its traceback leads back to this answer: a cycle that would keep the batch's bodies.
        answer.set_exception(copy.copy(outcome))
    elif isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
