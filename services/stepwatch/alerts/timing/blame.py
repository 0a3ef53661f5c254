"""Whether a worker holds up the others, or only waits for one that does.

In a synchronous job every rank has the same step plus gap. A rank with long steps and short gaps
computes slowly if ranks meet between steps, but waits for another's loader if they meet within
them. So a difference in steps or gaps blames nobody by itself. It takes one of these as well:

- The others' measured wait for gradients is longer than this worker's.
- Ranks end their steps together but this one starts late, or they start together but it ends late.
  A clock that is off spoils both, and nobody is blamed.
- The worker falls behind, which no rank of a synchronous job can.
"""

import math
from bisect import bisect_left
from collections.abc import Collection
from functools import cached_property
from itertools import filterfalse
from typing import NamedTuple

from stepwatch.alerts.timing.slowness import LEAST_MS, exceeds
from stepwatch.alerts.timing.stretch import Stretch, Times


class Comparison(NamedTuple):
    own_ms: float
    others_ms: float

    @property
    def excess_ms(self) -> float:
        return self.own_ms - self.others_ms


class Blame(NamedTuple):
    """Where the worker is slow. `steps` leaves out the wait for other ranks, if that is known."""

    steps: Comparison | None
    gaps: Comparison | None
    is_waited_for: bool


