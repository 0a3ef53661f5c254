"""Telling a change from noise. docs/comparing.md gives the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from statistics import NormalDist, fmean, median
from typing import Self

BLOCKS = 10
FEWEST_BLOCKS = 5
FALSE_ALARM_RATE = 0.01
# Each launch orders its ops anew, so a small tensor more or fewer is alive at every step's peak.
_REORDERING_BYTES = 1 << 20
_UNITS = {"memory": "bytes", "op_memory": "bytes", "throughput": "per_second"}


class Verdict(StrEnum):
    HIGHER = "higher"
    LOWER = "lower"
    WITHIN_NOISE = "within noise"
    UNJUDGED = "noise unknown"
    ADDED = "only in B"
    REMOVED = "only in A"


@dataclass(frozen=True)
class Estimate:
    """A figure for a run, and the same figure for each consecutive block of its steps."""

    value: float
    blocks: Sequence[float]
    count: int

    @classmethod
    def median_of(cls, values: Sequence[float], scale: float = 1.0) -> Self:
        """`values` are in the order of time."""
        count = min(BLOCKS, len(values))
        edges = [len(values) * block // count for block in range(count + 1)]
        blocks = [scale * median(values[start:end]) for start, end in pairwise(edges)]
        return cls(scale * median(values), blocks, len(values))


@dataclass(frozen=True)
class Change:
    """One figure in both runs. `a`, `b`, `change` and `noise` are in `unit`."""

    # pace, throughput, latency, worker, memory, op_time, op_memory or operation.
    section: str
    phase: str | None
    # The component of a step, the amount, the statistic, the worker, allocator, op or operation.
    name: str
    # Which steps were compared, the op's type, or what an operation's time is counted over.
    detail: str | None
    lane: str | None
    # ms, bytes or per_second.
    unit: str
    a: float | None
    b: float | None
    change: float
    change_percent: float | None
    # The largest change that chance explains; None if that cannot be judged.
    noise: float | None
    verdict: Verdict
    count_a: int
    count_b: int

    @property
    def is_worse(self) -> bool:
        return self.verdict is (Verdict.LOWER if self.section == "throughput" else Verdict.HIGHER)

    @property
    def is_better(self) -> bool:
        return self.verdict in (Verdict.HIGHER, Verdict.LOWER) and not self.is_worse


def compare_estimates(
    section: str,
    phase: str | None,
    name: str,
    a: Estimate | None,
    b: Estimate | None,
    noise: float | None,
    *,
    detail: str | None = None,
    lane: str | None = None,
) -> Change:
    change = (b.value if b else 0) - (a.value if a else 0)
    if a is None or b is None:
        verdict = Verdict.ADDED if a is None else Verdict.REMOVED
    elif noise is None:
        verdict = Verdict.UNJUDGED
    elif abs(change) <= noise:
        verdict = Verdict.WITHIN_NOISE
    else:
        verdict = Verdict.HIGHER if change > 0 else Verdict.LOWER
    return Change(
        section=section,
        phase=phase,
        name=name,
        detail=detail,
        lane=lane,
        unit=_UNITS.get(section, "ms"),
        a=a.value if a else None,
        b=b.value if b else None,
        change=change,
        change_percent=100 * change / a.value if a and b and a.value else None,
        noise=noise,
        verdict=verdict,
        count_a=a.count if a else 0,
        count_b=b.count if b else 0,
    )


def level_noise(
    a: Estimate | None, b: Estimate | None, drift: float, *, tests: int = 1, robust: bool = True
) -> float | None:
    """Welch's interval over blocks, widened for `tests` made at once, with `drift` added.

    Drift is the share by which whole runs differ, which nothing inside one run can show.
    `robust` discounts the outermost blocks, and suits only a figure that does so too.
    """
    if a is None or b is None or min(len(a.blocks), len(b.blocks)) < FEWEST_BLOCKS:
        return None
    errors = [_squared_error(side.blocks, robust) for side in (a, b)]
    total = sum(error for error, _ in errors)
    chance = 0.0
    if total > 0:
        freedom = 1 / sum((error / total) ** 2 / degrees for error, degrees in errors)
        chance = t_quantile(FALSE_ALARM_RATE / 2 / tests, freedom) * math.sqrt(total)
    return math.hypot(chance, drift * a.value)


def peak_noise(a: Estimate, b: Estimate, drift: float) -> float | None:
    """From how far neighbouring blocks' peaks differ, so that no spike or leak excuses itself."""
    if min(len(a.blocks), len(b.blocks)) < FEWEST_BLOCKS:
        return None
    jitter = max(median(abs(y - x) for x, y in pairwise(side.blocks)) for side in (a, b))
    reordering = min(_REORDERING_BYTES, a.value / 4)
    return max(math.hypot(3 * jitter, drift * a.value), reordering)


def t_quantile(tail: float, freedom: float) -> float:
    """The value that Student's t exceeds with probability `tail`, after Peizer and Pratt."""
    z = NormalDist().inv_cdf(tail)
    exponent = z**2 * (freedom - 5 / 6) / (freedom - 2 / 3 + 0.1 / freedom) ** 2
    return math.sqrt(freedom * math.expm1(exponent))


def _squared_error(blocks: Sequence[float], robust: bool) -> tuple[float, int]:
    """Of the blocks' level, with its degrees of freedom. Trimming follows Yuen."""
    trimmed = len(blocks) // 8 if robust else 0
    ordered = sorted(blocks)
    values = [min(max(value, ordered[trimmed]), ordered[-1 - trimmed]) for value in blocks]
    mean = fmean(values)
    squares = sum((value - mean) ** 2 for value in values)
    kept = len(blocks) - 2 * trimmed
    if not squares:
        return 0.0, kept - 1
    # Blocks that follow their neighbours are worth fewer independent ones, down to one.
    follows = max(0.0, sum((x - mean) * (y - mean) for x, y in pairwise(values)) / squares)
    inflation = min((1 + follows) / (1 - follows), kept)
    return squares / (kept * (kept - 1)) * inflation, kept - 1
