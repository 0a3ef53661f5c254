"""A file of any format into payloads, each with the run that it belongs to."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from stepwatch.importers.content import HEAD_BYTES, Content, open_content, read_whole
from stepwatch.importers.errors import UnknownFormatError
from stepwatch.importers.json_records import first_names
from stepwatch.importers.operations import read_operations
from stepwatch.importers.snapshots.memory_snapshot import read_snapshot
from stepwatch.importers.snapshots.plain_pickle import is_pickle
from stepwatch.importers.tables.reader import default_run, read_readings
from stepwatch.importers.tables.steps import make_payloads
from stepwatch.importers.tables.text import Text
from stepwatch.importers.traces.formats import read_traces, stats_trace
from stepwatch.importers.traces.placement import Labels, Placement, number_in_name
from stepwatch.importers.traces.step_stats import parse_binary, parse_step_stats
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_OPERATIONS, TOPIC_STEP_STATS, TOPIC_STEPS, Topic
from stepwatch.wire.v1.payload_pb2 import Payload
from stepwatch.wire.v1.step_stats_pb2 import StepStats

_TRACE_FIELD = re.compile(r'\bnode(?:_s|S)tats[\\"\s]*[:{<]')
# A trace with no nodes, whose reader says so.
_TRACE_START = re.compile(
    r'(?:[\s{"\\]|#[^\n]*\n)*(?:\}\s*\Z|(?:dev|step|cost|partition|function|session)'
    r'_?(?i:stats|graphs?|metadata)[\\"\s]*[:{<])'
)
_CONTROL = re.compile("[\x01-\x06\x0e-\x19\x1c\x1d]")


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
            with content.saved() as saved:
                yield from _read_saved(content, saved, place, note, measured)
            return
        for origin, found in traces:
            if isinstance(found, Payload):
                yield Piece(origin, TOPIC_STEPS, found)
            else:
                yield Piece(origin, TOPIC_STEP_STATS, Payload(traces=[found]))


def _read_saved(
    content: Content,
    saved: Path,
    place: Placement,
    note: Callable[[str], None],
    measured: set[tuple[str, int]],
) -> Iterator[Piece]:
    path, labels, text = place.path, place.labels, Text(saved)
    names = first_names(text.head)
    if "operation" in names and "peakbytes" not in names:
        origin = Origin(labels.job, labels.run or default_run(path), labels.worker or "0")
        for payload in read_operations(text.chunks(), origin, labels.phase):
            yield Piece(origin, TOPIC_OPERATIONS, payload)
    elif _may_be_step_stats(content, text):
        origin, trace = stats_trace(_step_stats(saved), place, number_in_name(path), measured)
        yield Piece(origin, TOPIC_STEP_STATS, Payload(traces=[trace]))
    else:
        for origin, payload in make_payloads(read_readings(text, path, labels, note)):
            yield Piece(origin, TOPIC_STEPS, payload)


def _may_be_step_stats(content: Content, text: Text) -> bool:
    if not text.head.strip():
        return len(content.head) < HEAD_BYTES
    start = text.head[:4096]
    # A log may have a few stray bytes. A binary StepStats starts with a line feed.
    is_binary = len(_CONTROL.findall(start)) * 50 > len(start) or (
        content.head.startswith(b"\n") and _CONTROL.search(start, 0, 256)
    )
    return bool(
        is_binary or _TRACE_START.match(start) or _TRACE_FIELD.search(text.head, 0, 1 << 16)
    )


def _step_stats(saved: Path) -> StepStats:
    content = read_whole(saved)
    try:
        # An empty first field, which would pass for a line feed in UTF-16.
        return parse_binary(content) if content.startswith(b"\n\0") else parse_step_stats(content)
    except UnknownFormatError as error:
        raise UnknownFormatError(f"{error}, nor an event file or an XPlane") from error
