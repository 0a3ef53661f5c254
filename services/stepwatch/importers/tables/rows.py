"""A table's rows as readings."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from stepwatch.errors import BadInputError
from stepwatch.importers.tables.columns import Column, Layout
from stepwatch.importers.tables.options import DURATIONS, MEMORY, SIZES, TableLabels
from stepwatch.importers.tables.readings import Reading
from stepwatch.importers.tables.sources import JsonTable, Table
from stepwatch.importers.tables.turns import Turns
from stepwatch.importers.tables.units import UnitError
from stepwatch.importers.tables.values import ReadCell, cell_reader, read_name
from stepwatch.wire.times import YEAR_2000_MICROS
from stepwatch.wire.v1.payload_pb2 import PHASE_TRAIN

_MEASURES = (*SIZES, *DURATIONS)


@dataclass(frozen=True)
class _Series:
    """A wide table has one for each run and allocator. Any other has one in all."""

    run: str
    allocator: str
    readers: list[tuple[str, ReadCell]]


class RowReader:
    """Good for one pass over the table."""

    def __init__(
        self, table: Table, layout: Layout, labels: TableLabels, run: str, turns: Turns | None
    ) -> None:
        self._table, self._layout, self._labels, self._turns = table, layout, labels, turns
        self._default_run = run
        self._is_strict = layout.is_strict
        self._has_steps = layout.has("step")
        # Loggers put other things between the records of training, such as a validation's results.
        self._needs_memory = isinstance(table, JsonTable) and layout.has(*MEMORY)
        flags = {"run": labels.run, "worker": labels.worker, "phase": labels.phase}
        self._columns = [c for c in layout.columns if flags.get(c.role) is None]
        self._shared = self._readers([c for c in self._columns if c.role not in _MEASURES])
        self._series = self._find_series()
        self._totals: dict[tuple[str, str], tuple[int, int]] = {}

    def readings(self, note: Callable[[str], None]) -> Iterator[Reading]:
        places = sorted({column.place for column in self._columns})
        width, left_out, first_left_out = len(self._table.names), 0, 0
        # The last whole row of each series, to tell by it whether the file's last cell is whole.
        latest: dict[str | None, list[str]] = {}
        for line, cells, is_ended in self._table.rows(places):
            if len(cells) != width and not self._fit(line, cells, is_ended, places[-1]):
                readings = None
            elif is_ended or self._is_strict:
                readings = self._read(line, cells)
            else:
                readings = self._read_last(line, cells, latest)
            if readings:
                if not self._is_strict and len(latest) < 4096:
                    latest[readings[0].allocator] = cells
                yield from readings
            elif readings is None:
                left_out, first_left_out = left_out + 1, first_left_out or line
        if left_out:
            note(f"left out {left_out:,} incomplete row(s), the first on line {first_left_out}")

    def _readers(self, columns: list[Column]) -> list[tuple[str, ReadCell]]:
        limit = self._labels.limit_bytes
        return [(c.role, cell_reader(self._table, self._layout, c, limit)) for c in columns]

    def _find_series(self) -> list[_Series]:
        measures = [column for column in self._columns if column.role in _MEASURES]
        keys = dict.fromkeys((c.run, c.allocator) for c in measures if c.role in MEMORY)
        runs = {run for run, _ in keys}
        keys.update({(c.run, ""): None for c in measures if c.run and c.run not in runs})
        is_one_run = len({run for run, _ in keys}) <= 1
        series = []
        for run, allocator in keys or [("", "")]:
            is_only = sum(other == run for other, _ in keys) <= 1
            columns = [
                column
                for column in measures
                if (column.run, column.allocator) == (run, allocator)
                or (column.role in DURATIONS and column.run in (run, ""))
                # One limit beside several allocators could be that of any.
                or (column.role == "limit" and column.is_chosen and is_only)
            ]
            if flag := self._labels.run:
                run = flag if is_one_run else f"{flag}/{run}"
            if is_only and self._labels.allocator:
                allocator = self._labels.allocator
            series.append(_Series(run and read_name("run", run), allocator, self._readers(columns)))
        return series

    def _fit(self, line: int, cells: list[str], is_ended: bool, last_place: int) -> bool:
        """Pads a short row. False if it is to be left out, as a logger's stray line is."""
        width = len(self._table.names)
        if any(cell.strip() for cell in cells[width:]):
            raise BadInputError(
                f"line {line} has {len(cells)} cells and the header {width}: "
                f"put quotes around values that hold {self._table.separator!r}"
            )
        if len(cells) < width:
            if self._is_strict and not is_ended:
                raise BadInputError(f"line {line} is cut short: complete or remove it")
            if not self._is_strict and len(cells) <= last_place + 1:
                return False
        cells += [""] * (width - len(cells))
        return True

    def _read_last(
        self, line: int, cells: list[str], latest: dict[str | None, list[str]]
    ) -> list[Reading] | None:
        """A last line with no line end may be cut anywhere, as by Ctrl-C."""
        try:
            readings = self._read(line, cells)
        except BadInputError as error:
            if not latest or isinstance(error, UnitError):
                raise
            return None
        place = len(self._table.names) - 1
        earlier = latest.get(readings[0].allocator) if readings else None
        is_read = any(column.place == place for column in self._columns)
        is_shorter = earlier and _whole_length(cells[place]) < _whole_length(earlier[place])
        return None if is_read and (is_shorter or not readings) else readings

    def _read(self, line: int, cells: list[str]) -> list[Reading] | None:
        labels, readings = self._labels, []
        row: dict[str, Any] | None = None
        for series in self._series:
            values = {role: read(line, cells) for role, read in series.readers}
            get = values.get
            level, peak, held = get("memory"), get("peak"), get("held")
            if level is not None:
                peak, held = level if peak is None else peak, level if held is None else held
            has_memory = peak is not None or held is not None
            if not (has_memory or self._is_strict):
                if all(get(role) is None for role in DURATIONS):
                    if self._turns:
                        read_time = dict(self._shared).get("time")
                        self._turns.next_allocator(read_time(line, cells) if read_time else None)
                    continue
                if self._needs_memory:
                    return None
            if row is None:
                row = {role: read(line, cells) for role, read in self._shared}
            step, micros = self._step(line, row), row.get("time")
            if micros is None and (elapsed := row.get("elapsed")) is not None:
                micros = YEAR_2000_MICROS + elapsed // 1000
            run = series.run or row.get("run") or self._default_run
            worker = labels.worker or row.get("worker")
            if process := row.get("process"):
                worker = read_name("worker", f"{worker}/{process}") if worker else process
            limit, allocator = get("limit"), None
            if has_memory or (self._is_strict and limit is not None):
                limit = labels.limit_bytes or limit
                allocator = self._allocator(series, row, micros)
            duration = get("duration")
            if (total := get("total_duration")) is not None and step is not None:
                duration = self._mean_duration((run, f"{worker} {allocator}"), step, total)
            readings.append(
                Reading(
                    line,
                    row.get("job") or labels.job,
                    run,
                    worker or "0",
                    labels.phase or row.get("phase") or PHASE_TRAIN,
                    step,
                    micros,
                    allocator,
                    peak,
                    held,
                    limit if allocator else None,
                    duration,
                    get("gap"),
                    get("sync_wait"),
                )
            )
        return readings

    def _step(self, line: int, row: dict[str, Any]) -> int | None:
        step: int | None = row.get("step")
        if step is None:
            if self._has_steps:
                raise BadInputError(f"line {line} has no step: give it one, or remove the row")
        elif (epoch := row.get("epoch")) is not None and row.get("epoch_steps"):
            step += (epoch - 1) * row["epoch_steps"]
            if epoch < 1 or step >= 1 << 63:
                raise BadInputError(f"line {line}: epoch {epoch} is out of range: count from 1")
        return step

    def _allocator(self, series: _Series, row: dict[str, Any], micros: int | None) -> str:
        if self._turns:
            return self._turns.next_allocator(micros)
        in_row = row.get("allocator") or row.get("gpu")
        if not in_row or series.allocator == "host":
            return series.allocator or self._layout.allocator
        if len(self._series) > 1 and series.allocator != "cuda:0":
            return f"{in_row}/{series.allocator or 'other'}"
        return str(in_row)

    def _mean_duration(self, series: tuple[str, str], step: int, total: int) -> int | None:
        """Of the steps since the previous row. It is unknown where the total was reset."""
        # A log that starts later may be of a resumed run, whose total began again.
        last_step, last_total = self._totals.get(series, (0 if step == 1 else step, 0))
        self._totals[series] = step, total
        if step <= last_step or total < last_total:
            return None
        return (total - last_total) // (step - last_step)


def _whole_length(cell: str) -> int:
    """Without the fraction, whose length varies in any log."""
    return len(re.sub(r"\.[0-9]*", "", cell.strip()))
