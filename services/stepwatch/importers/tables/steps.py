"""The rows of a step table into steps, with identities that a second import repeats."""

import re
import unicodedata
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

from stepwatch.errors import BadInputError
from stepwatch.importers.json_records import keyword
from stepwatch.importers.tables.cells import Table
from stepwatch.importers.tables.numbers import DURATIONS, read_numbers, read_whole_numbers
from stepwatch.importers.tables.times import read_times
from stepwatch.importers.traces.placement import Labels
from stepwatch.wire.envelope import Origin, check_name
from stepwatch.wire.ids import derived_id
from stepwatch.wire.phase import parse_phase
from stepwatch.wire.times import LATEST_MICROS, YEAR_2000_MICROS
from stepwatch.wire.v1.payload_pb2 import PHASE_TRAIN, Payload, Phase

_Label = TypeVar("_Label")

_STEPS_AT_ONCE = 10_000
_LONGEST_MS = LATEST_MICROS // 10_000
# A logger may stamp each allocator's row as it writes it.
_SAME_STEP_MICROS = 10_000_000
_WHOLE_WITH_POINT = re.compile(r"([0-9]+)\.0")


@dataclass(slots=True)
class _Step:
    number: int
    phase: Phase
    started_at_micros: int
    # Tells apart the steps that share a number and a start, as they can when times are coarse.
    copy: int
    place: int
    rows: tuple[int, ...]


def read_steps(table: Table, labels: Labels, default_run: str) -> Iterator[tuple[Origin, Payload]]:
    """Each worker's steps in time order. A `BadInputError` comes before the first payload."""
    rows = _Rows(table, labels, default_run)
    workers: defaultdict[tuple[str, str, str], _Worker] = defaultdict(lambda: _Worker(rows))
    for row, names in enumerate(zip(rows.jobs, rows.runs, rows.workers, strict=True)):
        workers[names].add(row)
    for origin, worker in [(Origin(*names), worker) for names, worker in workers.items()]:
        steps = sorted(worker.steps, key=attrgetter("started_at_micros"))
        for start in range(0, len(steps), _STEPS_AT_ONCE):
            yield origin, _payload(origin, steps[start : start + _STEPS_AT_ONCE], rows)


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


class _Worker:
    """Gathers rows into steps. A row's fate hangs only on earlier rows, so a file may grow."""

    def __init__(self, rows: _Rows) -> None:
        self.steps: list[_Step] = []
        self._rows = rows
        self._previous: _Step | None = None
        self._by_start: dict[tuple[Phase, int, int], _Step] = {}
        self._by_number: dict[tuple[Phase, int], list[_Step]] = {}
        self._last_place: dict[tuple[Phase, str | None], int] = {}

    def add(self, row: int) -> None:
        rows = self._rows
        phase, number, start = rows.phases[row], rows.numbers[row], rows.times[row]
        if number is None:
            line = rows.table.lines[row]
            raise BadInputError(f"line {line} has no step: give it one, or remove the row")
        twin = None if start is None else self._by_start.get((phase, number, start))
        if twin and any(self._is_repeat(row, other) for other in twin.rows):
            return
        step = twin if twin and self._has_room(twin, row) else self._find(row, phase, number)
        if step:
            step.rows += (row,)
        else:
            if start is None and rows.has_times:
                problem = "is no time, and other rows have one: fill it in, or remove the column"
                raise rows.table.refusal("started_at", row, problem)
            place = len(self.steps)
            micros = start or YEAR_2000_MICROS + place * 1_000_000
            step = _Step(number, phase, micros, twin.copy + 1 if twin else 0, place, (row,))
            self.steps.append(step)
            self._by_number.setdefault((phase, number), []).append(step)
            if start is not None:
                self._by_start[phase, number, start] = step
        self._last_place[phase, rows.allocators[row]] = step.place
        self._previous = step

    def _find(self, row: int, phase: Phase, number: int) -> _Step | None:
        """The step that this row gives one more allocator."""
        steps = self._by_number.get((phase, number))
        if not steps:
            return None
        allocator = self._rows.allocators[row]
        after = self._last_place.get((phase, allocator), -1)
        follows = steps[-1] is self._previous and (after >= 0 or allocator is None)
        if follows and self._has_room(steps[-1], row):
            return steps[-1]
        if allocator is None:
            return None
        # A table may list one allocator after another. Each then passes the steps in order.
        later = steps[bisect_right(steps, after, key=attrgetter("place")) :]
        return next((step for step in later if self._has_room(step, row)), None)

    def _has_room(self, step: _Step, row: int) -> bool:
        start, allocators = self._rows.times[row], self._rows.allocators
        if start is not None and abs(start - step.started_at_micros) > _SAME_STEP_MICROS:
            return False
        return all(allocators[other] != allocators[row] for other in step.rows)

    def _is_repeat(self, row: int, other: int) -> bool:
        rows = self._rows
        return all(
            cells[row] == cells[other] for cells in (rows.allocators, rows.sizes, rows.nanos)
        )


def _payload(origin: Origin, steps: list[_Step], rows: _Rows) -> Payload:
    payload = Payload()
    worker_id = derived_id(origin.job, origin.run, origin.worker)
    for step in steps:
        identity = f"{worker_id} {step.phase} {step.number} {step.started_at_micros} {step.copy}"
        message = payload.steps.add(
            id=derived_id(identity),
            number=step.number,
            phase=step.phase,
            started_at_micros=step.started_at_micros,
        )
        for row in step.rows:
            if (nanos := rows.nanos[row]) is not None:
                message.duration_nanos = max(nanos, message.duration_nanos)
            if (nanos := rows.gaps[row]) is not None:
                message.gap_nanos = max(nanos, message.gap_nanos)
            if (nanos := rows.waits[row]) is not None:
                message.sync_wait_nanos = max(nanos, message.sync_wait_nanos)
            if (allocator := rows.allocators[row]) is not None:
                peak, held, limit = rows.sizes[row]
                message.memory.add(
                    allocator=allocator,
                    peak_bytes=peak,
                    held_bytes=held,
                    limit_bytes=limit,
                    method="imported",
                )
    return payload
