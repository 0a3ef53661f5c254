"""Fits a window with shapes that go on growing and shapes that settle, and weighs the two."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from stepwatch.alerts.findings import Floats

# Time constants of a filling cache, as shares of the time since it began to fill.
_FILL_TIMES = (0.15, 0.3, 0.5, 0.8, 1.2)
_RAMP_ENDS = (0.4, 0.55, 0.65, 0.75, 0.82)
_LATEST_ONSET = 0.45
_STAIR_COUNTS = (3, 4, 5, 6)
# There are many staircases to choose from, so one has to fit far better than a line.
_EVIDENCE_FOR_STAIRS = 10
# No fit is trusted beyond this, or a noise-free curve would make any difference decisive.
_LEAST_MISFIT = 3e-4


@dataclass(frozen=True, slots=True)
class Fit:
    """The best growing shape. Evidence is twice the log of a likelihood ratio in its favour."""

    onset: float
    stairs: int
    bytes_per_bucket: float
    misfit: float
    rate_error_share: float
    evidence_against_settling: float
    evidence_against_two_rises: float


@dataclass(frozen=True, slots=True)
class _Family:
    """Shapes as centred rows of length 1, each with its slope and its onset in buckets."""

    rows: NDArray[np.float32]
    slopes: Floats
    onsets: Floats

    def match(self, unit: Floats) -> tuple[int, float]:
        # Unlike a matrix product, einsum never wakes a pool of threads.
        matches = np.einsum("ij,j->i", self.rows, unit.astype(np.float32))
        best = int(matches.argmax())
        return best, float(matches[best])


def fit_shapes(sizes: Floats, width: int) -> Fit:
    """Takes evenly spaced sizes that are not all equal, each drawn from `width` buckets."""
    count = len(sizes)
    centred = sizes - sizes.mean()
    length = math.sqrt(centred @ centred)
    unit = centred / length

    family, stairs = _build_lines(count), 0
    best, match = family.match(unit)
    independent = _count_independent(unit - match * family.rows[best], width)
    staircases = [
        (other.match(unit), other, rises)
        for rises in _STAIR_COUNTS
        if (other := _build_stairs(count, rises))
    ]
    (index, closer), other, rises = max(staircases, key=lambda each: each[0][1])
    freer = _count_independent(unit - closer * other.rows[index], width)
    if freer * math.log(_misfit(match) / _misfit(closer)) > _EVIDENCE_FOR_STAIRS:
        family, stairs, best, match, independent = other, rises, index, closer, freer

    misfit = _misfit(match)
    settling = _misfit(_build_settling(count).match(unit)[1])
    return Fit(
        onset=float(family.onsets[best]),
        stairs=stairs,
        bytes_per_bucket=match * length * float(family.slopes[best]),
        misfit=misfit,
        rate_error_share=math.sqrt(misfit / independent),
        evidence_against_settling=independent * math.log(settling / misfit),
        evidence_against_two_rises=independent * math.log(_fit_two_rises(unit) / misfit),
    )


def _count_independent(residuals: Floats, width: int) -> float:
    """How many buckets' worth of evidence there is, given that neighbours err alike."""
    count = len(residuals)
    echo = float(residuals[1:] @ residuals[:-1]) / (float(residuals @ residuals) + _LEAST_MISFIT)
    return min(max(count * (1 - echo) / (1 + abs(echo)), 6), count, 2 * count / width) - 2


def _misfit(match: float) -> float:
    return 1 - match * match + _LEAST_MISFIT


def _fit_two_rises(unit: Floats) -> float:
    """The misfit of the best three levels."""
    count = len(unit)
    totals = unit.cumsum()[:-1]
    before = np.arange(1, count)
    squares = totals * totals
    explained = (totals - totals[:, None]) ** 2 * _weigh_middles(count)
    explained += (squares / before)[:, None]
    explained += squares / (count - before)
    return 1 - float(np.triu(explained).max()) + _LEAST_MISFIT


@cache
def _weigh_middles(count: int) -> Floats:
    cuts = np.arange(1.0, count)
    return 1 / np.maximum(cuts - cuts[:, None], 1)


def _gather(shapes: list[Floats], slopes: list[float], onsets: list[float]) -> _Family:
    rows = np.array(shapes)
    rows -= rows.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(rows, axis=1)
    unit = (rows / lengths[:, None]).astype(np.float32)
    return _Family(unit, np.array(slopes) / lengths, np.array(onsets))


@cache
def _build_lines(count: int) -> _Family:
    onsets = np.arange(0, _LATEST_ONSET * count, 0.5).tolist()
    shapes = [np.maximum(np.arange(count) - onset, 0) for onset in onsets]
    return _gather(shapes, [1.0] * len(onsets), onsets)


@cache
def _build_stairs(count: int, rises: int) -> _Family | None:
    """Equal rises at equal intervals, the next of which is not overdue."""
    shapes, slopes, onsets = [], [], []
    buckets = np.arange(count)[:, None]
    for first in range(1, int(_LATEST_ONSET * count)):
        for last in range(first + 2 * (rises - 1), count - 1):
            interval = (last - first) / (rises - 1)
            if count - last <= interval + 1:
                edges = first + interval * np.arange(rises)
                shapes.append(np.clip(buckets + 1 - edges, 0, 1).sum(axis=1))
                slopes.append(1 / interval)
                onsets.append(first - 0.5)
    return _gather(shapes, slopes, onsets) if shapes else None


@cache
def _build_settling(count: int) -> _Family:
    shapes = []
    for onset in np.arange(0, 0.6 * count, 0.5).tolist():
        progress = np.maximum(np.arange(count) - onset, 0) / (count - 1 - onset)
        shapes += [1 - np.exp(-progress / fill_time) for fill_time in _FILL_TIMES]
        shapes += [np.minimum(progress, end) for end in _RAMP_ENDS]
    return _gather(shapes, [0.0] * len(shapes), [0.0] * len(shapes))
