"""Finds a sawtooth by its drops, so that it can be taken out of a curve.

Garbage piles up at a steady pace until it is collected. The points since the last drop, a point's
*phase*, therefore say how much of its size is garbage, whether or not drops come regularly.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stepwatch.alerts.findings import Bools, Floats

# Memory that is freed more seldom than this is a restart's, or has to be judged as a leak would be.
LONGEST_TOOTH_POINTS = 240
# A drop ends below this many earlier points. The end of a spike does not.
_LOOK_BACK_POINTS = 11
_DROP_OVER_USUAL_MOVE = 5
_LEAST_DROP_SHARE = 0.005


class Phases:
    __slots__ = ("_recent", "_since_drop", "_since_tooth")

    def __init__(self) -> None:
        self._recent: Floats | None = None
        self._since_drop = self._since_tooth = 0

    @staticmethod
    def count(series: Sequence["Phases"], new: Floats, block_points: int) -> Floats:
        """Takes a row of sizes for each series, in whole blocks. Returns each point's phase."""
        length = new.shape[1]
        sizes = np.empty((len(series), _LOOK_BACK_POINTS + length))
        sizes[:, _LOOK_BACK_POINTS:] = new
        for each, row in zip(series, sizes, strict=True):
            known = each._recent is not None
            row[:_LOOK_BACK_POINTS] = each._recent if known else row[_LOOK_BACK_POINTS]
            each._recent = row[length:].copy()
        phases: Floats = np.arange(float(length)) + [[each._since_tooth] for each in series]
        for row, at in _find_drops(sizes, block_points):
            if at + series[row]._since_drop <= LONGEST_TOOTH_POINTS:
                tooth = phases[row, at : at + LONGEST_TOOTH_POINTS]
                tooth[:] = np.arange(len(tooth))
            series[row]._since_drop = -at
        np.minimum(phases, LONGEST_TOOTH_POINTS, out=phases)
        for each, last in zip(series, phases[:, -1].tolist(), strict=True):
            each._since_drop, each._since_tooth = each._since_drop + length, int(last) + 1
        return phases


def _find_drops(sizes: Floats, block_points: int) -> list[list[int]]:
    """The row of each, and its place among the new points, in order."""
    new = sizes[:, _LOOK_BACK_POINTS:]
    falls = sizes[:, _LOOK_BACK_POINTS - 1 : -1] - new
    is_drop = falls > _LEAST_DROP_SHARE * new
    if not is_drop.any():
        return []
    usual = np.sort(np.abs(falls).reshape(-1, block_points))[:, block_points // 2]
    is_drop &= falls > _DROP_OVER_USUAL_MOVE * usual.repeat(block_points).reshape(falls.shape)
    rows, places = is_drop.nonzero()
    floors = sizes[rows[:, None], places[:, None] + np.arange(_LOOK_BACK_POINTS)].min(axis=1)
    drops: list[list[int]] = np.argwhere(is_drop)[
        floors - new[is_drop] > 0.3 * falls[is_drop]
    ].tolist()
    return drops


def may_have_teeth(phases: NDArray[np.float32]) -> Bools:
    """For each row. Where this is false, `measure_garbage` is 0."""
    found: Bools = np.logical_or.reduce(phases[:, 2:] < phases[:, :-2], axis=1)
    return found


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
