"""A table's readings into payloads, with identities that a second import repeats."""

import re
import sqlite3
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from operator import attrgetter
from typing import TypeVar

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.importers.json_records import keyword
from stepwatch.importers.tables.cells import Table
from stepwatch.importers.tables.grouping import Grouping, is_sample
from stepwatch.importers.tables.numbers import DURATIONS, read_numbers, read_whole_numbers
from stepwatch.importers.tables.readings import Reading
from stepwatch.importers.tables.step_file import Step, StepFile
from stepwatch.importers.tables.times import read_times
from stepwatch.importers.traces.placement import Labels
from stepwatch.wire.clocks import ELAPSED_METHOD
from stepwatch.wire.envelope import Origin, check_name
from stepwatch.wire.ids import derived_id
from stepwatch.wire.phase import parse_phase
from stepwatch.wire.times import LATEST_MICROS, WALL_CLOCK_MICROS, YEAR_2000_MICROS
from stepwatch.wire.v1 import payload_pb2
from stepwatch.wire.v1.payload_pb2 import PHASE_TRAIN, Payload, Phase

_STEPS_AT_ONCE = 10_000
_ROWS_AT_ONCE = 50_000
_Label = TypeVar("_Label")
_LONGEST_MS = LATEST_MICROS // 10_000
_WHOLE_WITH_POINT = re.compile(r"([0-9]+)\.0")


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


def read_steps(table: Table, labels: Labels, default_run: str) -> Iterator[tuple[Origin, Payload]]:
    r = _Rows(table, labels, default_run)
    if None in r.numbers:
        line = table.lines[r.numbers.index(None)]
        raise BadInputError(f"line {line} has no step: give it one, or remove the row")
    names = (table.lines, r.jobs, r.runs, r.workers, r.phases, r.numbers, r.times, r.allocators)
    cells = zip(*names, *zip(*r.sizes, strict=True), r.nanos, r.gaps, r.waits, strict=True)
    return make_payloads(map(Reading._make, cells))


class _Rows:
    """Every column, checked and with its defaults."""

    def __init__(self, table: Table, labels: Labels, default_run: str) -> None:
        self.table = table
        self.numbers = read_whole_numbers(table, "step")
        self.times = read_times(table)
        self.has_times = any(self.times)
        self.nanos, self.gaps, self.waits = (_read_nanos(table, column) for column in DURATIONS)
        sizes = (read_whole_numbers(table, f"{size}_bytes") for size in ("peak", "held", "limit"))
        self.sizes = list(zip(*sizes, strict=True))
        self.jobs = self._names("job", None, labels.job)
        self.runs = self._names("run", labels.run, default_run)
        self.workers = self._names("worker", labels.worker, "0")
        self.phases = self._labels("phase", labels.phase, PHASE_TRAIN, _phase)
        allocators = self._names("allocator", None, "host")
        self.allocators = [
            None if sizes == (None, None, None) else allocator
            for allocator, sizes in zip(allocators, self.sizes, strict=True)
        ]

    def _names(self, column: str, flag: str | None, default: str) -> list[str]:
        return self._labels(column, flag, default, lambda cell: _name(column, cell))

    def _labels(
        self, column: str, flag: _Label | None, default: _Label, parse: Callable[[str], _Label]
    ) -> list[_Label]:
        cells = self.table.columns.get(column)
        if flag is not None or cells is None:
            return [default if flag is None else flag] * len(self.table.lines)
        parsed = {}
        for cell in dict.fromkeys(cells):
            try:
                parsed[cell] = parse(cell) if cell else default
            except BadInputError as error:
                line = self.table.lines[cells.index(cell)]
                raise BadInputError(f"line {line}: {error}") from error
        return [parsed[cell] for cell in cells]


def _read_nanos(table: Table, column: str) -> list[int | None]:
    numbers = read_numbers(table, column, below=_LONGEST_MS)
    return [None if ms is None else round(ms * 1_000_000) for ms in numbers]


def _name(column: str, cell: str) -> str:
    check_name(column, name := unicodedata.normalize("NFC", cell))
    # pandas writes ranks as 1.0 once a column has a gap.
    if column == "worker" and (whole := _WHOLE_WITH_POINT.fullmatch(name)):
        return whole[1]
    if column == "allocator" and re.fullmatch(r"host|heap|pool|cuda:[0-9]+", keyword(name)):
        return keyword(name)
    return name


def _phase(cell: str) -> Phase:
    return parse_phase(keyword(cell[:60]))
