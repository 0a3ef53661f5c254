"""A profiler's spans, whoever wrote them, cut into steps of ops that cover no work twice."""

import hashlib
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, overload

from stepwatch.errors import BadInputError
from stepwatch.wire.times import LATEST_MICROS, YEAR_2000_MICROS
from stepwatch.wire.v1.payload_pb2 import LANE_HOST, Lane, Memory, Op

NO_ID = -1
_NO_THREAD = 0
MAX_NANOS = LATEST_MICROS * 1000
# A clock that counts from boot or from the recording's start stays under it.
_WALL_CLOCK = range(YEAR_2000_MICROS * 1000, MAX_NANOS)


@dataclass(frozen=True)
class ProfiledStep:
    number: int | None
    # None, as is each op's start, if the file is not on the wall clock.
    started_at_micros: int | None
    # From the first step's start.
    offset_nanos: int
    duration_nanos: int | None
    rank: int | None
    memory: list[Memory]
    # Each message is built when it is read: millions of them would take gigabytes.
    ops: Sequence[Op]
    # A digest of its times, by which it is known again in a copy of the file.
    fingerprint: bytes


class Label(NamedTuple):
    device: str
    lane: Lane
    node: str
    op_type: str


class Marker(NamedTuple):
    start_nanos: int
    duration_nanos: int
    number: int | None


class Spans:
    """Spans as columns. What `ids` identifies is up to the holder."""

    def __init__(self) -> None:
        self.starts, self.durations, self.ids = array("q"), array("q"), array("q")
        self.labels: list[Label] = []

    def add(self, start_nanos: int, duration_nanos: int, label: Label, span_id: int) -> None:
        if abs(start_nanos) + max(duration_nanos, 0) >= MAX_NANOS:
            raise BadInputError(f"the time of {label.node[:80]!r} is out of range")
        self.starts.append(start_nanos)
        # A span that was still open when the profiler stopped can have a negative length.
        self.durations.append(max(duration_nanos, 0))
        self.labels.append(label)
        self.ids.append(span_id)


class Nesting:
    """The spans of one thread. Each instant belongs to the open span that began last."""

    def __init__(self, starts: Sequence[int], durations: Sequence[int]) -> None:
        self._starts, self._durations = starts, durations
        # One integer a span sorts in a third of the memory that a tuple takes.
        keys = [
            ((start << 64) - duration << 32) + index
            for index, (start, duration) in enumerate(zip(starts, durations, strict=True))
        ]
        keys.sort()
        self.order = array("i", (key & 0xFFFFFFFF for key in keys))
        self.self_nanos = array("q", [0]) * len(starts)
        self._parents = array("i", [-1]) * len(starts)
        stack: list[int] = []
        now = -MAX_NANOS
        for index in chain(self.order, [-1]):
            until = starts[index] if index >= 0 else MAX_NANOS
            while stack:
                end = starts[stack[-1]] + durations[stack[-1]]
                if (reached := min(end, until)) > now:
                    self.self_nanos[stack[-1]] += reached - now
                    now = reached
                if end > until:
                    break
                stack.pop()
            now = until
            if index >= 0 and stack:
                self._parents[index] = stack[-1]
            stack.append(index)

    def around(self, start_nanos: int, duration_nanos: int) -> int | None:
        """The index of the innermost span that holds this one."""
        place = bisect_right(self.order, start_nanos, key=self._starts.__getitem__)
        index = self.order[place - 1] if place else -1
        while index >= 0:
            if self._starts[index] + self._durations[index] >= start_nanos + duration_nanos:
                return index
            index = self._parents[index]
        return None


class _Ops(Sequence[Op]):
    """One step's ops, as columns. `durations` leave out nested ops, and `_totals` do not."""

    def __init__(self, origin_nanos: int) -> None:
        self._origin_nanos = origin_nanos
        self.starts, self.durations, self._totals = array("q"), array("q"), array("q")
        self._threads = array("i")
        self._labels: list[Label] = []

    def add(self, spans: Spans, index: int, self_nanos: int, thread: int = _NO_THREAD) -> None:
        self.starts.append(spans.starts[index])
        self.durations.append(self_nanos)
        self._totals.append(spans.durations[index])
        self._threads.append(thread)
        self._labels.append(spans.labels[index])

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, index: int) -> Op: ...
    @overload
    def __getitem__(self, index: slice) -> list[Op]: ...
    def __getitem__(self, index: int | slice) -> Op | list[Op]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        label, start = self._labels[index], self._origin_nanos + self.starts[index]
        duration, total = self.durations[index], self._totals[index]
        return Op(
            device=label.device,
            lane=label.lane,
            node=label.node,
            op_type=label.op_type or label.node,
            start_nanos=start if start in _WALL_CLOCK else None,
            duration_nanos=duration,
            total_nanos=total if total > duration else None,
            thread=self._threads[index] or None,
        )


