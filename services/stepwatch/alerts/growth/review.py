"""A second opinion on a rise: is it still there once one-off jumps and a cache are set aside?

The search asks which single shape fits a window best. Two record batches on top of a cache fit no
harmless shape, though, and buckets too coarse to show them make them look like a line. The review
takes the curve apart, in finer buckets and further back. That costs milliseconds, so only a rise
that is about to fire gets one.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from stepwatch.alerts.findings import Floats
from stepwatch.alerts.growth.curves import Curve
from stepwatch.alerts.growth.history import DEPTH, MEAN, History
from stepwatch.alerts.growth.parts import split
from stepwatch.alerts.growth.rise import WARM_UP_STEPS, Rise

BEYOND_DOUBT_STRENGTH = 6.0
CLEAR_STRENGTH = 2.0
# Stairs have three or four rises to show, so the search alone has to be convinced of them.
LEAST_STRENGTH, LEAST_STAIRS_STRENGTH = 0.6, 1.0
LEAST_STEADY_SHARE, LEAST_LASTING_SHARE = 0.8, 0.25
# A rise that is not clear waits until its rate is known this well.
MOST_RATE_ERROR_SHARE = 0.085
# No cache, and no run of record batches, makes this many jumps of a like height.
MANY_JUMPS = 6
_LEAST_BUCKETS = 9


@dataclass(frozen=True, slots=True)
class _Opinion:
    """The steady part and its error, as shares of the rise's rate, and the jumps beside it."""

    share: float
    error: float
    jumps: list[tuple[float, float]]
    has_cache: bool


def is_worth_review(rise: Rise) -> bool:
    least = LEAST_STAIRS_STRENGTH if rise.stairs else LEAST_STRENGTH
    return rise.ripe and rise.strength >= least


def review(history: History, rise: Rise) -> Rise | None:
    """The rise with its rate refined, or None if it is not yet shown to be a leak."""
    if rise.strength >= BEYOND_DOUBT_STRENGTH:
        return _refine(rise, 1, rise.rate_error_share)
    agreeing = []
    for scale, curve in _choose_views(history, rise):
        opinion = _ask(history, rise, scale, curve)
        if opinion is None or _climbs_by_jumps(opinion.jumps, rise):
            continue
        if opinion.share < min(LEAST_STEADY_SHARE, 1 - opinion.error):
            return None
        if abs(opinion.share - 1) < max(0.15, 2 * opinion.error):
            agreeing.append(opinion)
    share, error = 1.0, rise.rate_error_share
    if agreeing and not rise.stairs:
        error, share = min((opinion.error, opinion.share) for opinion in agreeing)
        if error > MOST_RATE_ERROR_SHARE and rise.strength < CLEAR_STRENGTH:
            return None
    if rise.slowing and (lasting := _ask_what_outlasts_cache(history, rise)):
        if lasting.share + 2 * lasting.error < LEAST_LASTING_SHARE:
            return None
        if lasting.share > LEAST_LASTING_SHARE:
            share, error = lasting.share, 0
    return _refine(rise, share, error)


def _ask_what_outlasts_cache(history: History, rise: Rise) -> _Opinion | None:
    """Under a cache that is still filling, the leak is the slope that the curve tends to."""
    scale = rise.scale + (len(history.scales[rise.scale]) == DEPTH)
    scale = min(scale, len(history.scales) - 1)
    opinion = _ask(history, rise, scale, rise.curve.coarsen(scale - rise.scale))
    if opinion is None or not opinion.has_cache or opinion.jumps or opinion.error > 0.15:
        return None
    return opinion if opinion.share < 1 - opinion.error else None


def _refine(rise: Rise, share: float, error: float) -> Rise:
    """A rise tends to be noticed while noise steepens it, by about 0.6 of the rate's error."""
    rate = rise.bytes_per_step * share * (1 - 0.6 * min(error, 0.15))
    return replace(rise, bytes_per_step=rate)


