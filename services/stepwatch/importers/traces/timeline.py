"""What `tf.python.client.timeline` writes, back into the StepStats that it was made from.

The consumer then counts a GPU's work once, as for any StepStats. The memory counters are left out:
they follow tensors, not the allocator, and run well under the step's peak.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stepwatch.errors import BadInputError
from stepwatch.importers.traces.chrome_json import event_args, event_nanos
from stepwatch.importers.traces.profile import MAX_NANOS
from stepwatch.wire.v1.step_stats_pb2 import NodeExecStats, StepStats

_DEVICE_SUFFIX = " Compute"
_RUN_START = "_SOURCE"
# What a node's times and framing add to its names.
_NODE_BYTES = 24


@dataclass(frozen=True)
class TimelineStep:
    start_micros: int
    duration_micros: int
    # Built as they are read. Rows that start together, as a kernel's twins do, share a slice.
    slices: Iterator[StepStats]


def read_timeline(events: Iterable[dict[str, Any]], slice_bytes: int) -> list[TimelineStep]:
    """One step for each `Session.run`: a file that was merged from several holds several."""
    rows = _Rows()
    for event in events:
        rows.add(event)
    rows.check()
    return [rows.step(run, slice_bytes) for run in rows.runs()]


class _Rows:
    """Ops as columns, with their names serialized end to end: an object each takes gigabytes."""

    def __init__(self) -> None:
        self._starts, self._durations = array("q"), array("q")
        self._names, self._name_offsets = bytearray(), array("q", [0])
        self._processes = array("i")
        self._run_starts: set[int] = set()
        self._pids: dict[str, int] = {}
        self._devices: dict[str, str] = {}

    def add(self, event: dict[str, Any]) -> None:
        pid, args = str(event.get("pid")), event_args(event)
        if event.get("ph") == "M" and event.get("name") == "process_name":
            name = _text(args.get("name"))
            if name.endswith(_DEVICE_SUFFIX):
                self._devices.setdefault(pid, name.removesuffix(_DEVICE_SUFFIX))
        elif event.get("ph") == "X":
            start, duration = event_nanos(event, "ts"), max(event_nanos(event, "dur"), 0)
            node = _node(args, _text(event.get("name")))
            if abs(start) + duration >= MAX_NANOS:
                raise BadInputError(f"the time of {node.node_name[:80]!r} is out of range")
            if node.node_name == _RUN_START:
                self._run_starts.add(len(self._starts))
            self._starts.append(start // 1000)
            self._durations.append(duration // 1000)
            self._processes.append(self._pids.setdefault(pid, len(self._pids)))
            self._names += node.SerializeToString()
            self._name_offsets.append(len(self._names))

    def check(self) -> None:
        if not self._starts:
            raise BadInputError("the timeline holds no ops (was the step run with a trace_level?)")
        if unnamed := sorted(self._pids.keys() - self._devices.keys()):
            raise BadInputError(f"the timeline names no device for the pid {unnamed[0][:40]}")

    def runs(self) -> Iterator[Sequence[int]]:
        """Each run's rows, by time. A run begins when a device starts over with nothing running.

        A called function has a `_SOURCE` too, but its caller is running then.
        """
        keys = [(start << 32) + row for row, start in enumerate(self._starts)]
        keys.sort()
        run, busy_until = array("i"), -MAX_NANOS
        started: set[int] = set()
        for key in keys:
            row = key & 0xFFFFFFFF
            if row in self._run_starts:
                if self._processes[row] in started and self._starts[row] > busy_until:
                    yield run
                    run, started = array("i"), set()
                started.add(self._processes[row])
            run.append(row)
            busy_until = max(busy_until, self._starts[row] + self._durations[row])
        yield run

    def step(self, run: Sequence[int], slice_bytes: int) -> TimelineStep:
        start = self._starts[run[0]]
        end = max(self._starts[row] + self._durations[row] for row in run)
        return TimelineStep(start, end - start, self._slices(run, slice_bytes))

    def _slices(self, run: Sequence[int], slice_bytes: int) -> Iterator[StepStats]:
        # Every slice lists every device, so that each spells a device with or without its task.
        devices = [self._devices[pid] for pid in self._pids]
        stats, size, last_start = _empty(devices), 0, 0
        for row in run:
            start, duration = self._starts[row], self._durations[row]
            if size >= slice_bytes and start != last_start:
                yield stats
                stats, size = _empty(devices), 0
            device = stats.dev_stats[self._processes[row]]
            node = device.node_stats.add(all_start_micros=start, all_end_rel_micros=duration)
            names = bytes(self._names[self._name_offsets[row] : self._name_offsets[row + 1]])
            node.MergeFromString(names)
            if "/stream:" in device.device or "/memcpy" in device.device:
                _name_as_gpu_tracer(node)
            size, last_start = size + len(names) + _NODE_BYTES, start
        yield stats


def _empty(devices: list[str]) -> StepStats:
    stats = StepStats()
    for device in devices:
        stats.dev_stats.add(device=device)
    return stats


def _node(args: dict[str, Any], event_name: str) -> NodeExecStats:
    name, op_type = _text(args.get("name")) or event_name, _text(args.get("op")) or event_name
    if op_type in ("", "unknown"):
        return NodeExecStats(node_name=name)
    inputs: list[str] = []
    while (key := f"input{len(inputs)}") in args:
        inputs.append(_text(args[key]))
    return NodeExecStats(node_name=name, timeline_label=f"{name} = {op_type}({', '.join(inputs)})")


def _name_as_gpu_tracer(node: NodeExecStats) -> None:
    """`name:Op` and no label, which is how a copy is told from a kernel."""
    if call := node.timeline_label.removeprefix(f"{node.node_name} = "):
        node.node_name += f":{call.partition('(')[0]}"
        node.timeline_label = ""


def _text(value: object) -> str:
    # JSON can spell half of a surrogate pair, which protobuf refuses.
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""
