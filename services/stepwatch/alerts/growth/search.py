"""Decides whether a rise is a leak, from its shape and from what came before it."""

from dataclasses import dataclass

import numpy as np

from stepwatch.alerts.growth.curves import Curve, least_growth_bytes, screen
from stepwatch.alerts.growth.history import Floats, History
from stepwatch.alerts.growth.shapes import Fit, fit_shapes

WARM_UP_STEPS = 125
LEAST_AGE_STEPS = 250
LEAST_SPAN_STEPS = 175
SUSPECT_SPAN_STEPS = 100
SUSPECT_EVIDENCE = 1.0
EVIDENCE_AGAINST_TWO_RISES = 8.0
EVIDENCE_AGAINST_SETTLING = 4.0
EVIDENCE_WHEN_SLOWING = 14.0
EVIDENCE_FOR_THREE_STAIRS = 30.0


@dataclass(frozen=True, slots=True)
class Finding:
    """A rise of one curve, from `start` to `end`. It is a leak if its strength is 1 or more."""

    curve: Curve
    scale: int
    start: float
    end: float
    bytes_per_step: float
    rate_error_share: float
    misfit: float
    stairs: int
    strength: float


def search(history: History, scales: int, began: float, settled: float) -> Finding | None:
    """The strongest rise in the finest `scales` scales that starts after position `settled`."""
    findings = [
        finding
        for scale in range(scales)
        for curve, window in screen(history.scales[scale])
        if (finding := _examine(history, scale, curve, window, began)) and finding.start >= settled
    ]
    confirmed = [finding for finding in findings if finding.strength >= 1]
    if confirmed:
        return min(confirmed, key=lambda finding: finding.rate_error_share)
    return max(findings, key=lambda finding: finding.strength, default=None)


def fit_slope(positions: Floats, sizes: Floats) -> float:
    centred = positions - positions.sum() / len(positions)
    spread = float(centred @ centred)
    return float(centred @ (sizes - sizes[0])) / spread if spread else 0.0


def _examine(
    history: History, scale: int, curve: Curve, window: int, began: float
) -> Finding | None:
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
    if (
        min(fit.evidence_against_settling, fit.evidence_against_two_rises) < SUSPECT_EVIDENCE
        or end - start < SUSPECT_SPAN_STEPS
        or grown < least_growth_bytes(float(sizes[-1]))
    ):
        return None

    past_positions, past = _read_past(history, scale, curve, start - 3 * (end - start), start)
    warm = past[past_positions > began + WARM_UP_STEPS]
    if len(warm) and sizes[-1] - np.sort(warm)[-1 - len(warm) // 10] < grown / 2:
        # Memory has been about this high before: a long tooth, a refill or a wander.
        return None
    recent = past_positions > start - (end - start)
    slowing = _was_faster(past_positions[recent], past[recent], rate)
    strength = min(
        _weigh(fit, slowing, warming=start < began + WARM_UP_STEPS),
        _ripeness(end - start + spacing, LEAST_SPAN_STEPS),
        _ripeness(end - began + spacing, LEAST_AGE_STEPS),
    )
    return Finding(
        curve, scale, start, end, rate, fit.rate_error_share, fit.misfit, fit.stairs, strength
    )


def _ripeness(steps: float, needed: float) -> float:
    return np.inf if steps >= needed else steps / needed


def _weigh(fit: Fit, slowing: bool, warming: bool) -> float:
    against_rises = EVIDENCE_AGAINST_TWO_RISES
    if fit.stairs == 3:
        if warming:
            # A warm-up and two rises in level are three stairs too.
            return 0.0
        against_rises = EVIDENCE_FOR_THREE_STAIRS
    against_settling = EVIDENCE_WHEN_SLOWING if slowing else EVIDENCE_AGAINST_SETTLING
    return min(
        fit.evidence_against_two_rises / against_rises,
        fit.evidence_against_settling / against_settling,
    )


def _read_past(
    history: History, scale: int, curve: Curve, since: float, until: float
) -> tuple[Floats, Floats]:
    reaching = max(scale, history.find_scale(since))
    positions, sizes = curve.coarsen(reaching - scale).read(history.scales[reaching])
    inside = (positions >= since) & (positions <= until)
    return positions[inside], sizes[inside]


def _was_faster(positions: Floats, sizes: Floats, bytes_per_step: float) -> bool:
    """Whether the stretch before a rise was steeper, as it is on the tail of a filling cache."""
    return len(sizes) >= 3 and fit_slope(positions, sizes) > 1.15 * bytes_per_step
