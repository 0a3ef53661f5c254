"""All of a process's memory, around each step. A probe that fails is dropped, with one warning."""

import time

from stepwatch.client.memory.accelerators import FINDERS
from stepwatch.client.memory.children import ChildSampler
from stepwatch.client.memory.gauge import Gauge, Level, Reading, measure
from stepwatch.client.memory.heap import HeapSampler
from stepwatch.client.memory.host import HostGauge
from stepwatch.client.warn import warn_once

_SEARCH_SECONDS = 1.0
_EAGER_SEARCHES = 10

Start = dict[Gauge, Level | None]

# The counters are the process's, so a step that overlaps another, of any run, must not reset them.
_open: dict[int, "Meter"] = {}


class Meter:
    def __init__(self, reset_peaks: bool) -> None:
        self._reset_peaks = reset_peaks
        self._host = HostGauge()
        self._gauges: list[Gauge] = [self._host]
        self._known = {self._host.allocator}
        self._finders = list(FINDERS)
        self._searches = 0
        self._search_at = 0.0
        self.children = ChildSampler()
        self.operation_heap = HeapSampler()
        self._samplers = (("heap", HeapSampler().sample), ("children", self.children.sample))

    def begin(self) -> Start:
        if self._searches < _EAGER_SEARCHES or time.monotonic() > self._search_at:
            self._search()
        start: Start = {}
        _open[id(start)] = self
        may_reset = self._reset_peaks and len(_open) == 1
        for gauge in self._gauges:
            try:
                start[gauge] = None if may_reset and gauge.reset() else gauge.read()
            except Exception as error:
                self._give_up(gauge, error)
        return start

    def end(self, start: Start) -> list[Reading]:
        readings = []
        for gauge, before in start.items():
            try:
                readings.append(measure(gauge, before))
            except Exception as error:
                self._give_up(gauge, error)
        self.cancel(start)
        for allocator, sample in self._samplers:
            if (held := sample()) is not None:
                readings.append((allocator, held, held, self._host.limit_bytes, "sampled"))
        return readings

    def cancel(self, start: Start) -> None:
        _open.pop(id(start), None)

    def close(self) -> None:
        """Forget the steps that never ended, which would keep later runs from resetting."""
        for key, meter in _open.copy().items():
            if meter is self:
                _open.pop(key, None)

    def host_bytes(self) -> int | None:
        return self._held([gauge for gauge in self._gauges if gauge is self._host])

    def accelerator_bytes(self) -> int | None:
        return self._held([gauge for gauge in self._gauges if gauge is not self._host])

    def _held(self, gauges: list[Gauge]) -> int | None:
        total = None
        for gauge in gauges:
            try:
                total = (total or 0) + gauge.read()[1]
            except Exception as error:
                self._give_up(gauge, error)
        return total

    def for_child(self) -> "Meter":
        """After a fork. The parent's accelerators are not the child's to use."""
        _open.clear()
        child = Meter(self._reset_peaks)
        if len(self._known) > 1:
            child._finders = []
        return child

    def _search(self) -> None:
        self._searches += 1
        self._search_at = time.monotonic() + _SEARCH_SECONDS
        for find in self._finders:
            try:
                for gauge in find(self._known):
                    self._known.add(gauge.allocator)
                    self._gauges = [*self._gauges, gauge]
            except Exception as error:
                warn_once(find.__name__, f"accelerator memory cannot be measured: {error!r}")

    def _give_up(self, gauge: Gauge, error: Exception) -> None:
        self._gauges = [other for other in self._gauges if other is not gauge]
        warn_once(gauge.allocator, f"{gauge.allocator} memory cannot be measured: {error!r}")
