"""Every kind of trace file, told apart by content, into steps that have an identity."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from stepwatch.errors import BadInputError
from stepwatch.importers.content import Content
from stepwatch.importers.errors import ViewerTraceError
from stepwatch.importers.traces.chrome_json import ChromeTrace, event_args, is_chrome_trace
from stepwatch.importers.traces.event_file import LoggedStep, is_event_file
from stepwatch.importers.traces.kineto import read_kineto_events
from stepwatch.importers.traces.placement import Placement
from stepwatch.importers.traces.profile import ProfiledStep
from stepwatch.importers.traces.timeline import TimelineStep, read_timeline
from stepwatch.importers.traces.xplane import is_xplane, read_xplane
from stepwatch.wire.envelope import Origin
from stepwatch.wire.ids import derived_id
from stepwatch.wire.times import WALL_CLOCK_MICROS, first_start_micros
from stepwatch.wire.v1.payload_pb2 import Op, Payload, Step, Trace
from stepwatch.wire.v1.step_stats_pb2 import StepStats

# A stored slice is known by its index, so another size would double ops on a second import.
SLICE_BYTES = 4 << 20
# What an op's numbers and framing add to its names.
_OP_BYTES = 40
_TELLING_EVENTS = 100
_TFPROF_PROCESS = re.compile(r"Op (?:scheduling|execution) threads|Scope:|Code:")

Traces = Iterator[tuple[Origin, Trace]]
# An event file also gives payloads of memory, which go on the steps topic.
TracesAndMemory = Iterator[tuple[Origin, Trace | Payload]]


def read_traces(
    content: Content, place: Placement, note: Callable[[str], None], measured: set[tuple[str, int]]
) -> TracesAndMemory | None:
    """None unless it is an event file, an XPlane or a Chrome trace.

    `measured` has the run and start of steps that came as StepStats, whose timelines add nothing.
    """
    if is_event_file(content.head) or (place.is_named_as_events and len(content.head) < 32):
        return _logged(content, place.in_log(), note, measured)
    if is_xplane(content.head):
        return _profiled(list(read_xplane(content.whole())), place, note)
    if is_chrome_trace(content.head):
        return _chrome(ChromeTrace(content), place, note, measured)
    return None


def stats_trace(
    stats: StepStats,
    place: Placement,
    number: int | None,
    measured: set[tuple[str, int]],
    logged_at_micros: int | None = None,
) -> tuple[Origin, Trace]:
    origin, start = place.origin(), first_start_micros(stats)
    step = _step(origin, place, number, stats.SerializeToString(deterministic=True))
    step.started_at_micros = start or logged_at_micros or place.saved_at_micros()
    step.dated_by_file = not (start or logged_at_micros)
    if start:
        measured.add((origin.run, start))
    return origin, Trace(step=step, step_stats=stats)


def _step(origin: Origin, place: Placement, number: int | None, *content: object) -> Step:
    step_id = derived_id(origin.job, origin.run, origin.worker, place.phase, number, *content)
    return Step(id=step_id, number=number, phase=place.phase)


def _logged(
    content: Content, place: Placement, note: Callable[[str], None], measured: set[tuple[str, int]]
) -> TracesAndMemory:
    # It needs the table reader, whose libraries the slim client lacks.
    from stepwatch.importers.traces.logged import read_logged

    for item in read_logged(content, place, note):
        if isinstance(item, LoggedStep):
            yield stats_trace(item.stats, place, item.number, measured, item.logged_at_micros)
        else:
            yield item


def _chrome(
    trace: ChromeTrace,
    place: Placement,
    note: Callable[[str], None],
    measured: set[tuple[str, int]],
) -> Traces:
    rest = trace.events()
    first = list(islice(rest, _TELLING_EVENTS))
    events = chain(first, rest)
    if not _is_timeline(first):
        yield from _profiled(list(read_kineto_events(events, trace.header)), place, note)
        return
    steps = read_timeline(events, SLICE_BYTES)
    # The number in a merged file's name is that of no one step.
    number = place.profile_number() if len(steps) == 1 else None
    new = [step for step in steps if (place.origin().run, step.start_micros) not in measured]
    if len(new) < len(steps):
        note(f"left out {len(steps) - len(new)} step(s) that another file has in full")
    for step in new:
        yield from _timeline(step, place, number)


def _is_timeline(events: list[dict[str, Any]]) -> bool:
    """Raises for the look-alikes, whose events mean something else."""
    named = (event for event in events if event.get("name") == "process_name")
    processes = [str(event_args(event).get("name")) for event in named]
    if any(name == "Allocators" or name.endswith(" Compute") for name in processes):
        return True
    if any(_TFPROF_PROCESS.match(name) for name in processes):
        raise BadInputError(
            "it is a view drawn by tfprof, not a timeline: import the RunMetadata that it shows"
        )
    if any(re.search("/host:|/device:", name) for name in processes):
        raise ViewerTraceError(
            "it is the TensorFlow 2 profiler's trace-viewer JSON, not a timeline: "
            "import the .xplane.pb that was written with it"
        )
    return any(event.get("cat") == "Op" for event in events)


def _timeline(timeline: TimelineStep, place: Placement, number: int | None) -> Traces:
    origin, start, first = place.origin(), timeline.start_micros, next(timeline.slices)
    content = first.SerializeToString(deterministic=True)
    step = _step(origin, place, number, content, timeline.duration_micros)
    step.started_at_micros = start if start >= WALL_CLOCK_MICROS else place.saved_at_micros()
    step.dated_by_file = start < WALL_CLOCK_MICROS
    step.duration_nanos = timeline.duration_micros * 1000
    for index, stats in enumerate(chain([first], timeline.slices)):
        yield origin, Trace(step=step, index=index, step_stats=stats)


def _profiled(steps: list[ProfiledStep], place: Placement, note: Callable[[str], None]) -> Traces:
    if empty := sum(not step.ops for step in steps):
        note(f"{empty} of its {len(steps)} step(s) have no ops: the profiler recorded none in them")
    if len(steps) == 1 and steps[0].number is None:
        steps = [replace(steps[0], number=place.profile_number())]
    for profiled in steps:
        origin = place.profile_origin(profiled.rank)
        step = _step(
            origin, place, profiled.number, profiled.started_at_micros, profiled.fingerprint
        )
        # Off the wall clock, the steps keep their distances and the last begins at the file's time.
        before_last_micros = (steps[-1].offset_nanos - profiled.offset_nanos) // 1000
        step.started_at_micros = profiled.started_at_micros or max(
            place.saved_at_micros() - before_last_micros, 1
        )
        step.dated_by_file = not profiled.started_at_micros
        if profiled.duration_nanos is not None:
            step.duration_nanos = profiled.duration_nanos
        step.memory.extend(profiled.memory)
        for index, ops in enumerate(_slices(profiled.ops)):
            yield origin, Trace(step=step, index=index, ops=ops)


def _slices(ops: Iterable[Op]) -> Iterator[list[Op]]:
    """At least one, so that a step without ops is stored too."""
    taken: list[Op] = []
    size = 0
    for op in ops:
        if size >= SLICE_BYTES:
            yield taken
            taken, size = [], 0
        taken.append(op)
        size += len(op.node) + len(op.op_type) + _OP_BYTES
    yield taken