class Recording:
    """Takes spans in any order, in nanoseconds on one clock.

    Work belongs to the last step that began before it, or else to the first, so none is lost.
    Work that was launched goes by the time of its launch where that is known.
    """

    def __init__(self) -> None:
        self._markers: list[Marker] = []
        self._threads: defaultdict[Hashable, Spans] = defaultdict(Spans)
        self._launches: defaultdict[Hashable, Spans] = defaultdict(Spans)
        self._device_work = Spans()
        self._labels: dict[tuple[str, Lane, str, str], Label] = {}
        self._launch = Label("CPU:0", LANE_HOST, "a launch", "")

    def add_marker(self, marker: Marker) -> None:
        if abs(marker.start_nanos) + abs(marker.duration_nanos) >= MAX_NANOS:
            raise BadInputError(f"the time of step {marker.number} is out of range")
        self._markers.append(marker)

    def add_host_op(
        self,
        thread: Hashable,
        start: int,
        duration: int,
        node: str,
        op_type: str,
        launched_at: int | None = None,
    ) -> None:
        label = self._label("CPU:0", LANE_HOST, node, op_type)
        # A host op's id is the time that decides its step.
        due = start if launched_at is None else max(min(launched_at, start), -MAX_NANOS)
        self._threads[thread].add(start, duration, label, due)

    def add_launch(self, thread: Hashable, start: int, duration: int, correlation: int) -> None:
        if correlation != NO_ID:
            self._launches[thread].add(start, duration, self._launch, correlation)

    def add_device_op(self, label: Label, start: int, duration: int, correlation: int) -> None:
        """An empty `op_type` becomes that of the op that launched it, or else its own name."""
        self._device_work.add(start, duration, self._label(*label), correlation)

    def is_empty(self) -> bool:
        return not (self._markers or self._threads or self._device_work.starts)

    def markers(self) -> list[Marker]:
        """One for each step, in order. A number that comes back later is another step."""
        markers: list[Marker] = []
        ends: dict[int | None, int] = {}
        for marker in sorted(self._markers, key=lambda m: (m.start_nanos, -m.duration_nanos)):
            if marker.start_nanos >= ends.get(marker.number, -MAX_NANOS):
                markers.append(marker)
                ends[marker.number] = marker.start_nanos + max(marker.duration_nanos, 1)
        return markers or [self._extent()]

    def steps(
        self, origin_nanos: int, rank: int | None = None, memory: Sequence[list[Memory]] = ()
    ) -> Iterator[ProfiledStep]:
        """Call it once, last. `memory` has an item for each of `markers()`, or none."""
        markers = self.markers()
        boundaries = [marker.start_nanos for marker in markers[1:]]
        for index, ops in enumerate(self._cut(boundaries, origin_nanos)):
            marker = markers[index]
            start = origin_nanos + marker.start_nanos
            digest = hashlib.sha256(f"{marker.start_nanos} {marker.duration_nanos}".encode())
            digest.update(ops.starts)
            digest.update(ops.durations)
            yield ProfiledStep(
                number=marker.number,
                started_at_micros=start // 1000 if start in _WALL_CLOCK else None,
                offset_nanos=marker.start_nanos - markers[0].start_nanos,
                duration_nanos=marker.duration_nanos if marker.duration_nanos >= 0 else None,
                rank=rank,
                memory=memory[index] if memory else [],
                ops=ops,
                fingerprint=digest.digest(),
            )

    def _label(self, device: str, lane: Lane, node: str, op_type: str) -> Label:
        key = (device, lane, node, op_type)
        if (label := self._labels.get(key)) is None:
            # JSON can spell half of a surrogate pair, which protobuf refuses.
            node, op_type = (text.encode(errors="replace").decode() for text in (node, op_type))
            label = self._labels[key] = Label(device, lane, node, op_type)
        return label

    def _extent(self) -> Marker:
        groups = [spans for spans in (*self._threads.values(), self._device_work) if spans.starts]
        start = min((min(spans.starts) for spans in groups), default=0)
        ends = (max(map(int.__add__, spans.starts, spans.durations)) for spans in groups)
        duration = max(ends, default=0) - start
        if duration >= MAX_NANOS:
            raise BadInputError("its events lie centuries apart")
        return Marker(start, duration, None)

    def _cut(self, boundaries: list[int], origin_nanos: int) -> list[_Ops]:
        steps = [_Ops(origin_nanos) for _ in range(len(boundaries) + 1)]
        work = self._device_work
        launched_at = work.starts[:]
        # A graph launches many kernels under one id. Sorted, they take far less room than a dict.
        by_id = array("i", sorted(range(len(work.ids)), key=work.ids.__getitem__))
        ids = array("q", (work.ids[index] for index in by_id))
        for number, thread in enumerate(dict.fromkeys([*self._threads, *self._launches]), 1):
            ops, launches = self._threads.pop(thread, Spans()), self._launches.pop(thread, Spans())
            nesting = Nesting(ops.starts, ops.durations)
            for index in nesting.order:
                step = steps[bisect_right(boundaries, ops.ids[index])]
                step.add(ops, index, nesting.self_nanos[index], number)
            for start, duration, launch_id in zip(
                launches.starts, launches.durations, launches.ids, strict=True
            ):
                for index in by_id[bisect_right(ids, launch_id - 1) : bisect_right(ids, launch_id)]:
                    launched_at[index] = start
                    device, lane, node, op_type = work.labels[index]
                    if not op_type and (op := nesting.around(start, duration)) is not None:
                        work.labels[index] = self._label(device, lane, node, ops.labels[op].op_type)
        for index, duration in enumerate(work.durations):
            steps[bisect_right(boundaries, launched_at[index])].add(work, index, duration)
        self._device_work = Spans()
        return steps
