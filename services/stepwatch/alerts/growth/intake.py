"""Turns points as they arrive into whole blocks, with no gaps and an axis that never goes back."""

from collections.abc import Sequence

import numpy as np

from stepwatch.alerts.findings import Bools, Floats
from stepwatch.alerts.growth.history import BUCKET_POINTS
from stepwatch.alerts.growth.teeth import Phases

BLOCK_POINTS = 2 * BUCKET_POINTS
_LARGEST = 2.0**62


class Intake:
    """Takes steps, seconds, peaks and helds. Gives position, seconds, peak, held, phase, step."""

    __slots__ = ("_last", "_phases", "_position", "_waiting", "first_position")

    def __init__(self) -> None:
        self.first_position = 0.0
        self._position: float | None = None
        self._last = [0.0, 0.0, 0.0, 0.0]
        self._waiting = np.empty((4, 0))
        self._phases = Phases()

    def hold(self, columns: tuple[Floats, ...]) -> None:
        self._waiting = np.concatenate((self._waiting, columns), axis=1)

    def count_waiting(self) -> int:
        return int(self._waiting.shape[1])

    def draw(self) -> Floats:
        """All the whole blocks that wait, of which there must be one."""
        count = self.count_waiting() // BLOCK_POINTS * BLOCK_POINTS
        if self._position is None:
            self._begin(self._waiting[0, 0], self._waiting[1, :count])
        return Intake.draw_together([self], count)[:, 0]

    def _begin(self, step: float, seconds: Floats) -> None:
        self.first_position = float(step) if abs(step) < _LARGEST else 0.0
        self._position = self._last[0] = self.first_position - 1
        known = np.abs(seconds) < _LARGEST
        self._last[1] = float(seconds[known.argmax()]) if known.any() else 0.0

    @staticmethod
    def draw_together(intakes: Sequence["Intake"], count: int) -> Floats:
        """So many points from each, along a middle axis. Each has been drawn from before."""
        # The first column is the point before.
        raw = np.empty((4, len(intakes), 1 + count))
        for index, intake in enumerate(intakes):
            raw[:, index, 1:] = intake._waiting[:, :count]
            intake._waiting = intake._waiting[:, count:].copy()
        raw[:, :, 0].T[:] = [intake._last for intake in intakes]
        if not (known := np.abs(raw) < _LARGEST).all():
            raw = _fill(raw, known)
        points = np.empty((6, len(intakes), count))
        points[0] = _advance(raw[0]).cumsum(axis=1)
        points[0] += [[intake._position] for intake in intakes]
        points[1:4], points[5] = raw[1:, :, 1:], raw[0, :, 1:]
        calmest = np.where(points[3] > 0, points[3], points[2])
        points[4] = Phases.count([intake._phases for intake in intakes], calmest, BLOCK_POINTS)
        ends = zip(intakes, points[0, :, -1].tolist(), raw[:, :, -1].T.tolist(), strict=True)
        for intake, position, last in ends:
            intake._position, intake._last = position, last
        return points


def _fill(raw: Floats, known: Bools) -> Floats:
    """An unknown value repeats the one before it, and an unknown step is the next one."""
    counted = np.arange(raw.shape[2])
    source = np.maximum.accumulate(counted * known, axis=2)
    filled = np.take_along_axis(raw, source, axis=2)
    filled[0] += counted - source[0]
    return filled


def _advance(steps: Floats) -> Floats:
    moves = steps[:, 1:] - steps[:, :-1]
    if moves.min() <= 0:
        moves[moves < 0] = 1
        # A step number that never moves says nothing, so points are counted instead.
        blocks = moves.reshape(-1, BLOCK_POINTS)
        blocks[~blocks.any(axis=1)] = 1
    return moves