def _choose_views(history: History, rise: Rise) -> list[tuple[int, Curve]]:
    """The rise's own curve, and the sharpest one that reaches back to its start."""
    own = rise.curve
    toothed = history.scales[0].measure_garbage(own.measure) > 0
    sharpest = Curve(MEAN if toothed else own.statistic, own.measure)
    views = [(rise.scale, own)]
    reach = rise.start + 0.15 * rise.span
    if rise.scale and history.scales[rise.scale - 1].positions[0] <= reach:
        views.append((rise.scale - 1, sharpest))
    elif toothed and sharpest != own:
        views.append((rise.scale, sharpest))
    return views


def _ask(history: History, rise: Rise, scale: int, curve: Curve) -> _Opinion | None:
    positions, sizes = curve.read(history.scales[scale])
    since = _choose_beginning(positions, sizes, rise)
    positions, sizes = positions[positions >= since], sizes[positions >= since]
    if len(sizes) < _LEAST_BUCKETS or positions[-1] <= positions[0]:
        return None
    first = float(positions[0])
    spacing = (float(positions[-1]) - first) / (len(sizes) - 1)
    even = np.interp(first + spacing * np.arange(len(sizes)), positions, sizes)
    latest_onset = (rise.start + rise.span / 4 - first) / spacing
    parts = split(even, latest_onset, least_noise=0.004 * rise.bytes_per_step * rise.span)
    jumps = [(first + place * spacing, height) for place, height in parts.jumps]
    expected = rise.bytes_per_step * spacing
    return _Opinion(
        parts.bytes_per_bucket / expected,
        parts.error / expected,
        _find_stairs(jumps, rise, blur=2.2 * spacing * rise.curve.width**0.5),
        parts.has_cache,
    )


def _choose_beginning(positions: Floats, sizes: Floats, rise: Rise) -> float:
    """Up to three spans before the rise, but after the warm-up, and after that of any restart."""
    start, span = rise.start, rise.span
    since = max(start - 3 * span, min(start - 0.15 * span, rise.began + WARM_UP_STEPS))
    falls = sizes[:-1] - sizes[1:]
    deep = falls > max(rise.bytes_per_step * span, 6 * float(np.median(np.abs(falls))))
    restarts = positions[1:][deep & (positions[:-1] >= since) & (positions[1:] < start + span / 10)]
    return min(float(restarts[-1]) + WARM_UP_STEPS, start) if len(restarts) else since


def _find_stairs(
    jumps: list[tuple[float, float]], rise: Rise, blur: float
) -> list[tuple[float, float]]:
    """The tall jumps up during the rise. Those within `blur` of each other are one."""
    merged: list[tuple[float, float]] = []
    last = -np.inf
    for place, height in jumps:
        if place - last <= blur:
            before, lower = merged.pop()
            merged.append((before if abs(lower) > abs(height) else place, lower + height))
        else:
            merged.append((place, height))
        last = place
    since = rise.start - rise.span / 10
    rises = [(place, height) for place, height in merged if place > since and height > 0]
    tallest = sorted(height for _, height in rises)[-2:]
    return [(place, height) for place, height in rises if height > 0.35 * tallest[0]]


def _climbs_by_jumps(jumps: list[tuple[float, float]], rise: Rise) -> bool:
    """Whether the jumps are the leak: many, or alike and regular with the next not overdue."""
    if len(jumps) < 3:
        # A staircase's first rise may lie at the very edge of the view.
        return bool(rise.stairs)
    gaps = [later - earlier for (earlier, _), (later, _) in pairwise(jumps)]
    heights = [height for _, height in jumps]
    return len(jumps) >= MANY_JUMPS or (
        max(gaps) <= 1.6 * min(gaps)
        and max(heights) <= 1.8 * min(heights)
        and rise.end - jumps[-1][0] <= 1.3 * max(gaps)
    )
