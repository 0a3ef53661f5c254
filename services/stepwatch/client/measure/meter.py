"""One run's memory: a reading for each step, and samples of what the steps would miss."""

import time
from collections.abc import Callable

from stepwatch.client.measure.budget import Budget
from stepwatch.client.measure.children import Children
from stepwatch.client.measure.gauge import Reading
from stepwatch.client.measure.heap import HeapSampler
from stepwatch.client.measure.peaks import Peaks
from stepwatch.client.measure.pool import Pool

# While no step ends, a higher peak is reported within a second, and anything else within ten.
NEW_HIGH_SECONDS = 1.0
QUIET_SECONDS = 10.0
_HIGHER_SHARE, _HIGHER_BYTES = 0.01, 1 << 20
_BACKGROUND_SHARE = 0.005


def is_higher(reading: Reading, high_bytes: int) -> bool:
    """By enough to be worth a sample."""
    return reading.peak_bytes > high_bytes + max(high_bytes * _HIGHER_SHARE, _HIGHER_BYTES)


class Meter:
    """`report` gets the samples. `tick` is for the background thread, and the rest for any."""

    def __init__(self, peaks: Peaks, report: Callable[[list[Reading]], None]) -> None:
        self.peaks = peaks
        self.operation_heap = HeapSampler()
        self._report = report
        self._heap, self._pool, self._children = HeapSampler(), Pool(), Children()
        self._budget = Budget(_BACKGROUND_SHARE)
        self._waiting: dict[str, Reading] = {}
        self.latest: dict[str, Reading] = {}
        self._reported_read = peaks.read()
        self._reported_at = self._checked_at = time.monotonic()
        self._read_pool()

    def begin(self) -> int:
        """Returns what `end` needs. A spike since the last step, as at a checkpoint, is sampled."""
        self.peaks.search(is_step=True)
        start = self.peaks.read()
        if self.peaks.has_fallen_since(self._reported_read):
            between = self._since(self._reported_read)
            if any(self._is_new_high(reading, reading.held_bytes) for reading in between):
                self._report(self._complete(between, start))
        return start

    def end(self, start: int) -> list[Reading]:
        read = self.peaks.read()
        return self._complete(self._since(start), read)

    def tick(self) -> None:
        now = time.monotonic()
        is_due = now >= max(self._reported_at, self._checked_at) + NEW_HIGH_SECONDS
        if (is_due or not self._waiting) and self._budget.allows():
            self._budget.spend(self._read_others)
        if is_due:
            self._checked_at = now
            self.peaks.search(is_step=False)
            self.sample(even_if_calm=now >= self._reported_at + QUIET_SECONDS)

    def sample(self, even_if_calm: bool = False) -> None:
        """Reports the time since the last reading, if its peak is higher than that one's."""
        read = self.peaks.read()
        readings = self._since(self._reported_read)
        if even_if_calm or any(map(self._is_new_high, [*readings, *self._waiting.copy().values()])):
            self._report(self._complete(readings, read))

    def _since(self, read: int) -> list[Reading]:
        return self.peaks.since(read, self._pool.least_limit_bytes)

    def _is_new_high(self, reading: Reading, floor_bytes: int = 0) -> bool:
        last = self.latest.get(reading.allocator)
        return is_higher(reading, max(last.peak_bytes if last else 0, floor_bytes))

    def _complete(self, readings: list[Reading], read: int) -> list[Reading]:
        """Adds the allocators that are only sampled. Each of their readings is given once."""
        self._reported_read, self._reported_at = read, time.monotonic()
        if (held := self._heap.sample()) is not None:
            is_first = readings and readings[0].allocator == "host"
            limit = readings[0].limit_bytes if is_first else None
            readings.append(Reading("heap", held, held, limit, "sampled"))
        if self._waiting:
            waiting, self._waiting = self._waiting, {}
            readings += waiting.values()
        for reading in readings:
            self.latest[reading.allocator] = reading
        return readings

    def _read_others(self) -> None:
        self._read_pool()
        if (held := self._children.read()) is not None:
            self._keep("children", held, self._pool.least_limit_bytes)

    def _read_pool(self) -> None:
        self._keep("pool", *self._pool.read())

    def _keep(self, allocator: str, held: int, limit: int | None) -> None:
        before = self._waiting.get(allocator)
        peak = max(before.peak_bytes, held) if before and before.limit_bytes == limit else held
        self._waiting[allocator] = Reading(allocator, peak, held, limit, "sampled")
