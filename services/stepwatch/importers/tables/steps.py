"""A table's readings into payloads, with identities that a second import repeats."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby
from operator import attrgetter

from stepwatch.errors import UnavailableError
from stepwatch.importers.tables.grouping import Grouping, is_sample
from stepwatch.importers.tables.readings import Reading
from stepwatch.importers.tables.step_file import Step, StepFile
from stepwatch.wire.clocks import ELAPSED_METHOD
from stepwatch.wire.envelope import Origin
from stepwatch.wire.ids import derived_id
from stepwatch.wire.times import WALL_CLOCK_MICROS, YEAR_2000_MICROS
from stepwatch.wire.v1 import payload_pb2
from stepwatch.wire.v1.payload_pb2 import Payload

_STEPS_AT_ONCE = 10_000
_ROWS_AT_ONCE = 50_000


def make_payloads(readings: Iterable[Reading]) -> Iterator[tuple[Origin, Payload]]:
    """Each worker's steps and samples in time order.

    It takes every reading before it yields anything, so a `BadInputError` stores nothing.
    """
    try:
        with closing(StepFile()) as file:
            grouping = Grouping(file)
            for reading in readings:
                grouping.add(reading)
            for worker, steps in groupby(file.read_all(), attrgetter("worker")):
                origin = grouping.origins[worker]
                for payload in _fill_payloads(origin, steps, grouping.has_times):
                    yield origin, payload
    except sqlite3.OperationalError as error:
        raise UnavailableError(
            f"cannot keep the table's rows in a temporary file ({error}): "
            "set TMPDIR to a folder with more room"
        ) from error


def _fill_payloads(origin: Origin, steps: Iterable[Step], has_times: bool) -> Iterator[Payload]:
    worker_id = derived_id(origin.job, origin.run, origin.worker)
    payload, count, rows = Payload(), 0, 0
    for step, name, copy in _name_steps(steps):
        start = step.start_micros
        message = (payload.samples if name == "sample" else payload.steps).add(
            # Stores hold these ids: never change what they are made of.
            id=derived_id(f"{worker_id} {step.phase} {name} {start} {copy}"),
            number=step.number,
            phase=step.phase,
            started_at_micros=start,
        )
        is_elapsed = has_times and YEAR_2000_MICROS <= start < WALL_CLOCK_MICROS
        _add_rows(message, step, ELAPSED_METHOD if is_elapsed else "imported")
        count, rows = count + 1, rows + len(step.rows)
        if count == _STEPS_AT_ONCE or rows >= _ROWS_AT_ONCE:
            yield payload
            payload, count, rows = Payload(), 0, 0
    if count:
        yield payload


def _name_steps(steps: Iterable[Step]) -> Iterator[tuple[Step, int | str, int]]:
    """Each with its number or else its kind, and what tells it from others with the same start.

    Without a number, an allocator's second reading of a moment is that moment's second step.
    """
    moment = None
    counts: dict[tuple[int, str, str | None], int] = {}
    for step in steps:
        if step.number is not None:
            yield step, step.number, step.copy
            continue
        if step.start_micros != moment:
            moment, counts = step.start_micros, {}
        kind = "sample" if is_sample(step) else "duration" if None in step.rows else "step"
        keys = [(step.phase, kind, allocator) for allocator in step.rows]
        copy = max([counts.get(key, 0) for key in keys])
        counts.update(dict.fromkeys(keys, copy + 1))
        yield step, kind, copy


def _add_rows(message: payload_pb2.Step, step: Step, method: str) -> None:
    for allocator, (peak, held, limit, duration, gap, wait) in step.rows.items():
        if duration is not None:
            message.duration_nanos = max(duration, message.duration_nanos)
        if gap is not None:
            message.gap_nanos = max(gap, message.gap_nanos)
        if wait is not None:
            message.sync_wait_nanos = max(wait, message.sync_wait_nanos)
        if allocator is not None:
            message.memory.add(
                allocator=allocator,
                peak_bytes=peak,
                held_bytes=held,
                limit_bytes=limit,
                method=method,
            )
