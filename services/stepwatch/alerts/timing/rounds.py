"""Brings together the stretches that a run's workers took at the same time.

Workers' steps arrive apart. One that was compared with the others' past would be blamed whenever
the whole job slowed down, and a live pass would differ from a backtest.
"""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from stepwatch.alerts.timing.stretch import Stretch

# How much of one worker's steps is held back for a worker that has sent none.
_LONGEST_WAIT_SECONDS = 60
_MOST_WAITING = 500
_SAME_PACE = 1.25


class Round(NamedTuple):
    """Each stretch is `due` in one round. A long one is present in earlier rounds too."""

    present: dict[str, Stretch]
    due: list[str]


@dataclass(slots=True)
class Rounds:
    """Of one run and phase."""

    queues: dict[str, list[Stretch]] = field(default_factory=dict)
    expects_others: bool = True

    def expect(self, worker: str) -> None:
        self.queues.setdefault(worker, [])

    def add(self, worker: str, stretch: Stretch) -> None:
        insort(self.queues[worker], stretch, key=lambda each: each.to_seconds)

    def take(self) -> Iterator[Round]:
        while self._is_complete() or self._stop_waiting():
            heads = {worker: queue[0] for worker, queue in self.queues.items()}
            chosen = Round(heads, list(heads)) if _are_in_step(heads) else _choose_earliest(heads)
            for worker in chosen.due:
                del self.queues[worker][0]
            yield chosen

    def _is_complete(self) -> bool:
        return all(self.queues.values()) and len(self.queues) > self.expects_others

    def _stop_waiting(self) -> bool:
        if not any(map(_is_overdue, self.queues.values())):
            return False
        self.queues = {worker: queue for worker, queue in self.queues.items() if queue}
        self.expects_others = False
        return True


def _is_overdue(queue: list[Stretch]) -> bool:
    seconds = queue[-1].to_seconds - queue[0].to_seconds if queue else 0
    return seconds > _LONGEST_WAIT_SECONDS or len(queue) > _MOST_WAITING


def _are_in_step(heads: dict[str, Stretch]) -> bool:
    """Such workers belong together whatever their clocks say."""
    paces = [stretch.times.pace_ms for stretch in heads.values()]
    steps = {stretch.get_steps() for stretch in heads.values()}
    return len(steps) == 1 and max(paces) <= min(paces) * _SAME_PACE


def _choose_earliest(heads: dict[str, Stretch]) -> Round:
    first = min(heads.values(), key=lambda stretch: stretch.to_seconds)
    end = first.to_seconds
    soon_after = end + (end - first.from_seconds) / 2
    present = {worker: s for worker, s in heads.items() if s.from_seconds <= soon_after}
    due = [worker for worker, s in present.items() if (s.from_seconds + s.to_seconds) / 2 <= end]
    return Round(present, due)
