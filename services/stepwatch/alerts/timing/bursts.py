"""The time that a step takes, with waits that come in steady bursts and without rare pauses.

A median misses a loader that stalls every eighth step, and a mean counts every checkpoint.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from operator import sub

from stepwatch.alerts.timing.blocks import BLOCK_STEPS

_LONGEST_PERIOD = 32
_RECENT_BLOCKS = 5
# As many as the longest period puts into the recent blocks.
_FEWEST_BURSTS = 3
# Bursts that add less than this to a step change no finding.
_LEAST_SHARE = 0.15
_LEAST_MS = 0.2


def find_steady_ms(times_ms: Sequence[float], longest_period: int) -> float:
    """The mean of the quickest stretch, so a long time counts only if every stretch has one.

    Some length of stretch is a multiple of any period up to the longest, and gives its exact mean.
    """
    sums = list(accumulate(times_ms, initial=0.0))
    longest = min(longest_period, len(times_ms))
    lengths = range(longest // 2 + 1, longest + 1)
    return float(max(min(map(sub, sums[length:], sums)) / length for length in lengths))


def find_level_ms(times_ms: Sequence[float], beside_ms: float) -> tuple[float, bool]:
    """The median, or the level between bursts if there are any, and whether there are.

    `beside_ms` is the rest of a step's time, beside which bursts may be too small to count.
    """
    ordered, count = sorted(times_ms), len(times_ms)
    low_ms = ordered[count // 4]
    if sum(ordered) / count > low_ms + (low_ms + beside_ms) * _LEAST_SHARE + _LEAST_MS:
        return low_ms, True
    return (ordered[(count - 1) // 2] + ordered[count // 2]) / 2, False


@dataclass(slots=True)
class Bursts:
    """What each of the last 100 steps took over its block's level. None is a block of zeros."""

    blocks: "list[array[float] | None]" = field(default_factory=lambda: [None] * _RECENT_BLOCKS)

    def add(self, times_ms: Sequence[float], beside_ms: float = 0.0) -> float:
        """Returns the block's level."""
        level_ms, has_bursts = find_level_ms(times_ms, beside_ms)
        excess = (
            array("f", [ms - level_ms if ms > level_ms else 0 for ms in times_ms])
            if has_bursts
            else None
        )
        self.blocks = [*self.blocks[1:], excess]
        return level_ms

    def are_absent(self) -> bool:
        return not any(self.blocks)

    def find_certain_ms(self) -> float:
        """What they add to a step throughout. Irregular bursts add more."""
        times_ms = self._list_recurring()
        return find_steady_ms(times_ms, _LONGEST_PERIOD) if times_ms else 0.0

    def find_mean_ms(self) -> float:
        """What they add to a step on average, but for the two longest, which may be pauses."""
        if not (times_ms := sorted(self._list_recurring())):
            return 0.0
        capped_ms = sum(times_ms[:-_FEWEST_BURSTS]) + _FEWEST_BURSTS * times_ms[-_FEWEST_BURSTS]
        return capped_ms / len(times_ms)

    def find_size_ms(self) -> float:
        """Of one burst that recurs."""
        return sorted(times_ms)[-_FEWEST_BURSTS] if (times_ms := self._list_recurring()) else 0.0

    def find_latest_ms(self) -> float:
        """The longest in the latest block, be it a burst or a pause."""
        return max(self.blocks[-1] or [0.0])

    def _list_recurring(self) -> list[float]:
        if self.blocks.count(None) > _RECENT_BLOCKS - _FEWEST_BURSTS:
            return []
        return list(chain.from_iterable(block or [0.0] * BLOCK_STEPS for block in self.blocks))
