"""The *.xplane.pb files of TensorFlow's and JAX's profilers."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError

from stepwatch.errors import BadInputError
from stepwatch.importers.traces.profile import (
    NO_ID,
    Label,
    Marker,
    Nesting,
    ProfiledStep,
    Recording,
)
from stepwatch.importers.traces.xla import FUNCTIONS, Event, XlaPrograms, hlo_type, is_wrapper
from stepwatch.wire.v1.payload_pb2 import LANE_COPY, LANE_KERNEL
from stepwatch.wire.v1.xplane_pb2 import XLine, XPlane, XSpace, XStat

# The first plane's length, perhaps its id, and its name. StepStats have no text there.
_FILE_START = re.compile(
    rb"\n[\x80-\xff]*[\0-\x7f](?:\x08[\x80-\xff]*[\0-\x7f])?\x12[\0-\x7f][/A-Z]"
)
_GPU_PLANE = re.compile(r"/device:(GPU:[0-9]+)")
_TPU_PLANE = re.compile(r"/device:(TPU:[0-9]+)")
# One colon and no spaces, unlike the runtime's own `Class::Method` and `Verb: thing`.
_OP = re.compile(r"([^:\s]+):([A-Z_][^:\s#]*)(?:#.*)?")
_EAGER_CALL = "EagerLocalExecute: "
_EAGER_KERNEL = "EagerKernelExecute"
_COPY = re.compile(r"mem(?:cpy|set)", re.IGNORECASE)
_STATS = {
    *("step_num", "is_func", "correlation_id", "tf_op", "profile_start_time"),
    *("kernel_details", "memcpy_details", "memset_details"),
    *("hlo_op", "run_id", "device_ordinal"),
}


class _Plane:
    def __init__(self, plane: XPlane) -> None:
        self._texts = {key: value.name for key, value in plane.stat_metadata.items()}
        self._wanted = {key: name for key, name in self._texts.items() if name in _STATS}
        self._kinds = {
            key: (value.name, self.stats(value.stats))
            for key, value in plane.event_metadata.items()
        }

    def stats(self, stats: Iterable[XStat]) -> dict[str, int | str]:
        values: dict[str, int | str] = {}
        for stat in stats:
            if (name := self._wanted.get(stat.metadata_id)) and (kind := stat.WhichOneof("value")):
                value = getattr(stat, kind)
                values[name] = self._texts.get(value, "") if kind == "ref_value" else value
        return values

    def events(self, line: XLine) -> Iterator[Event]:
        for event in line.events:
            name, shared = self._kinds.get(event.metadata_id, ("", {}))
            start = line.timestamp_ns + event.offset_ps // 1000
            yield Event(name, start, event.duration_ps // 1000, shared | self.stats(event.stats))


def is_xplane(head: bytes) -> bool:
    return _FILE_START.match(head) is not None


def read_xplane(content: bytes) -> Iterator[ProfiledStep]:
    """One step for each marker with a `step_num`, or one without a number if there are none.

    Any `BadInputError` is raised before the first step.
    """
    if not content:
        raise BadInputError("the file is empty")
    try:
        space = XSpace.FromString(content)
    except (DecodeError, UnicodeDecodeError) as error:
        raise BadInputError("it is cut short, or is not an XPlane file") from error
    recording, origin_nanos, is_known = Recording(), 0, False
    programs = XlaPrograms()
    for message in space.planes:
        plane = _Plane(message)
        origin_nanos = _number(plane.stats(message.stats), "profile_start_time") or origin_nanos
        if gpu := _GPU_PLANE.match(message.name):
            is_known = True
            # The other lines are derived from the streams, and repeat their work.
            for line in message.lines:
                if line.name.startswith("Stream"):
                    _add_stream(recording, gpu[1], plane.events(line))
        elif tpu := _TPU_PLANE.match(message.name):
            is_known = True
            lines = {line.name: plane.events(line) for line in message.lines}
            programs.add_device(tpu[1], lines.get("XLA Modules", ()), lines.get("XLA Ops", ()))
        elif message.name.startswith("/host:"):
            is_known = True
            for line in message.lines:
                _add_thread(recording, programs, line.id, plane.events(line))
    if not is_known:
        raise BadInputError("it is not an XPlane file of a host, a GPU or a TPU")
    programs.record(recording)
    if recording.is_empty():
        raise BadInputError(
            "it holds no TensorFlow ops or XLA ops (did any run while the profiler was on?)"
        )
    yield from recording.steps(origin_nanos)


def _add_stream(recording: Recording, device: str, events: Iterable[Event]) -> None:
    for name, start, duration, stats in events:
        is_copy = "kernel_details" not in stats and (
            "memcpy_details" in stats or "memset_details" in stats or _COPY.match(name)
        )
        op = _OP.fullmatch(str(stats.get("tf_op", "")))
        op_type = op[2] if op else ""
        if stats.get("hlo_op") and (not op_type or is_wrapper(op_type)):
            op_type = hlo_type(str(stats["hlo_op"]))
        label = Label(device, LANE_COPY if is_copy else LANE_KERNEL, name, op_type)
        recording.add_device_op(label, start, duration, _number(stats, "correlation_id") or NO_ID)


def _add_thread(
    recording: Recording, programs: XlaPrograms, thread: int, events: Iterable[Event]
) -> None:
    ops: list[tuple[Event, str]] = []
    calls: list[Event] = []
    kernels: list[Event] = []
    functions: list[Event] = []
    for event in events:
        name, start, duration, stats = event
        programs.see(event)
        if (number := _number(stats, "step_num")) is not None:
            recording.add_marker(Marker(start, duration, number))
        elif correlation := _number(stats, "correlation_id"):
            recording.add_launch(thread, start, duration, correlation)
        elif stats.get("hlo_op"):
            programs.add_host_op(thread, event)
        elif op := _OP.fullmatch(name):
            if is_wrapper(op[2]):
                programs.add_wrapper(thread, event._replace(name=op[1]), op[2])
            else:
                recording.add_host_op(thread, start, duration, op[1], op[2])
            ops.append((event, op[2]))
        elif duration < 0:
            continue
        elif name.startswith(_EAGER_CALL):
            calls.append(event._replace(name=name.removeprefix(_EAGER_CALL)))
        elif name == _EAGER_KERNEL:
            kernels.append(event)
        elif _number(stats, "is_func"):
            functions.append(event)
    for name, start, duration, _ in _eager_ops(calls, kernels, functions, ops):
        recording.add_host_op(thread, start, duration, name, name)


def _eager_ops(
    calls: list[Event],
    kernels: list[Event],
    functions: list[Event],
    ops: list[tuple[Event, str]],
) -> Iterable[Event]:
    """The calls that are ops and have no `name:OpType` event of their own."""
    nesting = Nesting([c.start_nanos for c in calls], [c.duration_nanos for c in calls])
    timed = dict(enumerate(calls))
    # A first call also builds its kernel, which can take twenty times as long as running it.
    for kernel in kernels:
        if (index := nesting.around(kernel.start_nanos, kernel.duration_nanos)) is not None:
            timed[index] = kernel._replace(name=calls[index].name)
    for op, op_type in ops:
        index = nesting.around(op.start_nanos, op.duration_nanos)
        if index is not None and calls[index].name == op_type:
            timed.pop(index, None)
    # A call of a function only waits for the function's ops, which run on other threads.
    for function in functions:
        place = bisect_left(nesting.order, function.start_nanos, key=lambda i: calls[i].start_nanos)
        for index in nesting.order[place : place + 1]:
            if calls[index].start_nanos < function.start_nanos + function.duration_nanos:
                timed.pop(index, None)
    return [event for event in timed.values() if not event.name.startswith(FUNCTIONS)]


def _number(stats: dict[str, int | str], name: str) -> int | None:
    value = stats.get(name)
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value):
        return int(value)
    return value if isinstance(value, int) and 0 <= value < 1 << 63 else None
