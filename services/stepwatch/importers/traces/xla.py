"""The ops of compiled XLA programs in an XPlane, each in the step that launched its program."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from stepwatch.importers.traces.profile import NO_ID, Label, Nesting, Recording
from stepwatch.wire.v1.payload_pb2 import LANE_KERNEL

FUNCTIONS = ("__inference_", "__forward_", "__backward_")
# TensorFlow's ops that run a program and wait for it.
_WRAPPERS = {"XlaLaunch", "XlaLaunchV2", "_XlaRun", "PartitionedCall", "StatefulPartitionedCall"}
# What TensorFlow gives to every run.
_NO_RUN = (0, -1)
_LAUNCH = "Executable::ExecuteHelper"
# A TPU's event is named by its whole instruction: `%fusion.3 = f32[8] fusion(...)`.
_INSTRUCTION = re.compile(r"%?(\S*)")


class Event(NamedTuple):
    name: str
    start_nanos: int
    duration_nanos: int
    stats: dict[str, int | str]


class _Run(NamedTuple):
    """One execution of a program on one device."""

    run_id: int
    device: str


class _HostOp(NamedTuple):
    thread: int
    start_nanos: int
    duration_nanos: int
    node: str
    run: _Run | None


def is_wrapper(op_type: str) -> bool:
    # A compiled tf.function is an op whose type is the function's name.
    return op_type in _WRAPPERS or op_type.startswith(FUNCTIONS)


def hlo_type(instruction: str) -> str:
    """`dot` for `dot.3`, and `cond` for `cond.1.clone`."""
    return instruction.partition(".")[0]


class XlaPrograms:
    """JAX returns from a call before its program has run, so ops can start whole steps later."""

    def __init__(self) -> None:
        self._host_ops: list[_HostOp] = []
        self._wrappers: list[tuple[int, Event, str]] = []
        self._devices: list[tuple[str, list[Event], list[Event]]] = []
        self._launches: list[int] = []
        self._first_seen: dict[_Run, int] = {}

    def see(self, event: Event) -> None:
        """Takes every event of the host, to learn when each program was launched."""
        if run := _run_of(event):
            start = event.start_nanos
            self._first_seen[run] = min(self._first_seen.get(run, start), start)
        elif _LAUNCH in event.name:
            self._launches.append(event.start_nanos)

    def add_host_op(self, thread: int, event: Event) -> None:
        _, start, duration, stats = event
        self._host_ops.append(
            _HostOp(thread, start, duration, str(stats["hlo_op"]), _run_of(event))
        )

    def add_wrapper(self, thread: int, event: Event, op_type: str) -> None:
        self._wrappers.append((thread, event, op_type))

    def add_device(self, device: str, modules: Iterable[Event], ops: Iterable[Event]) -> None:
        """A module's event spans its ops. It only says which run they belong to."""
        self._devices.append((device, sorted(modules, key=lambda m: m.start_nanos), list(ops)))

    def record(self, recording: Recording) -> None:
        """Call it once, last."""
        launched_at = self._find_launches()
        for thread, start, duration, node, run in self._host_ops:
            launch = launched_at[run.run_id] if run else None
            recording.add_host_op(thread, start, duration, node, hlo_type(node), launch)
        # The ops may be on other threads, where nesting would not take them out of their wrapper.
        starts = sorted(op.start_nanos for op in self._host_ops)
        for thread, (node, start, duration, _), op_type in self._wrappers:
            if bisect_left(starts, start) == bisect_left(starts, start + duration):
                recording.add_host_op(thread, start, duration, node, op_type)
        # Below NO_ID, so that none is also a GPU's correlation id.
        ids = {run_id: NO_ID - number for number, run_id in enumerate(launched_at, 1)}
        if self._devices:
            for run_id, start in launched_at.items():
                recording.add_launch("xla", start, 0, ids[run_id])
        for device, modules, ops in self._devices:
            _record_device(recording, device, modules, ops, ids)

    def _find_launches(self) -> dict[int, int]:
        """By run id. A launch that names no run is known by its turn, since ids count up."""
        runs, launches = sorted(self._first_seen), sorted(self._launches)
        times = [self._first_seen[run] for run in runs]
        if len(launches) == len(runs) and all(map(int.__le__, launches, times)):
            times = launches
        by_id: defaultdict[int, list[int]] = defaultdict(list)
        for run, time in zip(runs, times, strict=True):
            by_id[run.run_id].append(time)
        return {run_id: min(of_devices) for run_id, of_devices in by_id.items()}


def _record_device(
    recording: Recording, device: str, modules: list[Event], ops: list[Event], ids: dict[int, int]
) -> None:
    nesting = Nesting([op.start_nanos for op in ops], [max(op.duration_nanos, 0) for op in ops])
    for op, self_nanos in zip(ops, nesting.self_nanos, strict=True):
        place = bisect_right(modules, op.start_nanos, key=lambda module: module.start_nanos)
        run = _run_of(modules[place - 1]) if place else None
        named = _INSTRUCTION.match(str(op.stats.get("hlo_op") or op.name))
        node = named[1] if named else op.name
        label = Label(device, LANE_KERNEL, node, hlo_type(node))
        launch_id = ids.get(run.run_id, NO_ID) if run else NO_ID
        recording.add_device_op(label, op.start_nanos, self_nanos, launch_id)


def _run_of(event: Event) -> _Run | None:
    run_id = event.stats.get("run_id")
    if not isinstance(run_id, int) or run_id in _NO_RUN:
        return None
    return _Run(run_id, str(event.stats.get("device_ordinal", "")))
