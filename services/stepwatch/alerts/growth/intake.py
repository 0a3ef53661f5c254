"""Turns points as they arrive into whole blocks, with no gaps and an axis that never goes back."""

import numpy as np
from numpy.typing import NDArray

from stepwatch.alerts.findings import Floats
from stepwatch.alerts.growth.history import BUCKET_POINTS
from stepwatch.alerts.growth.teeth import Phases

BLOCK_POINTS = 2 * BUCKET_POINTS
_LARGEST = 2.0**62


class Intake:
    __slots__ = ("_last", "_phases", "_position", "_waiting", "first_position")

    def __init__(self) -> None:
        self.first_position = 0.0
        self._position: float | None = None
        self._last = [0.0, 0.0, 0.0, 0.0]
        self._waiting = np.empty((4, 0))
        self._phases = Phases()

    def take(self, columns: tuple[Floats, ...], least_blocks: int = 1) -> Floats | None:
        """From steps, seconds, peaks and helds, rows of position, seconds, peak, held, phase and
        step. The remainder waits, and so do all points while there are too few."""
        raw = np.concatenate((self._waiting, columns), axis=1)
        if raw.shape[1] < least_blocks * BLOCK_POINTS:
            self._waiting = raw
            return None
        whole = raw.shape[1] - raw.shape[1] % BLOCK_POINTS
        raw, self._waiting = raw[:, :whole], raw[:, whole:].copy()
        points = np.empty((6, whole))
        known = np.abs(raw) < _LARGEST
        if self._position is None:
            self.first_position = float(raw[0, 0]) if known[0, 0] else 0.0
            self._position = self._last[0] = self.first_position - 1
            self._last[1] = float(raw[1, known[1].argmax()]) if known[1].any() else 0.0
        if not known.all():
            self._fill(raw, known)
        points[0] = self._advance(raw[0]).cumsum() + self._position
        points[1:4], points[5] = raw[1:], raw[0]
        calmest = np.where(raw[3] > 0, raw[3], raw[2])
        points[4] = self._phases.count(calmest.reshape(-1, BLOCK_POINTS))
        self._position, self._last = float(points[0, -1]), raw[:, -1].tolist()
        return points

    def count_waiting(self) -> int:
        return int(self._waiting.shape[1])

    def _fill(self, raw: Floats, known: NDArray[np.bool_]) -> None:
        """An unknown value repeats the one before it, and an unknown step is the next one."""
        counted = np.arange(1, raw.shape[1] + 1)
        for row in range(len(raw)):
            if not known[row].all():
                source = np.maximum.accumulate(counted * known[row])
                raw[row] = np.concatenate(([self._last[row]], raw[row]))[source]
                if row == 0:
                    raw[row] += counted - source

    def _advance(self, steps: Floats) -> Floats:
        moves = steps.copy()
        moves[0] -= self._last[0]
        moves[1:] -= steps[:-1]
        if moves.min() <= 0:
            moves[moves < 0] = 1
            # A step number that never moves says nothing, so points are counted instead.
            blocks = moves.reshape(-1, BLOCK_POINTS)
            blocks[~blocks.any(axis=1)] = 1
        return moves
