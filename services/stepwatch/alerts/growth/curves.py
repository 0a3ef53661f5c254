"""The curves in which growth may show, and a cheap screen for those that rise.

Spikes and large batches leave the floor alone, a sawtooth leaves both floor and ceiling alone, and
plain noise is best averaged. No one curve suits all, so each is tried.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stepwatch.alerts.findings import Bools, Floats
from stepwatch.alerts.growth.history import DEPTH, HIGH, LOW, MEAN, MERGED, PHASE, Buckets
from stepwatch.alerts.growth.teeth import LONGEST_TOOTH_POINTS

LEAST_BYTES = 4 * 2**20
LEAST_SHARE = 0.0025
# The share of a window's variance that a line explains. Three noisy stairs come to about this.
LEAST_STRAIGHTNESS = 0.68
WINDOWS = (12, 16, 20, 25, 31, 38, 46, 55, 64)


@dataclass(frozen=True, slots=True)
class Curve:
    """One statistic of one measure, taken over the `width` buckets up to each bucket."""

    statistic: int
    measure: int
    width: int = 1

    def read(self, buckets: Buckets) -> tuple[Floats, Floats]:
        """Returns positions and sizes, from the first bucket at which the size is known."""
        if self.statistic == MEAN:
            sizes = buckets.read_means(self.measure)
        else:
            sizes = buckets.sizes[self.statistic + self.measure].astype(np.float64)
        sizes = sizes[int((buckets.sizes[LOW + self.measure] > 0).argmax()) :]
        extreme = np.minimum if self.statistic == LOW else np.maximum
        reach = 1
        while reach < self.width:
            sizes = extreme(sizes[reach:], sizes[:-reach])
            reach *= 2
        # While memory grows, a floor is set by the oldest of its buckets.
        start = len(buckets) - len(sizes) - (self.width - 1 if self.statistic == LOW else 0)
        return buckets.positions[start : start + len(sizes)], sizes

    def coarsen(self, scales: int) -> "Curve":
        """The same curve, or the nearest, so many scales up. Negative numbers go down."""
        if self.statistic == MEAN:
            return self
        return Curve(self.statistic, self.measure, max(1, int(self.width / MERGED**scales)))


_CURVES = [Curve(MEAN, measure) for measure in (0, 1)] + [
    Curve(statistic, measure, width)
    for width in (1, 2, 4, 8)
    for statistic in (LOW, HIGH)
    for measure in (0, 1)
]
_LENGTHS = np.array(WINDOWS)
_WIDTHS = np.array([[curve.width] for curve in _CURVES])
_AGES = np.arange(DEPTH)[::-1, None]
_INSIDE = (_AGES < _LENGTHS).astype(np.float64)
_TREND = _INSIDE * ((_LENGTHS - 1) / 2 - _AGES)
_TREND /= np.linalg.norm(_TREND, axis=0)
_BEND = _TREND**2 - _INSIDE / _LENGTHS
_BEND /= np.linalg.norm(_BEND, axis=0)
_RISE_PER_TREND = 2 * _TREND[-1]
# By the number of buckets kept. An envelope needs several of its own widths to show a trend.
_USABLE = [
    (count >= _LENGTHS + _WIDTHS - 1) & (_LENGTHS >= 4 * _WIDTHS) for count in range(DEPTH + 1)
]


def least_growth_bytes(size_bytes: float, misfit: float = 0) -> float:
    """A fragmenting heap wanders by several MiB, so a ragged rise has to be larger to count."""
    return max(LEAST_BYTES * min(1 + 40 * misfit, 4), LEAST_SHARE * size_bytes)


def screen(buckets: Buckets, least: float = LEAST_STRAIGHTNESS) -> list[tuple[Curve, int]]:
    """For each window over which some curve rises enough and nearly straight, the best curve."""
    sizes = buckets.sizes
    if len(buckets) < WINDOWS[0] or not _has_room_to_rise(sizes):
        return []
    if sizes[PHASE].min() < LONGEST_TOOTH_POINTS:
        curves = _draw(sizes, np.array([buckets.read_means(measure) for measure in (0, 1)]))
    else:
        curves = _draw(sizes, sizes[MEAN:PHASE])
    straightness, bend = _fit(curves, len(buckets))
    if straightness.max() < least:
        return []
    # The cleanest curve is chosen, not the straightest, which may only hide its bend in noise.
    # An envelope is smooth by construction, so it has to be clearly cleaner.
    noise = 1.001 - straightness - bend
    doubt = np.where(straightness >= least, noise * _WIDTHS, np.inf)
    return [
        (_CURVES[row], WINDOWS[column])
        for column, row in enumerate(doubt.argmin(axis=0).tolist())
        if doubt[row, column] < np.inf
    ]


def screen_together(stacked: Buckets, least: float) -> Bools:
    """In which of several series without teeth `screen` would find something."""
    passing = _has_room_to_rise(stacked.sizes) & (len(stacked) >= WINDOWS[0])
    if passing.any():
        sizes = stacked.sizes[:, passing]
        curves = _draw(sizes, sizes[MEAN:PHASE]).swapaxes(0, 1)
        passing[passing] = _fit(curves, len(stacked))[0].max(axis=(1, 2)) >= least
    return passing


def _has_room_to_rise(sizes: NDArray[np.float32]) -> Bools:
    floors = sizes[LOW:HIGH].min(axis=-1).astype(np.float64)
    room = sizes[HIGH:MEAN].max(axis=-1) - floors
    has_room: Bools = np.logical_or(*_is_enough(room, floors))
    return has_room


def _draw(sizes: NDArray[np.float32], means: NDArray[np.floating]) -> Floats:
    """A row for each of `_CURVES`, which ends with the latest bucket."""
    count = sizes.shape[-1]
    curves = np.zeros((len(_CURVES), *sizes.shape[1:-1], DEPTH))
    curves[:2, ..., -count:] = means
    curves[2:6, ..., -count:] = sizes[LOW:MEAN]
    for row, reach in ((2, 1), (6, 2), (10, 4)):
        for extreme, pair in ((np.minimum, row), (np.maximum, row + 2)):
            narrow, wide = curves[pair : pair + 2], curves[pair + 4 : pair + 6]
            extreme(narrow[..., reach:], narrow[..., :-reach], out=wide[..., reach:])
    return curves


def _fit(curves: Floats, count: int) -> tuple[Floats, Floats]:
    """By curve and window, the shares of variance that a line and a bend explain.

    The line's is 0 for one that does not rise enough.
    """
    latest = curves[..., -1:]
    curves = curves - latest
    trend = curves @ _TREND
    rising = _is_enough(trend * _RISE_PER_TREND, latest) & _USABLE[count]
    if not rising.any():
        return np.zeros_like(trend), np.zeros_like(trend)
    spread = (curves * curves) @ _INSIDE - (curves @ _INSIDE) ** 2 / _LENGTHS + 1
    return rising * trend * trend / spread, (curves @ _BEND) ** 2 / spread


def _is_enough(rises: Floats, sizes: Floats) -> Bools:
    return rises >= np.maximum(LEAST_BYTES, LEAST_SHARE * sizes)
