"""Files and folders into payloads, each with the run that it belongs to."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from stepwatch.errors import BadInputError
from stepwatch.importers.content import as_exported_text, read_content
from stepwatch.importers.json_records import first_names
from stepwatch.importers.operations import read_operations
from stepwatch.importers.step_stats import parse_step_stats
from stepwatch.importers.step_tables import Labels as Labels
from stepwatch.importers.step_tables import read_steps
from stepwatch.importers.table import Table, read_csv_table, read_json_table
from stepwatch.wire.envelope import Origin
from stepwatch.wire.ids import derived_id
from stepwatch.wire.times import first_start_micros
from stepwatch.wire.v1.envelope_pb2 import TOPIC_OPERATIONS, TOPIC_STEP_STATS, TOPIC_STEPS, Topic
from stepwatch.wire.v1.payload_pb2 import PHASE_TRAIN, Payload, Step, Trace
from stepwatch.wire.v1.step_stats_pb2 import StepStats

_TRACE_FIELD = re.compile(r'\bnode(?:_s|S)tats[\\"\s]*[:{<]')


@dataclass(frozen=True)
class Piece:
    origin: Origin
    topic: Topic
    payload: Payload


def list_files(paths: Iterable[Path]) -> list[Path]:
    """Each file once, in natural order. Hidden files inside folders are passed over."""
    files: list[Path] = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        inside = (
            file
            for file in path.rglob("*")
            if file.is_file() and not any(p.startswith(".") for p in file.relative_to(path).parts)
        )
        files += sorted(inside, key=lambda f: re.sub(r"\d+", lambda n: n[0].zfill(20), str(f)))
    return list(dict.fromkeys(files))


def read_file(path: Path, labels: Labels) -> Iterator[Piece]:
    """Raises `BadInputError`, whose message does not repeat the path.

    A step's id comes from its content and labels, so a second import, in any format, adds nothing.
    """
    content = read_content(path)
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
    folder = Path(path.absolute().parent).resolve().name
    origin = Origin(labels.job, labels.run or folder or "import", labels.worker or "0")
    phase, number = labels.phase or PHASE_TRAIN, number_in_name(path)
    content = stats.SerializeToString(deterministic=True)
    step = Step(
        id=derived_id(origin.job, origin.run, origin.worker, phase, number, content),
        number=number,
        phase=phase,
        started_at_micros=first_start_micros(stats) or _saved_at_micros(path),
    )
    yield Piece(origin, TOPIC_STEP_STATS, Payload(traces=[Trace(step=step, step_stats=stats)]))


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
    except BadInputError as error:
        if is_text and "not a RunMetadata" in str(error):
            raise BadInputError(f"{error}, nor a table with step and peak_bytes columns") from error
        raise


def number_in_name(path: Path) -> int | None:
    numbers = re.findall(r"[0-9]+", path.name)
    return int(numbers[-1]) if numbers and int(numbers[-1]) < 1 << 63 else None


def _saved_at_micros(path: Path) -> int:
    return max(min(path.stat().st_mtime_ns, time.time_ns()) // 1000, 1)
