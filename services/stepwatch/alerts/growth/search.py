"""Weighs whether a rise is a leak, from its shape and from what came before it."""

import math

import numpy as np

from stepwatch.alerts.findings import Floats
from stepwatch.alerts.growth.curves import Curve, least_growth_bytes, screen
from stepwatch.alerts.growth.history import (
    BUCKET_POINTS,
    HIGH,
    LOW,
    MEAN,
    MERGED,
    TOOTHLESS_SCALE,
    Buckets,
    History,
)
from stepwatch.alerts.growth.review import is_worth_review
from stepwatch.alerts.growth.rise import LEAST_SPAN_STEPS, WARM_UP_STEPS, Rise
from stepwatch.alerts.growth.shapes import Fit, fit_shapes

LEAST_AGE_STEPS = 250
# A cache is at its straightest when it begins, and the first teeth can hide its bend.
HASTY_STRENGTH = 3.0
DOUBTFUL_STEEP_SPAN_STEPS, DOUBTFUL_TOOTHED_SPAN_STEPS = 230, 300
# Teeth and a rise in level can line up for a tooth or two, so a curve with teeth needs longer.
LEAST_TOOTHED_SPAN_STEPS = 220
# Spikes alone seem to grow while they drift up a sawtooth, by as much as a tooth is tall.
LEAST_SPIKE_SPAN_STEPS = 1500
PERSISTENT_SPAN_STEPS = 400
SUSPECT_SPAN_STEPS = 100
UNHURRIED_SPAN_STEPS = 1200
# Sampling this sparse can beat against a sawtooth, and so draw one tooth over many points.
SPARSE_STRIDE_STEPS = 20
SPARSE_SPAN_POINTS = 150
SPARSE_SPAN_STEPS = 20_000

SUSPECT_EVIDENCE = 0.5
EVIDENCE_AGAINST_TWO_RISES = 1.0
# Three stairs can be chance: a warm-up and two rises, or three record batches. If they are far
# apart, there is time to wait for a fourth.
EVIDENCE_FOR_THREE_STAIRS = 22.0
EVIDENCE_FOR_MANY_STAIRS = 26.0
THREE_STAIRS_SPAN_STEPS = 800
# A cache begins with a steep rise, so a gentle one needs less proof. One that carries on from an
# earlier rise may be a cache's tail, and needs more, unless that rise was the warm-up.
EVIDENCE_WHEN_GENTLE = 0.5
EVIDENCE_AGAINST_SETTLING = 2.0
EVIDENCE_AFTER_WARM_UP = 4.0
EVIDENCE_WHEN_CARRYING_ON = 18.0
CARRYING_ON_PACE, SLOWING_PACE = 0.5, 1.4
GENTLE_SHARE_PER_STEP = 7.5e-5


def search(history: History, scales: range, began: float, settled: float) -> Rise | None:
    """The likeliest leak in these scales that starts after position `settled`."""
    rises = [
        rise
        for scale in scales
        for curve, window in screen(history.scales[scale])
        if (rise := _examine(history, scale, curve, window, began)) and rise.start >= settled
    ]
    convincing = [rise for rise in rises if rise.ripe and rise.strength >= 1]
    if convincing:
        return min(convincing, key=lambda rise: rise.rate_error_share)
    return max(rises, key=lambda each: (is_worth_review(each), each.strength), default=None)


def fit_slope(positions: Floats, sizes: Floats) -> float:
    centred = positions - positions.sum() / len(positions)
    spread = float(centred @ centred)
    return float(centred @ (sizes - sizes[0])) / spread if spread else 0.0


