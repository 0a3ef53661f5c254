"""`memory_limit`: a peak is near its limit."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepwatch.alerts.contract import (
    HELD,
    LIMIT,
    PEAK,
    SECONDS,
    Batch,
    Context,
    Finding,
    Floats,
    Key,
    Rule,
    RuleState,
    as_step,
)
from stepwatch.units import format_bytes

_CALM_POINTS = 100
_CALM_SHARE = 0.95


@dataclass(slots=True)
class Calm:
    """Each time that the alert resolves, it needs twice as many, so that spikes cannot flap it."""

    points: int = 0
    needed: int = _CALM_POINTS


class MemoryLimit(Rule):
    name = "memory_limit"
    severity = "critical"

    def feed(self, batch: Batch, state: RuleState, context: Context) -> Iterator[Finding]:
        if batch.is_history:
            return
        points = batch.memory
        shares = points.find_highest(_measure_shares(points.rows))
        fractions = {
            job: context.settings_for(job).memory_limit.fraction
            for job in {series.job for series in points.series}
        }
        near = np.flatnonzero(shares >= min(fractions.values(), default=1)).tolist()
        wanted = {key[:5] for key in context.alerts} | {points.series[i][:5] for i in near}
        # A series' steps and its samples make one alert.
        parts = defaultdict(list)
        for index, series in enumerate(points.series if wanted else ()):
            # The heap is part of the host's memory, and its untouched pages count against no limit.
            if series[:5] in wanted and series.allocator != "heap":
                parts[Key(*series[:5], self.name)].append(points.get(index))
        for key, pieces in parts.items():
            rows, calm = np.concatenate(pieces), state.setdefault(key, Calm())
            rows = rows[rows[:, SECONDS].argsort(kind="stable")]
            yield from _find_crossings(key, rows, calm, fractions[key.job], key in context.alerts)


def _measure_shares(rows: Floats) -> Floats:
    limits = np.where(rows[:, LIMIT] > 0, rows[:, LIMIT], np.nan)
    return np.asarray(np.fmax(rows[:, PEAK], rows[:, HELD]) / limits)


def _find_crossings(
    key: Key, rows: Floats, calm: Calm, fraction: float, is_firing: bool
) -> Iterator[Finding]:
    for index, share in enumerate(_measure_shares(rows).tolist()):
        calm.points = calm.points + 1 if share < fraction * _CALM_SHARE else 0
        if not (calm.points >= calm.needed if is_firing else share >= fraction):
            continue
        seconds, number, *_, limit = rows[index].tolist()
        is_firing, step = not is_firing, as_step(number)
        if not is_firing:
            calm.needed *= 2
            yield Finding(key, "quiet", seconds, step)
            continue
        subject = f"{key.allocator} memory"
        if key.allocator == "pool":
            subject = "The memory that it shares with other processes (pool)"
        summary = (
            f"{subject} reached {format_bytes(share * limit)}, "
            f"{share:.0%} of its limit of {format_bytes(limit)}."
        )
        yield Finding(key, "firing", seconds, step, summary, {"onset_step": step})
