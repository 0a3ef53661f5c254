"""What the growth rule makes of one series, once all of its points have come."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stepwatch.alerts.contract import HELD, PEAK, SECONDS, Floats, Series
from stepwatch.alerts.growth import constants as c
from stepwatch.alerts.growth.detector import Detector, Look, feed

# Samples outside a service are mostly of a job that is loading its model or its data.
LEAST_SAMPLED_SECONDS = 60
# A rise after which memory stays under this share of its level was cut short by the job's end.
_CUT_SHARE = 0.5

Outcome = Literal["grows", "grew", "rises_but_too_short", "too_short", "steady"]


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    look: Look | None = None
    """As in the alert: the latest while memory grows, and the one that fired once it has ended."""
    ended: Look | None = None


class Extent(NamedTuple):
    points: int
    steps: float
    seconds: float


def count_needed(series: Series, extent: Extent, steps: int = c.MIN_STEPS) -> int:
    """How many points, spaced as these are, stand for a rise of that many steps."""
    gaps = max(extent.points - 1, 1)
    stride = (extent.steps if series.has_steps else extent.seconds / c.SECONDS_PER_STEP) / gaps
    needed = max(min(math.ceil(steps / max(stride, 1)) + 1, steps), c.MIN_POINTS)
    if _may_be_loading(series) and extent.seconds > 0:
        return max(needed, round(LEAST_SAMPLED_SECONDS * gaps / extent.seconds))
    return needed


def _may_be_loading(series: Series) -> bool:
    return not series.has_steps and series.phase == "train"


def is_firing(series: Series, look: Look, least_bytes: int) -> bool:
    assert look.growth is not None
    seconds = look.seconds - look.growth.onset_seconds
    if _may_be_loading(series) and 0 < seconds < LEAST_SAMPLED_SECONDS:
        return False
    return look.state == "firing" and look.growth.grown_bytes >= least_bytes


class Replayed:
    """One series through the rule's detector, in bounded memory."""

    def __init__(self, series: Series, least_bytes: int) -> None:
        self._series, self._least_bytes = series, least_bytes
        self._detector = Detector()
        self._fired: Look | None = None
        self._growth: Verdict | None = None
        self._rising_bytes = 0.0
        # The last look that ended a rise, while no reading since has come near that rise's level.
        self._cut: Look | None = None

    def take(self, rows: Floats) -> None:
        for _, look in feed([self._detector], rows, [0, len(rows)]):
            if look.growth is None:
                if self._fired:
                    self._growth, self._fired = Verdict("grew", self._fired, look), None
                self._cut = look
                continue
            self._rising_bytes = look.growth.level_bytes
            if self._fired or is_firing(self._series, look, self._least_bytes):
                self._growth, self._fired = Verdict("grows", look), self._fired or look
        if self._cut:
            later = rows[rows[:, SECONDS] >= self._cut.seconds][:, [PEAK, HELD]]
            if (later > _CUT_SHARE * self._rising_bytes).any():
                self._cut = None

    def conclude(self, extent: Extent) -> Verdict:
        if self._growth:
            return self._growth
        if self._detector.state == "firing" or self._cut:
            return Verdict("rises_but_too_short")
        is_short = extent.points < count_needed(self._series, extent)
        return Verdict(self._detector.remark() or ("too_short" if is_short else "steady"))
