"""A table or a log of any layout, as a stream of readings."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from stepwatch.errors import BadInputError
from stepwatch.importers.json_records import first_names, is_json
from stepwatch.importers.tables.advice import (
    column_flags,
    command,
    refuse_log,
    refuse_table,
)
from stepwatch.importers.tables.cells import find_table
from stepwatch.importers.tables.columns import (
    LAYOUTS,
    Layout,
    check_distinct,
    find_layout,
    find_place,
)
from stepwatch.importers.tables.guesses import LIKE_MEMORY
from stepwatch.importers.tables.options import DURATIONS, MEMORY, NAMES, TableLabels
from stepwatch.importers.tables.readings import Reading
from stepwatch.importers.tables.rows import RowReader
from stepwatch.importers.tables.sources import JsonTable, LogTable, Table
from stepwatch.importers.tables.text import Text
from stepwatch.importers.tables.turns import (
    MOST_GPUS,
    TimesOfRows,
    Turns,
    count_by_lines,
    count_by_models,
    count_by_size,
    turns_by_time,
)
from stepwatch.importers.tables.units import UnitError
from stepwatch.importers.traces.placement import Labels

_ROWS_TO_FIND_TURNS = 500


def default_run(path: Path) -> str:
    return Path(re.sub(r"(?i)\.gz$", "", path.name)).stem


def read_readings(
    text: Text, path: Path, given: Labels, note: Callable[[str], None] = lambda _: None
) -> Iterator[Reading]:
    """Raises `BadInputError`, perhaps after some readings, and always if there are none."""
    labels = given if isinstance(given, TableLabels) else TableLabels(**vars(given))
    table = _find_source(text, labels)
    if table is None:
        problem = "it is not a RunMetadata, a profiler's trace or a table"
        raise refuse_log(problem, text, path, labels)
    layout = _find_layout(table, path, labels)
    is_empty = True
    try:
        turns = _find_turns(table, layout, path, labels)
        for reading in RowReader(table, layout, labels, default_run(path), turns).readings(note):
            is_empty = False
            yield reading
    except UnitError as error:
        if isinstance(table, LogTable):
            raise BadInputError(f"{error}; name the group with one, as in memory_mib") from error
        raise refuse_table(str(error), table, path, labels) from error
    if is_empty and isinstance(table, LogTable):
        raise refuse_log("no line has a reading that fits the pattern", text, path, labels)
    if is_empty:
        raise BadInputError(f"the table has a header on line {table.line}, and no rows with values")


def _find_source(text: Text, labels: TableLabels) -> Table | None:
    if labels.pattern:
        return LogTable(text, labels.pattern)
    if is_json(text.head) or "peakbytes" in first_names(text.head):
        return JsonTable(text)
    for log in LAYOUTS["logs"]:
        if "mark" in log and re.search(log["mark"], text.head) and not labels.columns:
            return LogTable(text, re.compile(log["pattern"]))
    return find_table(text, labels.columns)


def _find_layout(table: Table, path: Path, labels: TableLabels) -> Layout:
    choices = list(labels.columns)
    if isinstance(table, LogTable):
        roles = {choice.role for choice in choices}
        choices += [choice for choice in table.choices if choice.role not in roles]
    layout = find_layout(table.names, choices)
    absent = [c.name for c in choices if c.name and find_place(table.names, c.name) is None]
    if absent:
        raise refuse_table(f"no one column is called {absent[0]!r}", table, path, labels)
    if layout is None or not layout.has(*MEMORY, *DURATIONS):
        problem = "it is not a RunMetadata, a profiler's trace or a table of a known layout"
        raise refuse_table(problem, table, path, labels)
    may_lose_memory = not (choices or layout.is_strict or layout.has(*MEMORY))
    if may_lose_memory and any(map(LIKE_MEMORY.search, table.names)):
        raise refuse_table("its columns of memory are not known ones", table, path, labels)
    if layout.has("total_duration") and not layout.has("step"):
        raise BadInputError("total_duration needs a step, to tell how many steps took that time")
    check_distinct(layout, table.line)
    layout = _check_gpu_column(table, layout)
    if isinstance(table, LogTable):
        layout = replace(layout, name="log")
    return replace(layout, allocator=labels.allocator or layout.allocator)


def _check_gpu_column(table: Table, layout: Layout) -> Layout:
    """In a table of one's own, `gpu` may be a utilization, and `index` a row's number."""
    column = next((c for c in layout.columns if c.role == "gpu" and not c.is_chosen), None)
    if column is None or layout.name == "nvidia-smi":
        return layout
    counts = Counter(islice(table.cells(column.place), _ROWS_TO_FIND_TURNS)).values()
    if len(counts) > MOST_GPUS or max(counts, default=1) == 1:
        return replace(layout, columns=tuple(c for c in layout.columns if c is not column))
    if max(counts) > min(counts) + 1 and column.name.lower() in ("gpu", "index"):
        raise BadInputError(
            f"the column {column.name!r} may not be a GPU's number: "
            f"give --column gpu={column.name} if it is, and --column gpu= if not"
        )
    return layout


def _find_turns(table: Table, layout: Layout, path: Path, labels: TableLabels) -> Turns | None:
    """How the rows divide between GPUs, if no column tells."""
    if labels.gpus:
        return Turns(labels.gpus) if labels.gpus > 1 else None
    is_one_series = sum(column.role in MEMORY for column in layout.columns) == 1
    if layout.name == "log" or not is_one_series or layout.has("step", *NAMES):
        return None
    seen = TimesOfRows()
    reader = RowReader(table, layout, labels, "first rows", seen)
    first = list(islice(reader.readings(lambda _: None), _ROWS_TO_FIND_TURNS))
    times, sizes = seen.times, [reading.peak_bytes or 0 for reading in first]
    turns = turns_by_time(times)
    # A clock of whole seconds also stamps several readings of one GPU alike.
    is_precise = any(micros % 1_000_000 for micros in times)
    if turns and is_precise and layout.name == "nvidia-smi":
        return turns
    if not turns and layout.name == "nvidia-smi":
        place = find_place(table.names, "name")
        models = [] if place is None else list(islice(table.cells(place), _ROWS_TO_FIND_TURNS))
        lines = [] if times else [reading.line for reading in first]
        if count := count_by_models(models) or count_by_lines(lines):
            return Turns(count)
    if count := turns.count if turns else count_by_size(times, sizes):
        flags = [*column_flags(labels.columns), "--gpus", str(count)]
        raise BadInputError(
            f"its rows seem to be of {count} GPUs in turn, and no column says which is which. "
            f"If they are one series, give --gpus 1. If not, run: {command(path, labels, flags)}"
        )
    return None
