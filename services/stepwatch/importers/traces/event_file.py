"""The step stats in a TensorBoard event file, read one record at a time."""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from stepwatch.errors import BadInputError
from stepwatch.importers.content import MAX_FILE_BYTES, Content
from stepwatch.importers.errors import NoStepsError
from stepwatch.importers.traces.step_stats import has_nodes
from stepwatch.wire.times import LATEST_MICROS
from stepwatch.wire.v1.event_file_pb2 import LoggedEvent
from stepwatch.wire.v1.step_stats_pb2 import RunMetadata, StepStats

# A record is its length, the length's checksum, the data, and the data's checksum.
_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
# The key of `wall_time`, with which an event begins and a TFRecord of examples does not.
_EVENT_START = b"\x09"
_VERSION = b"\x1a\x0dbrain.Event:"


@dataclass(frozen=True)
class LoggedStep:
    number: int | None
    logged_at_micros: int | None
    stats: StepStats


def is_event_file(head: bytes) -> bool:
    """Either sign is enough, so that damage to the other is reported as damage."""
    data = head[_HEADER.size : _HEADER.size + 32]
    if _VERSION in data:
        return True
    return data.startswith(_EVENT_START) and _checksum(head[:8]) == _HEADER.unpack_from(head)[1]


def read_event_file(content: Content, note: Callable[[str], None]) -> Iterator[LoggedStep]:
    """Gives every sound step that it can reach, and only then raises `BadInputError` for damage.

    A file that ends in the middle of a record is still being written: `note` is told.
    """
    faults: list[str] = []
    has_steps = False
    for offset, data in _records(content, faults, note):
        try:
            step = _step(LoggedEvent.FromString(data))
        except (DecodeError, UnicodeDecodeError):
            faults.append(f"the record at byte {offset:,} is not a valid event")
            continue
        if step is not None:
            has_steps = True
            yield step
    if faults:
        more = f", and {len(faults) - 1:,} more record(s) are bad" if faults[1:] else ""
        kept = "; the sound steps were kept" if has_steps else ""
        raise BadInputError(f"the event file is damaged: {faults[0]}{more}{kept}")
    if not has_steps:
        raise NoStepsError("the event file holds no step stats (add_run_metadata writes them)")


def _records(
    content: Content, faults: list[str], note: Callable[[str], None]
) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while header := content.read(_HEADER.size):
        if len(header) < _HEADER.size:
            break
        length, checksum = _HEADER.unpack(header)
        # Without a length that can be trusted, the next record cannot be found.
        if _checksum(header[:8]) != checksum:
            faults.append(f"the length at byte {offset:,} fails its checksum")
            return
        if length > MAX_FILE_BYTES:
            faults.append(f"the record at byte {offset:,} is over {MAX_FILE_BYTES >> 30} GiB long")
            return
        data, footer = content.read(length), content.read(_CHECKSUM_BYTES)
        if len(data) < length or len(footer) < _CHECKSUM_BYTES:
            break
        if _checksum(data) == int.from_bytes(footer, "little"):
            yield offset, data
        else:
            faults.append(f"the record at byte {offset:,} fails its checksum")
        offset += _HEADER.size + length + _CHECKSUM_BYTES
    if header:
        note("it ends in the middle of a record; import it again when more has been written")


def _step(event: LoggedEvent) -> LoggedStep | None:
    stats = RunMetadata.FromString(event.tagged_run_metadata.run_metadata).step_stats
    if not has_nodes(stats):
        return None
    in_tag = re.findall(r"[0-9]+", event.tagged_run_metadata.tag)
    number = event.step or (int(in_tag[-1]) if in_tag and len(in_tag[-1]) <= 18 else None)
    micros = event.wall_time * 1e6
    return LoggedStep(number, int(micros) if 1 <= micros < LATEST_MICROS else None, stats)


def _checksum(data: bytes) -> int:
    # It comes with kafka-python, which a training job need not have installed.
    from crc32c import crc32c

    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
