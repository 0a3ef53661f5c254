"""The curves in which growth may show, and a cheap screen for those that rise.

Spikes and large batches leave the floor alone, a sawtooth leaves both floor and ceiling alone, and
plain noise is best averaged. No one curve suits all, so each is tried.
"""

from dataclasses import dataclass

import numpy as np

from stepwatch.alerts.findings import Floats
from stepwatch.alerts.growth.history import DEPTH, HIGH, LOW, MEAN, MERGED, PHASE, Buckets
from stepwatch.alerts.growth.teeth import LONGEST_TOOTH_POINTS

LEAST_BYTES = 4 * 2**20
LEAST_SHARE = 0.0025
# The share of a window's variance that a line explains. Three noisy stairs come to about this.
LEAST_STRAIGHTNESS = 0.68
STIRRING_STRAIGHTNESS = 0.45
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


def is_stirring(buckets: Buckets) -> bool:
    """Whether some curve may pass the screen soon."""
    return bool(screen(buckets, STIRRING_STRAIGHTNESS))


def screen(buckets: Buckets, least: float = LEAST_STRAIGHTNESS) -> list[tuple[Curve, int]]:
    """For each window over which some curve rises enough and nearly straight, the best curve."""
    count = len(buckets)
    if count < WINDOWS[0]:
        return []
    sizes = buckets.sizes
    ceilings = sizes[HIGH:MEAN].max(axis=1).tolist()
    floors = sizes[LOW:HIGH].min(axis=1).tolist()
    if all(top - low < least_growth_bytes(low) for top, low in zip(ceilings, floors, strict=True)):
        return []

    curves = np.zeros((len(_CURVES), DEPTH))
    curves[:2, -count:] = sizes[MEAN:PHASE]
    if sizes[PHASE].min() < LONGEST_TOOTH_POINTS:
        curves[:2, -count:] = [buckets.read_means(measure) for measure in (0, 1)]
    curves[2:6, -count:] = sizes[LOW:MEAN]
    for row, reach in ((2, 1), (6, 2), (10, 4)):
        for extreme, pair in ((np.minimum, row), (np.maximum, row + 2)):
            narrow = curves[pair : pair + 2]
            extreme(narrow[:, reach:], narrow[:, :-reach], out=curves[pair + 4 : pair + 6, reach:])
    latest = curves[:, -1:].copy()
    curves -= latest
    trend = curves @ _TREND
    rising = trend * _RISE_PER_TREND >= np.maximum(LEAST_BYTES, LEAST_SHARE * latest)
    rising &= _USABLE[count]
    if not rising.any():
        return []
    spread = (curves * curves) @ _INSIDE - (curves @ _INSIDE) ** 2 / _LENGTHS
    straightness = rising * trend * trend / (spread + 1)
    if straightness.max() < least:
        return []
    # The cleanest curve is chosen, not the straightest, which may only hide its bend in noise.
    # An envelope is smooth by construction, so it has to be clearly cleaner.
    noise = 1.001 - straightness - (curves @ _BEND) ** 2 / (spread + 1)
    doubt = np.where(straightness >= least, noise * _WIDTHS, np.inf)
    return [
        (_CURVES[row], WINDOWS[column])
        for column, row in enumerate(doubt.argmin(axis=0).tolist())
        if doubt[row, column] < np.inf
    ]
