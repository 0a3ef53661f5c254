"""Numbers steps, and decides which step a trace measured."""

from __future__ import annotations

import itertools
import time
from collections import deque

from stepwatch.client.records import StepIdentity
from stepwatch.wire.ids import random_id
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, PHASE_TRAIN, Phase

_REMEMBERED_STEPS = 4096


class StepNumbering:
    def __init__(self) -> None:
        self._next_number = {PHASE_TRAIN: 0, PHASE_INFER: 0}
        self._recent: deque[StepIdentity] = deque(maxlen=_REMEMBERED_STEPS)
        self.next_id = itertools.count(random_id()).__next__

    def begin(self, phase: Phase, number: int | None) -> StepIdentity:
        if number is None:
            number = self._next_number[phase]
        self._next_number[phase] = number + 1
        last = self._recent[-1] if self._recent else None
        if last and not last.timed and (last.phase, last.number) == (phase, number):
            last.timed = True
            return last
        return self._add(phase, number, timed=True)

    def discard(self, step: StepIdentity) -> None:
        """It turned out not to be a step, so the next one takes its number."""
        if step.number is not None and self._next_number[step.phase] == step.number + 1:
            self._next_number[step.phase] = step.number

    def find_traced(
        self, phase: Phase | None, number: int | None, current: StepIdentity | None
    ) -> StepIdentity | None:
        """The open step if it fits; else the latest with that number, or the last if untraced."""

        def fits(step: StepIdentity) -> bool:
            return phase in (None, step.phase) and number in (None, step.number)

        if current and fits(current):
            return current
        step = next(filter(fits, reversed(self._recent.copy())), None)
        if step is None or not step.timed or (number is None and step.traces):
            return None
        return step

    def find_running_at(self, micros: float) -> StepIdentity | None:
        try:
            step = next((s for s in reversed(self._recent) if s.started_at_micros <= micros), None)
        except RuntimeError:
            # The job's thread began a step meanwhile.
            return self.find_running_at(micros)
        return step if step and step.timed and micros <= (step.ended_at_micros or micros) else None

    def add_traced(
        self, phase: Phase, number: int | None, start_micros: int | None
    ) -> StepIdentity:
        if number is None:
            number = self._next_number[phase]
        self._next_number[phase] = max(self._next_number[phase], number + 1)
        step = self._add(phase, number, timed=False)
        step.started_at_micros = start_micros or step.started_at_micros
        return step

    def _add(self, phase: Phase, number: int, timed: bool) -> StepIdentity:
        step = StepIdentity(self.next_id(), number, phase, time.time_ns() // 1000, timed)
        self._recent.append(step)
        return step
