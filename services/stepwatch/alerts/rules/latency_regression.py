"""`latency_regression`: a worker's steps, with the gaps between them, against its own past."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse
from statistics import median
from typing import NamedTuple

from stepwatch.alerts.contract import (
    DURATION,
    GAP,
    SYNC_WAIT,
    Batch,
    Context,
    Finding,
    Key,
    Rule,
    RuleState,
    Series,
)
from stepwatch.alerts.timing.blocks import BLOCK_STEPS, Block, cut_blocks
from stepwatch.alerts.timing.bursts import Bursts
from stepwatch.alerts.timing.slowness import Slowness, exceeds

_LEARNING_BLOCKS = 5
_RECENT_BLOCKS = 100
# A gradual slowdown takes the recent past along, so periods of this length are compared too.
_PERIOD_BLOCKS = 25
# Longer bursts take this long to become certain, and must not be learnt in the meantime.
_BURST_DELAY_BLOCKS = 5


class Time(NamedTuple):
    """Of one step. The whole includes the gap."""

    whole_ms: float
    gap_ms: float

    def plus(self, other: "Time") -> "Time":
        if other is _NO_TIME:
            return self
        return Time(self.whole_ms + other.whole_ms, self.gap_ms + other.gap_ms)


_NO_TIME, _ENDLESS = Time(0.0, 0.0), Time(math.inf, 0.0)


def _find_slow_end(times_ms: Sequence[float]) -> float:
    """Not the median: a warm-up, or a busy machine's swings, would then look slow."""
    return sorted(times_ms)[len(times_ms) * 9 // 10]


@dataclass(slots=True)
class Usual:
    """What a series' steps usually take. It learns nothing while they are slow."""

    recent_ms: "array[float]" = field(default_factory=lambda: array("f"))
    recent_gaps_ms: "array[float]" = field(default_factory=lambda: array("f"))
    longest_waits_ms: "array[float]" = field(default_factory=lambda: array("f"))
    delayed_bursts: list[Time] = field(default_factory=list)
    blocks: int = 0
    best_period: Time = _ENDLESS
    has_crept: bool = False
    is_cyclic: bool = False

    def learn(self, level: Time, bursts: Time, longest_wait_ms: float, ratio: float) -> None:
        self.longest_waits_ms.append(longest_wait_ms)
        del self.longest_waits_ms[:-_RECENT_BLOCKS]
        earlier = self.delayed_bursts[-_BURST_DELAY_BLOCKS:]
        self.delayed_bursts = [*earlier, bursts] if self.blocks >= _LEARNING_BLOCKS else [bursts]
        whole_ms, gap_ms = level.plus(self.delayed_bursts[0])
        self.recent_ms.append(whole_ms)
        self.recent_gaps_ms.append(gap_ms)
        del self.recent_ms[:-_RECENT_BLOCKS], self.recent_gaps_ms[:-_RECENT_BLOCKS]
        self.blocks += 1
        if self.blocks % _PERIOD_BLOCKS == 0:
            period_ms = median(self.recent_ms[-_PERIOD_BLOCKS:])
            self.has_crept = not self.is_cyclic and period_ms > self.best_period.whole_ms * ratio
            self.best_period = min(self.best_period, self._find_slow_block(_PERIOD_BLOCKS))

    def forget_onset(self) -> None:
        """Of the bursts that turned out to be a slowdown."""
        del self.delayed_bursts[1:], self.longest_waits_ms[self._count_settled() :]

    def has_waited(self, about_ms: float) -> bool:
        settled = self.longest_waits_ms[: self._count_settled()]
        return any(about_ms * 0.75 < ms < about_ms * 3 for ms in settled)

    def _count_settled(self) -> int:
        return max(len(self.longest_waits_ms) - _BURST_DELAY_BLOCKS, _LEARNING_BLOCKS)

    def find_time(self) -> Time:
        return self.best_period if self.has_crept else self._find_slow_block(_RECENT_BLOCKS)

    def _find_slow_block(self, among_last: int) -> Time:
        times_ms = self.recent_ms[-among_last:]
        whole_ms = _find_slow_end(times_ms)
        return Time(whole_ms, self.recent_gaps_ms[times_ms.index(whole_ms) - len(times_ms)])


@dataclass(slots=True)
class Latency:
    """One series. It has no `Bursts` until a block has gaps."""

    slowness: Slowness
    unfinished: "array[float]" = field(default_factory=lambda: array("d"))
    usual: Usual = field(default_factory=Usual)
    bursts: tuple[Bursts, Bursts] | None = None
    has_gaps: bool = False
    has_bursts: bool = False

    def add(self, block: Block, counts_gaps: bool) -> Time:
        """Returns the block's time without bursts."""
        durations, gaps = block.get_column(DURATION), block.get_column(GAP)
        unknown = sum(map(math.isnan, gaps)) if math.isnan(sum(gaps)) else 0
        self.has_gaps = counts_gaps and unknown < len(gaps) / 2
        if not self.has_gaps:
            self.has_bursts = False
            return Time(median(durations), 0.0)
        if self.bursts is None:
            # Whatever was learnt before leaves out the gaps.
            self.bursts, self.usual = (Bursts(), Bursts()), Usual()
        in_steps, in_gaps = self.bursts
        gaps = [0.0 if math.isnan(ms) else ms for ms in gaps] if unknown else gaps
        step_ms = in_steps.add(durations)
        gap_ms = in_gaps.add(gaps, beside_ms=step_ms)
        self.has_bursts = not (in_steps.are_absent() and in_gaps.are_absent())
        return Time(step_ms + gap_ms, gap_ms)

    def find_bursts(self, only_certain: bool) -> Time:
        if not (self.bursts and self.has_bursts):
            return _NO_TIME
        find_ms = Bursts.find_certain_ms if only_certain else Bursts.find_mean_ms
        step_ms, gap_ms = map(find_ms, self.bursts)
        return Time(step_ms + gap_ms, gap_ms)

    def learn(self, level: Time, ratio: float) -> None:
        longest_ms = (
            max(map(Bursts.find_latest_ms, self.bursts)) if self.bursts and self.has_bursts else 0.0
        )
        self.usual.learn(level, self.find_bursts(only_certain=False), longest_ms, ratio)

    def may_be_chance(self, time: Time, usual: Time, ratio: float) -> bool:
        """Stalls that come at random, as they always have, will at times fill a few blocks."""
        size_ms = max(map(Bursts.find_size_ms, self.bursts or ()), default=0.0)
        one_a_block_ms = size_ms / BLOCK_STEPS
        return self.usual.has_waited(size_ms) and not exceeds(
            time.whole_ms, usual.whole_ms + one_a_block_ms, ratio
        )


class LatencyRegression(Rule):
    name = "latency_regression"

    def feed(self, batch: Batch, state: RuleState, context: Context) -> Iterator[Finding]:
        def get_unfinished(series: Series) -> "array[float]":
            latency: Latency | None = state.get(series)
            if latency is None:
                key = Key(*series[:5], self.name)
                latency = state[series] = Latency(Slowness.resume(key, context))
            return latency.unfinished

        for series, block in cut_blocks(batch.durations, get_unfinished):
            key, latency = Key(*series[:5], self.name), state[series]
            ratio = context.settings_for(key.job).latency_regression.ratio
            # Between two inferences, a worker may only be waiting for a request.
            level = latency.add(block, counts_gaps=series.phase == "train")
            if batch.is_history:
                alert = context.alerts.get(key)
                is_usual = alert is None or block.seconds < alert.pending_at.timestamp()
            elif latency.usual.blocks >= _LEARNING_BLOCKS:
                yield from _compare(key, latency, block, level, ratio, context)
                is_usual = latency.slowness.state == "quiet"
            else:
                is_usual = True
            if is_usual:
                latency.learn(level, ratio)


def _compare(
    key: Key, latency: Latency, block: Block, level: Time, ratio: float, context: Context
) -> Iterator[Finding]:
    slowness, usual = latency.slowness, latency.usual
    time, usual_time = level.plus(latency.find_bursts(only_certain=True)), usual.find_time()
    was_firing = slowness.state == "firing"
    is_slow = exceeds(time.whole_ms, usual_time.whole_ms, slowness.adjust(ratio))
    if is_slow and not was_firing and not exceeds(level.whole_ms, usual_time.whole_ms, ratio):
        is_slow = not latency.may_be_chance(time, usual_time, ratio)
    slowness.add(is_slow, block.first_step)
    describe = partial(_describe, latency, block, time, usual_time)
    yield from slowness.report(key, block.seconds, block.last_step, context, describe)
    if slowness.state == "firing" and not was_firing:
        usual.forget_onset()
    elif was_firing and slowness.state == "quiet" and usual.has_crept:
        # It came back by itself, as with batches sorted by length, and may do so again.
        usual.is_cyclic, usual.has_crept = True, False


def _describe(latency: Latency, block: Block, time: Time, usual: Time, since: str) -> str:
    when = "earlier in the run" if latency.usual.has_crept else "before"
    taken = f"have taken {time.whole_ms:,.1f} ms{since}, against {usual.whole_ms:,.1f} ms {when}."
    if not latency.has_gaps:
        return f"Steps {taken}"
    steps = f"from {usual.whole_ms - usual.gap_ms:,.1f} to {time.whole_ms - time.gap_ms:,.1f} ms"
    gaps = f"from {usual.gap_ms:,.1f} to {time.gap_ms:,.1f} ms"
    added_ms, in_gaps_ms = time.whole_ms - usual.whole_ms, time.gap_ms - usual.gap_ms
    if in_gaps_ms > added_ms * 0.75:
        where = f"between the steps, as when a loop waits for data: gaps grew {gaps}"
    elif in_gaps_ms < added_ms * 0.25:
        where = f"into the steps, which grew {steps}"
    else:
        where = f"both into the steps, which grew {steps}, and between them, {gaps}"
    summary = f"A step and its gap {taken} The time went {where}."
    waited_ms = sum(filterfalse(math.isnan, block.get_column(SYNC_WAIT))) / BLOCK_STEPS
    if waited_ms > added_ms / 2:
        summary += f" A step waits {waited_ms:,.1f} ms for other ranks."
    return summary
