"""Telling a training loop's pauses, such as checkpoints, from the waiting that is part of its pace.

Both are steps that took long, with the gap before them. Waiting comes back every few steps, as a
loader with N workers stalls at every Nth. It is rarer only where the steps queue work for a device,
as JAX's do, and those steps give themselves away by taking almost no time.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

# A time is usual if a worker took as long three times, and once more for every 40 of its steps.
_FEWEST_REPEATS = 3
_STEPS_PER_REPEAT = 40
# A pause is this many times the longest usual time, and longer than a scheduler's delay.
_PAUSE_RATIO = 3
_SHORTEST_PAUSE_MS = 20
# A loop queues its work if this share of its steps take under this share of the mean time.
_QUEUED_SHARE = 0.1
# Waiting comes in bursts if steps of this many times the mean take this share of all the time.
_BURST_RATIO = 2
_BURST_SHARE = 0.1


@dataclass(frozen=True)
class Timings:
    """An entry is one step, or the means of `steps` like steps in one stretch of a long run.

    They are in the order of worker and then of time.
    """

    worker: NDArray[np.float64]
    at_micros: NDArray[np.float64]
    steps: NDArray[np.float64]
    step_ms: NDArray[np.float64]
    gap_ms: NDArray[np.float64]
    # NaN where it was not measured.
    sync_wait_ms: NDArray[np.float64]

    @property
    def whole_ms(self) -> NDArray[np.float64]:
        return self.step_ms + self.gap_ms

    def mean(self, values: NDArray[np.float64]) -> float:
        return float(np.average(values, weights=self.steps))

    def where(self, chosen: NDArray[np.bool_]) -> Self:
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def split_by_worker(self) -> list[NDArray[np.intp]]:
        return np.split(np.arange(len(self.worker)), np.flatnonzero(np.diff(self.worker)) + 1)


@dataclass(frozen=True)
class Pauses:
    """Over all workers."""

    count: int
    total_ms: float
    # A step that took longer than this, with its gap, had a pause.
    over_ms: float
    queues_work: bool


def remove_pauses(timings: Timings, workers: int) -> tuple[Timings, Pauses]:
    """`timings` is not empty, and neither is what remains."""
    whole, steps, mean = timings.whole_ms, timings.steps, timings.mean(timings.whole_ms)
    repeats = _FEWEST_REPEATS * workers
    rank = min(repeats + steps.sum() / _STEPS_PER_REPEAT, steps.sum() / 2)
    usual = _nth_longest(timings, rank)
    queues_work = bool(steps[whole < _QUEUED_SHARE * mean].sum() >= _QUEUED_SHARE * steps.sum())
    if queues_work and usual < _PAUSE_RATIO * mean:
        # No frequent wait accounts for the queued work, so the rare ones do.
        rare = timings.where(whole > _PAUSE_RATIO * max(usual, mean))
        queues_work = bool(rare.steps.sum() >= repeats)
        if queues_work:
            usual = _nth_longest(rare, rare.steps.sum() / 2)
    over_ms = max(_PAUSE_RATIO * usual, _SHORTEST_PAUSE_MS)
    paused = whole > over_ms
    if queues_work:
        paused &= whole > _PAUSE_RATIO * _find_neighbouring_waits(timings, usual / _PAUSE_RATIO)
        # A pause begins by waiting for the queue, and that part belongs to the steps.
        kept = np.where(paused, usual / np.maximum(whole, over_ms), 1)
        steady = replace(
            timings,
            step_ms=timings.step_ms * kept,
            gap_ms=timings.gap_ms * kept,
            sync_wait_ms=timings.sync_wait_ms * kept,
        )
    else:
        steady = timings.where(~paused)
        usual = steady.mean(steady.whole_ms)
    total_ms = float(((whole - usual) * steps)[paused].sum())
    return steady, Pauses(int(steps[paused].sum()), total_ms, over_ms, queues_work)


def _find_neighbouring_waits(timings: Timings, least_ms: float) -> NDArray[np.float64]:
    """The longer of the waits before and after each. Long ones in a row are a slower device."""
    whole = timings.whole_ms
    neighbours = np.zeros(len(whole))
    for own in timings.split_by_worker() if timings.steps.max() == 1 else ():
        waits = own[whole[own] > least_ms]
        padded = np.pad(whole[waits], 1)
        neighbours[waits] = np.maximum(padded[:-2], padded[2:])
    return neighbours


def gather_cycles(timings: Timings) -> Timings:
    """Where waiting comes in regular bursts, give each step the time of the burst that follows it.

    Part of a cycle has too many bursts or too few for its steps, so a worker's steps up to its
    first burst and after its last are dropped.
    """
    whole = timings.whole_ms
    is_burst = whole > _BURST_RATIO * timings.mean(whole)
    if timings.steps.max() > 1 or whole[is_burst].sum() < _BURST_SHARE * whole.sum():
        return timings
    at_micros, kept = timings.at_micros.copy(), np.ones(len(whole), bool)
    for own in timings.split_by_worker():
        bursts = own[is_burst[own]]
        if len(bursts) < 2:
            continue
        lengths = np.diff(bursts)
        if max(bursts[0] - own[0], own[-1] - bursts[-1]) > 1.5 * np.median(lengths):
            continue
        kept[own] = (own > bursts[0]) & (own <= bursts[-1])
        at_micros[own[kept[own]]] = np.repeat(at_micros[bursts[1:]], lengths)
    return replace(timings, at_micros=at_micros).where(kept)


def _nth_longest(timings: Timings, rank: float) -> float:
    whole = timings.whole_ms
    order = np.argsort(-whole)
    return float(whole[order[np.searchsorted(np.cumsum(timings.steps[order]), rank, "right")]])