def _examine(history: History, scale: int, curve: Curve, window: int, began: float) -> Rise | None:
    positions, sizes = curve.read(history.scales[scale])
    if len(sizes) < window:
        return None
    positions, sizes = positions[-window:], sizes[-window:]
    first, end = float(positions[0]), float(positions[-1])
    if end - first < SUSPECT_SPAN_STEPS or end - began < WARM_UP_STEPS + SUSPECT_SPAN_STEPS / 2:
        return None
    spacing = (end - first) / (window - 1)
    even = np.interp(first + spacing * np.arange(window), positions, sizes)
    if even[-1] <= even[0]:
        return None
    fit = fit_shapes(even, curve.width)
    start = first + fit.onset * spacing
    rate = fit.bytes_per_bucket / spacing
    grown = rate * (end - start)
    persistent = _is_persistent(fit, even, end - start, curve.width)
    evidence = min(fit.evidence_against_settling, fit.evidence_against_two_rises)
    if (
        (evidence < SUSPECT_EVIDENCE and not persistent)
        or end - start < SUSPECT_SPAN_STEPS
        or grown < least_growth_bytes(float(sizes[-1]), fit.misfit)
    ):
        return None

    span = end - start
    covered = history.scales[scale].cut(-max(3, int(span / spacing) + 1))
    past_positions, past = _read_past(history, scale, curve, start - 3 * span, start)
    warm = past[past_positions > began + WARM_UP_STEPS]
    if len(warm) and sizes[-1] - np.sort(warm)[-1 - len(warm) // 10] < 0.3 * grown:
        # Memory has been about this high before: a long tooth, a refill or a wander.
        return None
    toothed = history.scales[scale].measure_garbage(curve.measure) > 0
    if toothed and curve.statistic == MEAN and scale < TOOTHLESS_SCALE:
        # The teeth have been taken out, and the window may be too short to hold three of them.
        envelope_rises = grown, grown
    else:
        envelope_rises = _measure_envelope_rises(covered, curve.measure)
    if max(envelope_rises) < grown / 4 or (
        curve.statistic != HIGH and min(envelope_rises) < grown / 3
    ):
        # Buckets beat against a sawtooth of about their own length. Its extremes do not move.
        return None

    recent = past_positions > start - span
    earlier = _measure_usual_slope(past_positions[recent], past[recent], least_steps=0.3 * span)
    pace = None if earlier is None else earlier / rate
    gentle = rate < GENTLE_SHARE_PER_STEP * sizes[-1]
    # An old run has had many chances to draw a short rise by luck.
    luck = 5 * math.log(max((end - began) / (8 * span), 1))
    # A few record batches can pass for a ragged rise of any length, and a slow rise is no hurry.
    # Sparse points have less evidence to give.
    leisure = math.log(max(span / UNHURRIED_SPAN_STEPS, 1))
    stride = spacing / (BUCKET_POINTS * MERGED**scale)
    against_rises = _demand_against_rises(fit, curve, span) + leisure * (1 if stride > 3 else 8)
    against_settling = _demand_against_settling(fit, pace, gentle, start - began, span)
    strength = min(
        fit.evidence_against_two_rises / (against_rises + luck),
        fit.evidence_against_settling / (against_settling + luck),
    )
    if (
        persistent
        and min(envelope_rises) > grown / 3
        and (pace or 0) < SLOWING_PACE
        and fit.evidence_against_two_rises >= luck + 8 * leisure - 2
    ):
        strength = max(strength, 1)
    least_span = _choose_least_span(covered, curve, grown, stride) - spacing
    if strength < HASTY_STRENGTH and toothed:
        least_span = max(least_span, DOUBTFUL_TOOTHED_SPAN_STEPS)
    elif strength < HASTY_STRENGTH and not (gentle or fit.stairs):
        least_span = max(least_span, DOUBTFUL_STEEP_SPAN_STEPS)
    return Rise(
        curve=curve,
        scale=scale,
        began=began,
        start=start,
        end=end,
        bytes_per_step=rate,
        rate_error_share=fit.rate_error_share,
        misfit=fit.misfit,
        stairs=fit.stairs,
        strength=strength,
        ripe=span >= least_span and end - began + spacing >= LEAST_AGE_STEPS,
        slowing=(pace or 0) > 1,
    )


def _is_persistent(fit: Fit, sizes: Floats, span: float, width: int) -> bool:
    """A real leak often comes in surges that fit no shape well, but each part tops the last."""
    if (
        span < PERSISTENT_SPAN_STEPS * min(width, 2)
        or fit.misfit > 0.08
        or min(fit.evidence_against_settling, fit.evidence_against_two_rises) < -2
    ):
        return False
    parts = np.array_split(sizes[int(fit.onset) :], 6)
    rises = np.diff([np.sort(part)[len(part) // 2] for part in parts])
    return bool(rises.min() > 0.2 * rises.mean() and rises[-1] > 0.6 * rises.mean())


def _choose_least_span(covered: Buckets, curve: Curve, grown: float, stride: float) -> float:
    if stride >= SPARSE_STRIDE_STEPS:
        return min(SPARSE_SPAN_POINTS * stride, SPARSE_SPAN_STEPS)
    means = covered.sizes[MEAN + curve.measure].astype(np.float64)
    if curve.statistic == HIGH and fit_slope(np.arange(len(means)) / len(means), means) < grown / 4:
        depth = float(np.median(means - covered.sizes[LOW + curve.measure]))
        return LEAST_SPIKE_SPAN_STEPS if grown > 3 * depth else math.inf
    toothed = curve.width > 1 or (means[:-1] - means[1:]).max() > grown / 5
    return LEAST_TOOTHED_SPAN_STEPS if toothed else LEAST_SPAN_STEPS


def _demand_against_rises(fit: Fit, curve: Curve, span: float) -> float:
    if fit.stairs == 3:
        return EVIDENCE_FOR_THREE_STAIRS if span <= THREE_STAIRS_SPAN_STEPS else math.inf
    demand = EVIDENCE_FOR_MANY_STAIRS if fit.stairs else EVIDENCE_AGAINST_TWO_RISES
    # The extremes of noise drift in runs, and the wider the envelope, the longer the runs.
    return demand + 2.5 * math.log2(curve.width) + (curve.statistic == HIGH)


def _demand_against_settling(
    fit: Fit, pace: float | None, gentle: bool, age: float, span: float
) -> float:
    """`pace` is the slope before the rise, as a share of its own. The rise began at `age` steps."""
    if pace is not None and pace > (
        CARRYING_ON_PACE if span < PERSISTENT_SPAN_STEPS else SLOWING_PACE
    ):
        demand = EVIDENCE_AFTER_WARM_UP if age <= WARM_UP_STEPS else EVIDENCE_WHEN_CARRYING_ON
    else:
        demand = EVIDENCE_WHEN_GENTLE if gentle else EVIDENCE_AGAINST_SETTLING
    # Stairs can be placed to follow a bend.
    return demand + (2 if fit.stairs else 0)


def _measure_envelope_rises(buckets: Buckets, measure: int) -> tuple[float, float]:
    """How far the floor and the ceiling rose, from the first third to the last."""
    third = len(buckets) // 3
    lows, highs = buckets.sizes[LOW + measure], buckets.sizes[HIGH + measure]
    floor = lows[-third:].min() - lows[:third].min()
    return float(floor), float(highs[-third:].max() - highs[:third].max())


def _read_past(
    history: History, scale: int, curve: Curve, since: float, until: float
) -> tuple[Floats, Floats]:
    reaching = max(scale, history.find_scale(since))
    positions, sizes = curve.coarsen(reaching - scale).read(history.scales[reaching])
    inside = (positions >= since) & (positions <= until)
    return positions[inside], sizes[inside]


def _measure_usual_slope(positions: Floats, sizes: Floats, least_steps: float) -> float | None:
    """A median of short slopes, which one rise in level does not move."""
    if len(sizes) < 3 or positions[-1] - positions[0] < least_steps:
        return None
    lag = max(1, len(sizes) // 5)
    slopes = np.sort((sizes[lag:] - sizes[:-lag]) / (positions[lag:] - positions[:-lag] + 1e-9))
    return float(slopes[len(slopes) // 2] + slopes[(len(slopes) - 1) // 2]) / 2
