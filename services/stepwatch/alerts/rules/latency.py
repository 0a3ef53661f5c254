"""`latency_regression` and `straggler`, on the medians of blocks of untraced steps."""

from datetime import datetime
from statistics import median
from typing import NamedTuple

import numpy as np

from stepwatch.alerts.findings import Finding, Key, Points, Slack, State, as_step, as_time

_BLOCK_STEPS = 20
_CONFIRMING_BLOCKS = 3
_LEARNING_BLOCKS = 5
_USUAL_BLOCKS = 100
# Below this, a difference is the scheduler's noise.
_LEAST_MS = 2.0


class Block(NamedTuple):
    seconds: float
    first_step: int | None
    last_step: int | None
    median_ms: float


class Blocks:
    def __init__(self) -> None:
        self._waiting: list[float] = []
        self._first_step = 0.0

    def add(self, points: Points) -> list[Block]:
        known = (~np.isnan(points.values)).nonzero()[0]
        times, blocks, start = points.values[known].tolist(), [], 0
        while start < len(times):
            if not self._waiting:
                self._first_step = points.steps[known[start]]
            stop = start + _BLOCK_STEPS - len(self._waiting)
            self._waiting += times[start:stop]
            if len(self._waiting) == _BLOCK_STEPS:
                last = known[stop - 1]
                steps = as_step(self._first_step), as_step(points.steps[last])
                blocks.append(Block(points.seconds[last], *steps, median(self._waiting)))
                self._waiting = []
            start = stop
        return blocks

    def measure_slack(self) -> Slack:
        missing = _BLOCK_STEPS - len(self._waiting)
        return Slack(points=missing, late_points=missing)


class _Slowness:
    """Pending at one slow block, firing at three in a row, and quiet after three that are not."""

    def __init__(self, key: Key, ratio: float, firing: bool) -> None:
        self._key, self._ratio = key, ratio
        self.state: State = "firing" if firing else "quiet"
        self._streak = 0
        self._onset_step: int | None = None
        # An episode may have been pending before a restart.
        self._announced = False

    def judge(self, block: Block, usual_ms: float, against: str) -> list[Finding]:
        before = self.state
        ratio = (1 + self._ratio) / 2 if before == "firing" else self._ratio
        slow = block.median_ms > max(usual_ms * ratio, usual_ms + _LEAST_MS)
        self._streak = self._streak + 1 if slow != (before == "firing") else 0
        if self._streak >= _CONFIRMING_BLOCKS:
            self.state, self._streak = "firing" if slow else "quiet", 0
        elif before != "firing":
            self.state = "pending" if slow else "quiet"
        if before == "quiet":
            self._onset_step = block.first_step
        if self.state == before and (self._announced or before == "firing"):
            return []
        self._announced = True
        summary = (
            f"Steps have taken {block.median_ms:,.1f} ms since step {self._onset_step}, "
            f"against {usual_ms:,.1f} ms {against}."
        )
        figures = {"onset_step": self._onset_step}
        return [Finding(self._key, self.state, block.seconds, block.last_step, summary, figures)]


class LatencyWatch:
    """Against the series' own recent past, which stands still while it is slow."""

    def __init__(self, key: Key, ratio: float, firing: bool, slow_since: float) -> None:
        self._blocks = Blocks()
        self._usual = np.empty(0)
        self._slowness = _Slowness(key, ratio, firing)
        self._slow_since = slow_since

    def prime(self, points: Points) -> None:
        blocks = self._blocks.add(points)
        self._learn([b.median_ms for b in blocks if b.seconds < self._slow_since])

    def feed(self, points: Points) -> list[Finding]:
        findings = []
        for block in self._blocks.add(points):
            if len(self._usual) >= _LEARNING_BLOCKS:
                # Not the median: a warm-up, or a busy machine's swings, would then look slow.
                slow_end_ms = np.sort(self._usual).item(len(self._usual) * 9 // 10)
                findings += self._slowness.judge(block, slow_end_ms, "before")
            if self._slowness.state == "quiet" or len(self._usual) < _LEARNING_BLOCKS:
                self._learn([block.median_ms])
        return findings

    def _learn(self, medians_ms: list[float]) -> None:
        self._usual = np.concatenate((self._usual, medians_ms))[-_USUAL_BLOCKS:].copy()

    def measure_slack(self) -> Slack:
        return self._blocks.measure_slack()


class Peers:
    """The workers of one run and phase. Give it their blocks in time order."""

    def __init__(self, ratio: float) -> None:
        self._ratio = ratio
        self._latest: dict[Key, float] = {}
        self._slowness: dict[Key, _Slowness] = {}
        self._typical_ms = 0.0
        self._blocks_until_update = 0

    def judge(self, key: Key, block: Block, fired_at: datetime | None) -> list[Finding]:
        """`fired_at` is that of the worker's open alert."""
        self._latest[key] = block.median_ms
        if len(self._latest) < 2:
            return []
        if key not in self._slowness:
            self._slowness[key] = _Slowness(key, self._ratio, fired_at is not None)
        if fired_at is not None and fired_at == as_time(block.seconds):
            # A replay may meet the workers in another order. What fired has to resolve even so.
            self._slowness[key] = _Slowness(key, self._ratio, firing=True)
            return []
        return self._slowness[key].judge(block, self._others_ms(key), "on the other workers")

    def forget(self, key: Key) -> None:
        self._latest.pop(key, None)
        self._slowness.pop(key, None)

    def _others_ms(self, key: Key) -> float:
        if len(self._latest) <= 32:
            return median(ms for other, ms in self._latest.items() if other != key)
        # Among many, one worker hardly moves the median, and one for each would be quadratic.
        self._blocks_until_update -= 1
        if self._blocks_until_update < 0:
            self._typical_ms = median(self._latest.values())
            self._blocks_until_update = len(self._latest) // 4
        return self._typical_ms
