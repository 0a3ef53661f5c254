"""Follows a rise once it is found: where it began, how fast it goes now, and whether it stopped."""

import math
from dataclasses import dataclass

import numpy as np

from stepwatch.alerts.findings import Floats
from stepwatch.alerts.growth.curves import least_growth_bytes
from stepwatch.alerts.growth.history import HIGH, RENUMBERED, Buckets, History
from stepwatch.alerts.growth.rise import LEAST_SPAN_STEPS, Rise
from stepwatch.alerts.growth.search import fit_slope

STOPPED_SHARE = 0.1
_ROUGH_MISFIT = 0.02
# A line explains at most 0.75 of one rise in level.
_STRAIGHT = 0.78


@dataclass(frozen=True, slots=True)
class Rate:
    bytes_per_step: float
    error_share: float
    since: float


class Episode:
    def __init__(self, history: History, rise: Rise, relapses: int = 0) -> None:
        self._rise = rise
        self._last_growing = rise.end
        self.measure = rise.curve.measure
        rough = rise.stairs or rise.misfit > _ROUGH_MISFIT
        span = max(rise.span, LEAST_SPAN_STEPS)
        # Growth that came back after a pause is given longer pauses, so that it cannot flap.
        self._patience_steps = span * (1.5 if rough else 0.9) * 2 ** min(relapses, 4)
        self._onset = self._trace_onset(history)
        buckets = history.scales[history.find_scale(self._onset)]
        nearest = int(np.abs(buckets.positions - self._onset).argmin())
        self.onset_step = round(self._onset + float(buckets.sizes[RENUMBERED, nearest]))
        self.onset_seconds = float(np.interp(self._onset, buckets.positions, buckets.seconds))

    def find_stop(self, history: History, now: float) -> float | None:
        """The position since which memory has not grown, once that is long enough ago.

        Call it at every look: it remembers when it last saw growth.
        """
        rise = self._rise
        patience = max(self._patience_steps, (now - self._onset) / 4)
        positions, sizes = self._read(history, now - patience)
        if now - rise.end < self._patience_steps / 2 or self._is_growing(positions, sizes):
            self._last_growing = now
            return None
        # A restart hides a leak that goes on after it, until the fall has left the stretch.
        fall = float((np.maximum.accumulate(sizes) - sizes).max())
        fell = fall > rise.bytes_per_step * rise.span / 2
        if fell and now - self._last_growing < patience * 1.25:
            return None
        return now - patience

    def estimate_rate(self, history: History, now: float) -> Rate:
        """The rate over the longest stretch that agrees with the latest one."""
        rise = self._rise
        span = rise.span
        best = Rate(rise.bytes_per_step, rise.rate_error_share, rise.start)
        if now - rise.end < span / 2:
            return best
        refitted = False
        while True:
            since = max(now - span, rise.start)
            rate = self._fit_rate(history, since)
            if rate is not None:
                gap = abs(rate.bytes_per_step / best.bytes_per_step - 1)
                if refitted and gap > 3 * best.error_share:
                    return best
                if not refitted or rate.error_share < best.error_share:
                    best, refitted = rate, True
            if since == rise.start:
                return best
            span *= 2

    def measure_grown_bytes(self, now: float, rate: Rate) -> float:
        """Each stretch counts at its own rate, which a spike or a tooth cannot distort."""
        turn = max(rate.since, self._onset)
        earlier = self._rise.bytes_per_step * (turn - self._onset)
        return earlier + rate.bytes_per_step * (now - turn)

    def _is_growing(self, positions: Floats, sizes: Floats) -> bool:
        if len(sizes) < 3:
            return True
        slope = fit_slope(positions, sizes)
        if slope > STOPPED_SHARE * self._rise.bytes_per_step:
            return True
        straight = _measure_straightness(positions, sizes, slope) >= _STRAIGHT
        grown = slope * float(positions[-1] - positions[0])
        return straight and grown >= least_growth_bytes(float(sizes[-1]))

    def _fit_rate(self, history: History, since: float) -> Rate | None:
        positions, sizes = self._read(history, since)
        if len(sizes) < 6:
            return None
        slope = fit_slope(positions, sizes)
        straightness = _measure_straightness(positions, sizes, slope)
        if slope <= 0 or straightness < _STRAIGHT:
            return None
        return Rate(slope, math.sqrt(max(1 - straightness, 0) / 8), since)

    def _read(self, history: History, since: float) -> tuple[Floats, Floats]:
        scale = max(history.find_scale(since), self._rise.scale)
        curve = self._rise.curve.coarsen(scale - self._rise.scale)
        positions, sizes = curve.read(history.scales[scale])
        start = int(positions.searchsorted(since))
        return positions[start:], sizes[start:]

    def _trace_onset(self, history: History) -> float:
        """Follows the line back from the window in which it was found, to where it is flat."""
        rise = self._rise
        positions, sizes = self._read(history, rise.start - 2 * rise.span)
        inside = positions >= rise.start
        earlier = positions[~inside]
        if not len(earlier) or not inside.any():
            return rise.start
        base = (sizes - rise.bytes_per_step * positions)[inside].mean()
        onsets = np.append(earlier, rise.start)
        lines = base + rise.bytes_per_step * np.maximum(earlier, onsets[:, None])
        onset = float(onsets[np.abs(lines - sizes[~inside]).sum(axis=1).argmin()])
        # The line through a staircase leaves the floor half an interval before the first stair.
        if rise.stairs and rise.start - onset < rise.span / rise.stairs:
            return rise.start
        return onset


def measure_level_bytes(history: History, now: float, rate: Rate, measure: int) -> float:
    """The height, today, of the highest peaks that came more than once while memory grew."""
    buckets = _cut_since(history, max(rate.since, now - (now - history.scales[0].positions[0]) * 4))
    highs = buckets.sizes[HIGH : HIGH + 2].astype(np.float64)
    highs = highs[0] if highs[0, -1] >= highs[measure, -1] else highs[measure]
    # A fall leaves peaks behind that will not come back; the floor shows by how much.
    floors = buckets.sizes[measure].astype(np.float64)
    expected = rate.bytes_per_step * (now - buckets.positions)
    actual = float(floors[-len(floors) // 3 :].max()) - floors
    carried = np.sort(highs + np.minimum(expected, actual))
    return float(max(carried[-min(2, len(carried))], floors[-1]))


def measure_seconds_per_step(history: History, since: float) -> float | None:
    buckets = _cut_since(history, since)
    seconds, steps = np.diff(buckets.seconds), np.diff(buckets.positions)
    usual = seconds >= 0
    if len(seconds) >= 8:
        # One long pause says nothing of the pace. It shows in the two gaps beside its bucket.
        paces = seconds / np.maximum(steps, 1e-9)
        usual &= paces <= 5 * np.sort(paces)[-3]
    elapsed, stepped = float(seconds[usual].sum()), float(steps[usual].sum())
    return elapsed / stepped if elapsed > 0 and stepped > 0 else None


def _cut_since(history: History, since: float) -> Buckets:
    buckets = history.scales[history.find_scale(since)]
    return buckets.cut(max(0, min(int(buckets.positions.searchsorted(since)), len(buckets) - 2)))


def _measure_straightness(positions: Floats, sizes: Floats, slope: float) -> float:
    return slope * slope * float(positions.var()) / (float(sizes.var()) + 1)
