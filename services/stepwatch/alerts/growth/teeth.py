"""Finds a sawtooth by its drops, so that it can be taken out of a curve.

Garbage piles up at a steady pace until it is collected. The points since the last drop, a point's
*phase*, therefore say how much of its size is garbage, whether or not drops come regularly.
"""

import numpy as np

from stepwatch.alerts.findings import Floats

# Memory that is freed more seldom than this is a restart's, or has to be judged as a leak would be.
LONGEST_TOOTH_POINTS = 240
# A drop ends below this many earlier points. The end of a spike does not.
_LOOK_BACK_POINTS = 11
_DROP_OVER_USUAL_MOVE = 5


class Phases:
    __slots__ = ("_recent", "_since_drop", "_since_tooth")

    def __init__(self) -> None:
        self._recent: Floats | None = None
        self._since_drop = self._since_tooth = 0

    def count(self, blocks: Floats) -> Floats:
        """Takes sizes with a block of points in each row, and returns the phase of each point."""
        if self._recent is None:
            self._recent = np.full(_LOOK_BACK_POINTS, blocks[0, 0])
        sizes = np.concatenate((self._recent, blocks.ravel()))
        self._recent = sizes[-_LOOK_BACK_POINTS:].copy()
        falls = (sizes[_LOOK_BACK_POINTS - 1 : -1] - blocks.ravel()).reshape(blocks.shape)
        usual = np.sort(np.abs(falls))[:, blocks.shape[1] // 2, None]
        drops = [
            at
            for at in np.flatnonzero(falls > _DROP_OVER_USUAL_MOVE * usual).tolist()
            if _is_drop(sizes[at : at + _LOOK_BACK_POINTS + 1])
        ]
        phases = np.arange(float(blocks.size)) + self._since_tooth
        last = -self._since_drop
        for at in drops:
            if at - last <= LONGEST_TOOTH_POINTS:
                phases[at : at + LONGEST_TOOTH_POINTS] = np.arange(
                    min(LONGEST_TOOTH_POINTS, blocks.size - at)
                )
            last = at
        np.minimum(phases, LONGEST_TOOTH_POINTS, out=phases)
        self._since_drop, self._since_tooth = blocks.size - last, int(phases[-1]) + 1
        return phases


def _is_drop(sizes: Floats) -> bool:
    fall = sizes[-2] - sizes[-1]
    return bool(fall > 0.005 * sizes[-1] and sizes[:-1].min() - sizes[-1] > 0.3 * fall)


def measure_garbage(sizes: Floats, phases: Floats) -> float:
    """The bytes that each point adds to a tooth, or 0 if the phases do not explain the sizes."""
    turns = phases[2:] - phases[:-2]
    if len(turns) < 6 or turns.min() >= 0:
        return 0.0
    moves = sizes[2:] - sizes[:-2]
    turns -= _find_middle(turns)
    moves -= _find_middle(moves)
    sharp = np.abs(turns) >= 0.4 * np.abs(turns).max()
    # A restart or a rise in level would sway a plain regression, so those far from the rest go.
    rough = _find_middle(moves[sharp] / turns[sharp])
    misses = np.abs(moves - rough * turns)
    usual = misses <= 6 * _find_middle(misses) + 0.1 * np.abs(rough * turns)
    turns, moves = turns[usual] - turns[usual].mean(), moves[usual] - moves[usual].mean()
    shared, spread = float(turns @ moves), float(turns @ turns)
    explains = shared > 0 and shared * shared > 0.4 * spread * float(moves @ moves)
    return shared / spread if explains else 0.0


def _find_middle(values: Floats) -> float:
    return float(np.sort(values)[len(values) // 2])
