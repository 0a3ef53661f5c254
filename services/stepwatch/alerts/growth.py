"""Finds steady growth in a memory series."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_WARM_UP_POINTS = 30
_SEGMENTS = 8
_SHORTEST_SPAN = 160
_LEAST_RISE = 0.02


@dataclass(frozen=True)
class Growth:
    onset_index: int
    bytes_per_step: float


def find_growth(steps: NDArray[np.float64], sizes: NDArray[np.float64]) -> Growth | None:
    """Growth that lasts up to the latest point, over the longest span that shows it.

    A span is cut into segments, and every segment's median must stand clearly above the one before.
    A spike moves no median, and a one-off rise or a plateau leaves some of them level.
    """
    span = len(sizes) - _WARM_UP_POINTS
    while span >= _SHORTEST_SPAN:
        count = span - span % _SEGMENTS
        levels = np.median(sizes[-count:].reshape(_SEGMENTS, -1), axis=1)
        places = np.median(steps[-count:].reshape(_SEGMENTS, -1), axis=1)
        rises = np.diff(levels)
        steady = rises.min() > 0.25 * rises.mean()
        if steady and rises.sum() > _LEAST_RISE * levels[0] and places[-1] > places[0]:
            return Growth(len(sizes) - count, float(rises.sum() / (places[-1] - places[0])))
        span = span * 2 // 3
    return None
