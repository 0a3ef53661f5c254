"""Which readings are one step. That hangs only on earlier readings, so a file may grow."""

from collections.abc import Iterator
from itertools import count

from stepwatch.errors import BadInputError
from stepwatch.importers.tables.readings import Reading
from stepwatch.importers.tables.step_file import Key, Step, StepFile, Values
from stepwatch.wire.envelope import Origin
from stepwatch.wire.times import YEAR_2000_MICROS
from stepwatch.wire.v1.payload_pb2 import Phase

# Each series costs memory until the file ends. It is one allocator of one worker in one phase.
MOST_SERIES = 100_000
MOST_ALLOCATORS = 1_000
# A logger may stamp each allocator's row as it writes it.
_SAME_STEP_MICROS = 10_000_000
_NO_DURATIONS = (None, None, None)


def is_sample(step: Step) -> bool:
    return step.number is None and next(iter(step.rows.values()))[3:] == _NO_DURATIONS


class Grouping:
    """Adds a table's readings to the steps in `file`."""

    def __init__(self, file: StepFile) -> None:
        # A step's `worker` is an index into these.
        self.origins: list[Origin] = []
        self.has_times = False
        self._file = file
        self._ids = count()
        self._workers: dict[tuple[str, str, str], _Worker] = {}
        self._series = 0
        self._line_without_time: int | None = None

    def add(self, reading: Reading) -> None:
        values = reading[8:]
        if reading.step is None and reading.allocator is None and values[3:] == _NO_DURATIONS:
            return
        worker = self._workers.get(reading[1:4]) or self._add_worker(reading[1:4])
        series = len(worker.last_ids)
        step = worker.add(reading, values)
        if len(worker.last_ids) > series:
            self._count_series(reading.line)
        if reading.at_micros is not None:
            self.has_times = True
        elif step and len(step.rows) == 1 and self._line_without_time is None:
            self._line_without_time = reading.line
        if self.has_times and self._line_without_time is not None:
            raise BadInputError(
                f"line {self._line_without_time}: the time is missing, and other rows have one: "
                "fill it in, or remove the column"
            )

    def _add_worker(self, names: tuple[str, str, str]) -> "_Worker":
        worker = self._workers[names] = _Worker(len(self.origins), self._file, self._ids)
        self.origins.append(Origin(*names))
        return worker

    def _count_series(self, line: int) -> None:
        self._series += 1
        if self._series > MOST_SERIES:
            raise BadInputError(
                f"line {line}: the table has over {MOST_SERIES:,} combinations of job, run, "
                "worker, phase and allocator: check that those columns hold names, or split it"
            )


class _Worker:
    """Searches the file only for a number that may have come before, other than just now."""

    __slots__ = (
        *("_count", "_file", "_ids", "_index", "_newest_id", "_only_id", "_previous", "_ranges"),
        "last_ids",
    )

    def __init__(self, index: int, file: StepFile, ids: Iterator[int]) -> None:
        # The step that each allocator was last added to.
        self.last_ids: dict[tuple[Phase, str | None], int] = {}
        self._index, self._file, self._ids = index, file, ids
        self._count = 0
        self._previous: Step | None = None
        self._newest_id = -1
        # The latest step whose number was outside the range of those before it.
        self._only_id = -1
        self._ranges: dict[Phase, tuple[int, int]] = {}

    def add(self, reading: Reading, values: Values) -> Step | None:
        """The step that took the reading, or None if it repeats an earlier one."""
        phase, number, allocator = reading.phase, reading.step, reading.allocator
        if number is None:
            step = self._continued(reading, values) or self._begin(reading)
        elif self._widen_range(phase, number):
            step = self._begin(reading)
            self._only_id = step.id
        else:
            key = (self._index, phase, number)
            twin = self._find_twin(key, reading.at_micros)
            if twin and allocator not in twin.rows:
                step = twin
            elif twin and twin.rows[allocator][:4] == values[:4]:
                return None
            else:
                copy = twin.copy + 1 if twin else 0
                step = self._find_room(key, reading) or self._begin(reading, copy)
            if len(step.rows) == MOST_ALLOCATORS:
                raise BadInputError(
                    f"line {reading.line}: step {number} has over {MOST_ALLOCATORS:,} allocators: "
                    "check that the allocator column holds their names"
                )
        step.rows[allocator] = values
        self._file.save(step)
        self.last_ids[phase, allocator] = step.id
        self._previous = step
        return step

    def _begin(self, reading: Reading, copy: int = 0) -> Step:
        micros = reading.at_micros or YEAR_2000_MICROS + self._count * 1_000_000
        self._count += 1
        self._newest_id = next(self._ids)
        return Step(self._newest_id, self._index, reading.phase, reading.step, micros, copy, {})

    def _widen_range(self, phase: Phase, number: int) -> bool:
        """Whether the number is outside the range so far, and so is surely new."""
        if (known := self._ranges.get(phase)) is None:
            self._ranges[phase] = (number, number)
        elif number > known[1]:
            self._ranges[phase] = (known[0], number)
        elif number < known[0]:
            self._ranges[phase] = (number, known[1])
        else:
            return False
        return True

    def _continued(self, reading: Reading, values: Values) -> Step | None:
        """The previous step or sample, if this reading with no number is one more allocator."""
        step = self._previous
        if step is None or step.number is not None or step.phase != reading.phase:
            return None
        is_same_moment = reading.at_micros in (None, step.start_micros)
        is_other_allocator = (
            reading.allocator is not None
            and reading.allocator not in step.rows
            and None not in step.rows
            and len(step.rows) < MOST_ALLOCATORS
        )
        if is_same_moment and is_other_allocator:
            return step if is_sample(step) == (values[3:] == _NO_DURATIONS) else None
        return None

    def _get_previous(self, key: Key) -> Step | None:
        step = self._previous
        return step if step and step.number == key[2] and step.phase == key[1] else None

    def _find_twin(self, key: Key, start_micros: int | None) -> Step | None:
        """The last step with this number and start."""
        if start_micros is None:
            return None
        if (previous := self._get_previous(key)) and previous.id == self._newest_id:
            if previous.start_micros == start_micros:
                return previous
            if previous.id == self._only_id:
                return None
        return self._file.find_last_at(key, start_micros)

    def _find_room(self, key: Key, reading: Reading) -> Step | None:
        """The step that this reading gives one more allocator."""
        allocator, start = reading.allocator, reading.at_micros
        after = self.last_ids.get((reading.phase, allocator), -1)
        previous = self._get_previous(key)
        if (
            previous
            and (after >= 0 or allocator is None)
            and _has_room(previous, reading)
            and (previous.id == self._newest_id or previous == self._file.find_last(key))
        ):
            return previous
        if allocator is None or after == self._newest_id:
            return None
        if previous and previous.id == self._newest_id == self._only_id:
            return previous if _has_room(previous, reading) else None
        # A table may list one allocator after another. Each then passes the steps in order.
        span = None if start is None else (start - _SAME_STEP_MICROS, start + _SAME_STEP_MICROS)
        later = self._file.find_after(key, after, span)
        return next((step for step in later if _has_room(step, reading)), None)


def _has_room(step: Step, reading: Reading) -> bool:
    start = reading.at_micros
    if start is not None and abs(start - step.start_micros) > _SAME_STEP_MICROS:
        return False
    return reading.allocator not in step.rows
