"""A batch of StepStats, opened down to its nodes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from stepwatch.consumer.flatten.devices import Device, parse_device
from stepwatch.consumer.flatten.nested import Ints, Level
from stepwatch.wire.times import LATEST_MICROS, WALL_CLOCK_MICROS

UNKNOWN = -1


@dataclass(frozen=True)
class Tree:
    traces: Level

    @cached_property
    def devices(self) -> Level:
        return Level.of(self.traces.items.field("step_stats").field("dev_stats"))

    @cached_property
    def nodes(self) -> Level:
        return self.devices.below("node_stats")

    @cached_property
    def memory(self) -> Level:
        return self.nodes.below("memory")

    @cached_property
    def allocations(self) -> Level:
        return self.memory.below("allocation_records")

    @cached_property
    def names(self) -> pa.DictionaryArray:
        return self.nodes["node_name"].dictionary_encode()

    @cached_property
    def labels(self) -> pa.DictionaryArray:
        return self.nodes["timeline_label"].dictionary_encode()

    @cached_property
    def allocators(self) -> pa.DictionaryArray:
        return self.memory["allocator_name"].dictionary_encode()

    @cached_property
    def parsed_devices(self) -> list[Device]:
        return [parse_device(name) for name in self.devices["device"].to_pylist()]

    @cached_property
    def node_trace(self) -> Ints:
        """The row of each node's trace."""
        return self.devices.parent[self.nodes.parent]

    @cached_property
    def start_ns(self) -> Ints:
        return self._nanoseconds("all_start")

    @cached_property
    def duration_ns(self) -> Ints:
        return self._nanoseconds("all_end_rel")

    def _nanoseconds(self, field: str) -> Ints:
        nanos, micros = self.nodes.ints(f"{field}_nanos"), self.nodes.ints(f"{field}_micros")
        value = np.where(nanos != 0, nanos, np.clip(micros, -1, LATEST_MICROS) * 1000)
        return np.where((value >= 0) & (value < LATEST_MICROS * 1000), value, UNKNOWN)

    def spans_ms(self) -> pa.Array:
        """Each trace's first start to its last end, over all devices."""
        count = len(self.traces)
        on_wall_clock = self.start_ns >= WALL_CLOCK_MICROS * 1000
        # Beside nodes on the wall clock, a start near zero is unset and not 50 years earlier.
        has_wall_clock = np.bincount(self.node_trace[on_wall_clock], minlength=count) > 0
        usable = (self.start_ns >= 0) & (on_wall_clock | ~has_wall_clock[self.node_trace])
        trace, start = self.node_trace[usable], self.start_ns[usable].astype(np.uint64)
        end = start + np.maximum(self.duration_ns[usable], 0).astype(np.uint64)
        first, last = np.full(count, np.iinfo(np.uint64).max, np.uint64), np.zeros(count, np.uint64)
        np.minimum.at(first, trace, start)
        np.maximum.at(last, trace, end)
        return pa.array((last - first) / 1e6, mask=last == 0)