class Peers:
    """Some workers' stretches, with the medians of all but any one of them."""

    def __init__(self, stretches: Collection[Stretch]) -> None:
        self._stretches = stretches
        columns = zip(*(stretch.times for stretch in stretches), strict=True)
        self._columns: list[list[float]] = [
            sorted(filterfalse(math.isnan, column)) for column in columns
        ]
        self._by_steps: dict[tuple[int | None, int | None], Peers] = {}

    def __len__(self) -> int:
        return len(self._stretches)

    def find_others(self, own: Stretch) -> Times:
        return Times._make(map(_find_median_without, self._columns, own.times))

    def find_others_in_same_steps(self, own: Stretch) -> Times:
        if (steps := own.get_steps()) not in self._by_steps:
            self._by_steps[steps] = Peers([s for s in self._stretches if s.get_steps() == steps])
        return self._by_steps[steps].find_others(own)

    def get_upper_step_ms(self) -> float:
        """A step time that no more than a third of the workers exceed."""
        return self._columns[0][-1 - len(self) // 3]

    def could_differ(self, own: Stretch, ratio: float) -> bool:
        """A quick test that clears most workers, by comparing with the best of each figure."""
        steps, gaps, waits, *_ = self._columns
        most_ms, least_ms = own.times.step_ms, steps[0]
        if not math.isnan(own.times.gap_ms):
            most_ms += own.times.gap_ms - gaps[0]
        if not math.isnan(own.times.sync_wait_ms):
            least_ms -= waits[-1] - own.times.sync_wait_ms
        return exceeds(most_ms, least_ms, ratio)

    @cached_property
    def latest_to_start(self) -> Times:
        """Those of the worker with the longest gaps."""
        return max((s.times for s in self._stretches), key=lambda times: _or_zero(times.gap_ms))


def blame_trainer(own: Stretch, peers: Peers, ratio: float) -> Blame | None:
    others = peers.find_others(own)
    if blame := _blame_by_sync_wait(own.times, others, peers, ratio):
        return blame
    if falls_behind(own.times, others, ratio):
        return blame_by_own_times(own.times, others, ratio)
    if math.isnan(own.times.gap_ms + others.gap_ms):
        return _blame_without_gaps(own, peers, ratio)
    return _blame_by_clocks(own, peers, ratio)


def blame_server(own: Stretch, peers: Peers, ratio: float) -> Blame | None:
    """Its gaps are idle time. Ranks that evaluate together may still wait for each other."""
    steps = Comparison(own.times.step_ms, peers.find_others(own).step_ms)
    if not exceeds(*steps, ratio):
        return None
    _, late_end_ms = _find_lateness(own, peers)
    if _is_together(late_end_ms, steps.excess_ms):
        return None
    return Blame(steps, None, is_waited_for=False)


def falls_behind(own: Times, others: Times, ratio: float) -> bool:
    return exceeds(own.pace_ms, others.pace_ms, (1 + ratio) / 2)


def blame_by_own_times(own: Times, others: Times, ratio: float) -> Blame | None:
    """For a worker that runs at its own pace."""
    steps, gaps = Comparison(own.step_ms, others.step_ms), Comparison(own.gap_ms, others.gap_ms)
    if math.isnan(gaps.excess_ms):
        gaps = Comparison(0, 0)
    if not exceeds(steps.own_ms + gaps.own_ms, steps.others_ms + gaps.others_ms, ratio):
        return None
    return _locate(steps, gaps, is_waited_for=False)


def _blame_without_gaps(own: Stretch, peers: Peers, ratio: float) -> Blame | None:
    """Steps that overlap, or of which few were recorded. Only a small minority can be blamed."""
    steps = Comparison(own.times.step_ms, peers.find_others(own).step_ms)
    if len(peers) > 2 and exceeds(own.times.step_ms, peers.get_upper_step_ms(), ratio):
        return Blame(steps, None, is_waited_for=False)
    return None


def _blame_by_sync_wait(own: Times, others: Times, peers: Peers, ratio: float) -> Blame | None:
    work = Comparison(own.step_ms - own.sync_wait_ms, others.step_ms - others.sync_wait_ms)
    gaps = Comparison(own.gap_ms, others.gap_ms)
    excess_ms = work.excess_ms + gaps.excess_ms
    # Under long accumulation, waits are too rare to be steady, and show only in the mean.
    waited_ms = max(
        others.sync_wait_ms - own.sync_wait_ms, others.mean_sync_wait_ms - own.mean_sync_wait_ms
    )
    if not (_slows_job(own, excess_ms, ratio) and waited_ms > excess_ms / 2):
        return None
    # DDP sends buffers, such as batch norm's, before the forward pass. A rank that waits there for
    # one that started late seems to be working, and afterwards neither of the two waits.
    latest = peers.latest_to_start
    if _matters(latest.gap_ms - own.gap_ms, excess_ms) and not (
        latest.sync_wait_ms - own.sync_wait_ms > excess_ms / 2
    ):
        return None
    return _locate(work, gaps, is_waited_for=True)


def _blame_by_clocks(own: Stretch, peers: Peers, ratio: float) -> Blame | None:
    others = peers.find_others_in_same_steps(own)
    steps = Comparison(own.times.step_ms, others.step_ms)
    gaps = Comparison(own.times.gap_ms, others.gap_ms)
    late_start_ms, late_end_ms = _find_lateness(own, peers)
    if _is_together(late_end_ms, gaps.excess_ms):
        is_slow = _slows_job(own.times, min(gaps.excess_ms, -steps.excess_ms), ratio)
        return Blame(None, gaps, is_waited_for=True) if is_slow else None
    if _is_together(late_start_ms, steps.excess_ms) and late_end_ms > steps.excess_ms * 2 / 3:
        # Gaps that were derived from start times may hold steps of another phase, or idle time.
        is_slow = exceeds(*steps, ratio) and (
            not own.has_measured_gaps or _slows_job(own.times, steps.excess_ms, ratio)
        )
        return Blame(steps, None, is_waited_for=own.has_measured_gaps) if is_slow else None
    return None


def _find_lateness(own: Stretch, peers: Peers) -> tuple[float, float]:
    """How long after the others it starts the same steps, and ends them."""
    others = peers.find_others_in_same_steps(own)
    start_ms = own.times.mean_start_ms - others.mean_start_ms
    return start_ms, start_ms + own.times.mean_step_ms - others.mean_step_ms


def _is_together(late_ms: float, excess_ms: float) -> bool:
    return abs(late_ms) < excess_ms / 3


def _slows_job(own: Times, excess_ms: float, ratio: float) -> bool:
    whole_ms = own.step_ms + own.gap_ms
    return exceeds(whole_ms, whole_ms - excess_ms, ratio)


def _locate(steps: Comparison, gaps: Comparison, is_waited_for: bool) -> Blame:
    excess_ms = steps.excess_ms + gaps.excess_ms
    if not _matters(gaps.excess_ms, excess_ms):
        return Blame(steps, None, is_waited_for)
    return Blame(steps if _matters(steps.excess_ms, excess_ms) else None, gaps, is_waited_for)


def _matters(part_ms: float, excess_ms: float) -> bool:
    return part_ms > max(excess_ms / 10, LEAST_MS / 2)


def _or_zero(ms: float) -> float:
    return 0 if math.isnan(ms) else ms


def _find_median_without(ordered: list[float], own: float) -> float:
    place = len(ordered) if math.isnan(own) else bisect_left(ordered, own)
    if not (count := len(ordered) - (place < len(ordered))):
        return math.nan
    low, high = (ordered[index + (index >= place)] for index in ((count - 1) // 2, count // 2))
    return (low + high) / 2
