"""A file of any format into payloads, each with the run that it belongs to."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from stepwatch.importers.content import as_exported_text, open_content
from stepwatch.importers.errors import UnknownFormatError
from stepwatch.importers.json_records import first_names
from stepwatch.importers.operations import read_operations
from stepwatch.importers.snapshots.memory_snapshot import read_snapshot
from stepwatch.importers.snapshots.plain_pickle import is_pickle
from stepwatch.importers.tables.cells import Table, read_csv_table, read_json_table
from stepwatch.importers.tables.steps import read_steps
from stepwatch.importers.traces.formats import read_traces, stats_trace
from stepwatch.importers.traces.placement import Labels, Placement, number_in_name
from stepwatch.importers.traces.step_stats import parse_step_stats
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_OPERATIONS, TOPIC_STEP_STATS, TOPIC_STEPS, Topic
from stepwatch.wire.v1.payload_pb2 import Payload
from stepwatch.wire.v1.step_stats_pb2 import StepStats

_TRACE_FIELD = re.compile(r'\bnode(?:_s|S)tats[\\"\s]*[:{<]')


@dataclass(frozen=True)
class Piece:
    origin: Origin
    topic: Topic
    payload: Payload


def read_file(
    path: Path,
    labels: Labels,
    note: Callable[[str], None] = lambda _: None,
    measured: set[tuple[str, int]] | None = None,
) -> Iterator[Piece]:
    """Raises `BadInputError`, perhaps after some pieces. Neither it nor a note repeats the path.

    A step's id comes from its content and labels, so a second import adds nothing. Files that
    share a `measured` set do not store one step from both its StepStats and its timeline.
    """
    place, measured = Placement.of(path, labels), set() if measured is None else measured
    with open_content(path) as content:
        traces = read_traces(content, place, note, measured)
        if traces is None and is_pickle(content.head):
            origin, payload = read_snapshot(content, place)
            yield Piece(origin, TOPIC_STEPS, payload)
            return
        if traces is None:
            yield from _read_whole(content.whole(), place, measured)
            return
        for origin, trace in traces:
            yield Piece(origin, TOPIC_STEP_STATS, Payload(traces=[trace]))


def _read_whole(
    content: bytes, place: Placement, measured: set[tuple[str, int]]
) -> Iterator[Piece]:
    path, labels = place.path, place.labels
    text = as_exported_text(content) or ""
    names = first_names(text)
    stem = Path(re.sub(r"(?i)\.gz$", "", path.name)).stem
    if "operation" in names and "peakbytes" not in names:
        origin = Origin(labels.job, labels.run or stem, labels.worker or "0")
        for payload in read_operations(text, origin, labels.phase):
            yield Piece(origin, TOPIC_OPERATIONS, payload)
        return
    if table := _step_table(text, names):
        for origin, payload in read_steps(table, labels, stem):
            yield Piece(origin, TOPIC_STEPS, payload)
        return
    stats = _step_stats(content, is_text=bool(text))
    origin, trace = stats_trace(stats, place, number_in_name(path), measured)
    yield Piece(origin, TOPIC_STEP_STATS, Payload(traces=[trace]))


def _step_table(text: str, json_names: set[str]) -> Table | None:
    if json_names & {"step", "peakbytes"} and not json_names & {"stepstats", "devstats"}:
        return read_json_table(text)
    # A trace's labels list their inputs between commas, and one may be called `step`.
    if json_names or _TRACE_FIELD.search(text, 0, 1 << 16):
        return None
    return read_csv_table(text)


def _step_stats(content: bytes, is_text: bool) -> StepStats:
    try:
        return parse_step_stats(content)
    except UnknownFormatError as error:
        others = "a table with step and peak_bytes columns, nor a profiler's trace"
        raise UnknownFormatError(
            f"{error}, nor {others if is_text else 'an event file or an XPlane'}"
        ) from error
