"""A block of one worker's steps, reduced to the figures by which workers are compared."""

import math
from collections.abc import Sequence
from itertools import filterfalse
from typing import NamedTuple

from stepwatch.alerts.contract import DURATION, GAP, SECONDS, STEP, SYNC_WAIT
from stepwatch.alerts.timing.blocks import Block
from stepwatch.alerts.timing.bursts import find_level_ms, find_steady_ms

# A loader with eight workers stalls every eighth step. What one rank does every tenth step, or less
# often, is more likely logging or a checkpoint, which is its job.
_LONGEST_PERIOD = 9


class Times(NamedTuple):
    """All but the last are for one step. NaN is unknown, and makes every comparison false."""

    step_ms: float
    gap_ms: float
    sync_wait_ms: float
    mean_sync_wait_ms: float
    pace_ms: float
    """From the end of one step to the end of the next, with every pause and every other phase."""
    mean_step_ms: float
    mean_start_ms: float
    """Since 1970, by the worker's clock."""


class Stretch(NamedTuple):
    first_step: int | None
    last_step: int | None
    from_seconds: float
    to_seconds: float
    last_start_seconds: float
    has_measured_gaps: bool
    times: Times

    def get_steps(self) -> tuple[int | None, int | None]:
        return self.first_step, self.last_step


def summarize(block: Block) -> Stretch:
    starts, durations = block.get_column(SECONDS), block.get_column(DURATION)
    count = len(starts)
    ends = [start + ms / 1000 for start, ms in zip(starts, durations, strict=True)]
    gaps = list(filterfalse(math.isnan, block.get_column(GAP)))
    if not (has_measured_gaps := len(gaps) > count / 2):
        gaps = _derive_gaps(starts, ends, block.get_column(STEP))
    waits = _fill_waits(block.get_column(SYNC_WAIT))
    # The outermost times are left out, since one of them may be wrong.
    ends.sort()
    pace_seconds = (ends[-2] - ends[1]) / (count - 3)
    step_ms = _find_usual_ms(durations, 0.0)
    times = Times(
        step_ms=step_ms,
        gap_ms=_find_usual_ms(gaps, step_ms) if len(gaps) > count / 2 else math.nan,
        sync_wait_ms=_find_usual_ms(waits, step_ms) if waits else math.nan,
        mean_sync_wait_ms=sum(waits) / count if waits else math.nan,
        pace_ms=pace_seconds * 1000,
        mean_step_ms=sum(durations) / count,
        mean_start_ms=sum(starts) / count * 1000,
    )
    span = ends[1] - 2 * pace_seconds, ends[-2] + pace_seconds
    steps = block.first_step, block.last_step
    return Stretch(*steps, *span, block.seconds, has_measured_gaps, times)


def _find_usual_ms(times_ms: Sequence[float], beside_ms: float) -> float:
    level_ms, has_bursts = find_level_ms(times_ms, beside_ms)
    return find_steady_ms(times_ms, _LONGEST_PERIOD) if has_bursts else level_ms


def _fill_waits(waits: list[float]) -> list[float]:
    """A step that only accumulates gradients waits for nobody. Empty if no wait was measured."""
    if not math.isnan(sum(waits)):
        return waits
    return [] if all(map(math.isnan, waits)) else [0.0 if math.isnan(ms) else ms for ms in waits]


def _derive_gaps(starts: list[float], ends: list[float], steps: list[float]) -> list[float]:
    """Between steps that follow each other. A start is rounded, so a small overlap is none."""
    pairs = zip(starts[1:], ends, steps[1:], steps, strict=False)
    return [
        max(start - end, 0) * 1000
        for start, end, step, previous in pairs
        if start - end > -0.001 and not step > previous + 1
    ]
