"""The PyTorch profiler's traces, from its first format to the present one."""

import re
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from decimal import Decimal
from typing import Any, BinaryIO

from stepwatch.errors import BadInputError
from stepwatch.importers.traces.chrome_json import ChromeTrace, event_args, event_nanos
from stepwatch.importers.traces.profile import NO_ID, Label, Marker, ProfiledStep, Recording
from stepwatch.wire.v1.payload_pb2 import LANE_COPY, LANE_KERNEL, Memory

_HOST_OPS = {"cpu_op", "operator"}
# Before Kineto, ops had no category.
_AUTOGRAD_HOST = "CPU functions"
_LAUNCHES = {"cuda_runtime", "cuda_driver", "xpu_runtime", "runtime"}
_LANES = {
    "kernel": LANE_KERNEL,
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), LANE_COPY),
}
_MARKER = re.compile(r"ProfilerStep#([0-9]{1,18})")
# By c10's DeviceType. PyTorch calls an AMD GPU `cuda` too.
_CPU = 0
_ACCELERATORS = {1: "cuda", 6: "cuda", 12: "xpu", 13: "mps"}
_INT64 = range(-(1 << 63), 1 << 63)
_UNKNOWN_LEVEL = -1


def read_kineto(file: BinaryIO) -> Iterator[ProfiledStep]:
    """One step for each `ProfilerStep#N`, or one without a number if there are none.

    Events come in no order, so the whole file is read, and any `BadInputError` raised, before the
    first step.
    """
    trace = ChromeTrace(file)
    yield from read_kineto_events(trace.events(), trace.header)


def read_kineto_events(
    stream: Iterable[dict[str, Any]], header: dict[str, Any]
) -> Iterator[ProfiledStep]:
    """`header` is looked at only once the stream has ended."""
    events = _Events()
    for event in stream:
        events.add(event)
    recording = events.finish()
    if recording.is_empty():
        raise BadInputError("it holds no PyTorch ops or kernels (did another profiler write it?)")
    origin_nanos = _integer(header.get("baseTimeNanoseconds")) or 0
    distributed = header.get("distributedInfo")
    rank = _integer(distributed.get("rank")) if isinstance(distributed, dict) else None
    if rank is not None and rank < 0:
        rank = None
    yield from recording.steps(origin_nanos, rank, events.memory(recording.markers()))


class _Allocator:
    def __init__(self) -> None:
        self.times, self.changes, self.levels = array("q"), array("q"), array("q")

    def by_step(self, name: str, boundaries: list[int]) -> dict[int, Memory]:
        reports_level = _UNKNOWN_LEVEL not in self.levels
        peaks: dict[int, int] = {}
        held: dict[int, int] = {}
        level = 0
        for index in sorted(range(len(self.times)), key=self.times.__getitem__):
            step, change = bisect_right(boundaries, self.times[index]), self.changes[index]
            held[step] = level = self.levels[index] if reports_level else level + change
            # A step that begins by freeing was at its highest before its first event.
            peaks[step] = max(peaks[step], level) if step in peaks else max(level, level - change)
        if any(peak not in _INT64 for peak in peaks.values()):
            raise BadInputError(f"the memory of {name} is out of range")
        # PyTorch keeps no total for the host but that of the blocks that the profiler saw made.
        method = "since_profiling" if name == "cpu" else "allocator"
        return {
            step: Memory(
                allocator=name,
                peak_bytes=max(peak, 0),
                held_bytes=held[step] if reports_level else None,
                method=method if reports_level else "lower_bound",
            )
            for step, peak in peaks.items()
        }


class _Events:
    def __init__(self) -> None:
        self._recording = Recording()
        self._allocators: defaultdict[str, _Allocator] = defaultdict(_Allocator)
        self._host_steps: set[int] = set()
        self._device_markers: list[Marker] = []

    def add(self, event: dict[str, Any]) -> None:
        name = event.get("name")
        if name == "[memory]":
            self._add_memory(event)
        elif event.get("ph") == "X":
            self._add_span(event, "" if name is None else str(name))

    def finish(self) -> Recording:
        # A GPU's copy of a marker lags behind the host's, so it serves only if that one is missing.
        for marker in self._device_markers:
            if marker.number not in self._host_steps:
                self._recording.add_marker(marker)
        return self._recording

    def memory(self, markers: list[Marker]) -> list[list[Memory]]:
        boundaries = [marker.start_nanos for marker in markers[1:]]
        steps: list[list[Memory]] = [[] for _ in markers]
        for name in sorted(self._allocators):
            for step, memory in self._allocators.pop(name).by_step(name, boundaries).items():
                steps[step].append(memory)
        return steps

    def _add_span(self, event: dict[str, Any], name: str) -> None:
        category = str(event.get("cat")).lower()
        if step := _MARKER.fullmatch(name):
            marker = Marker(*_span(event), int(step[1]))
            if category == "gpu_user_annotation":
                self._device_markers.append(marker)
            else:
                self._host_steps.add(int(step[1]))
                self._recording.add_marker(marker)
        elif category in _HOST_OPS or event.get("pid") == _AUTOGRAD_HOST:
            self._recording.add_host_op(_thread(event), *_span(event), name, name)
        elif category in _LAUNCHES:
            self._recording.add_launch(_thread(event), *_span(event), _correlation(event))
        elif category in _LANES:
            label = Label(_gpu(event), _LANES[category], name, "")
            self._recording.add_device_op(label, *_span(event), _correlation(event))

    def _add_memory(self, event: dict[str, Any]) -> None:
        args = event_args(event)
        kind = _integer(args.get("Device Type"))
        if kind == _CPU:
            name = "cpu"
        elif kind is not None and kind in _ACCELERATORS:
            name = f"{_ACCELERATORS[kind]}:{max(_integer(args.get('Device Id')) or 0, 0)}"
        else:
            return
        change, level = _integer(args.get("Bytes")), _integer(args.get("Total Allocated"))
        if change is None and level is None:
            raise BadInputError("a [memory] event has no usable Bytes or Total Allocated")
        allocator = self._allocators[name]
        allocator.times.append(event_nanos(event, "ts"))
        allocator.changes.append(change or 0)
        allocator.levels.append(_UNKNOWN_LEVEL if level is None or level < 0 else level)


def _span(event: dict[str, Any]) -> tuple[int, int]:
    return event_nanos(event, "ts"), event_nanos(event, "dur")


def _thread(event: dict[str, Any]) -> Hashable:
    # One thread can be 7 in one event and "7" in the next.
    return str(event.get("pid")), str(event.get("tid"))


def _gpu(event: dict[str, Any]) -> str:
    number = _integer(event_args(event).get("device"))
    return f"GPU:{(_integer(event.get('pid')) or 0) if number is None else number}"


def _correlation(event: dict[str, Any]) -> int:
    return _integer(event_args(event).get("correlation")) or NO_ID


def _integer(value: object) -> int | None:
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,19}", value):
        value = int(value)
    # A tool that rewrote the file may have made every number a float.
    if isinstance(value, Decimal) and value.adjusted() < 19 and value == int(value):
        value = int(value)
    return value if type(value) is int and value in _INT64 else None
