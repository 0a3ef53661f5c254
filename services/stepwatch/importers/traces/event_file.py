"""The step stats and scalars in a TensorBoard event file, read one record at a time."""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from google.protobuf.message import DecodeError

from stepwatch.errors import BadInputError
from stepwatch.importers.content import MAX_FILE_BYTES, Content
from stepwatch.importers.traces.step_stats import has_nodes
from stepwatch.wire.times import LATEST_MICROS
from stepwatch.wire.v1.event_file_pb2 import LoggedEvent, LoggedValue
from stepwatch.wire.v1.step_stats_pb2 import RunMetadata, StepStats
from stepwatch.wire.v1.tensor_pb2 import (
    DT_DOUBLE,
    DT_FLOAT,
    DT_INT32,
    DT_INT64,
    DT_UINT32,
    DT_UINT64,
)

# A record is its length, the length's checksum, the data, and the data's checksum.
_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
# The key of `wall_time`, with which an event begins and a TFRecord of examples does not.
_EVENT_START = b"\x09"
_VERSION = b"\x1a\x0dbrain.Event:"
# Where a tensor of each type has its numbers, and how it packs them otherwise.
_NUMBERS: dict[int, tuple[str, str]] = {
    DT_FLOAT: ("float_val", "<f"),
    DT_DOUBLE: ("double_val", "<d"),
    DT_INT32: ("int_val", "<i"),
    DT_INT64: ("int64_val", "<q"),
    DT_UINT32: ("uint32_val", "<I"),
    DT_UINT64: ("uint64_val", "<Q"),
}


@dataclass(frozen=True)
class LoggedStep:
    number: int | None
    logged_at_micros: int | None
    stats: StepStats


class Scalar(NamedTuple):
    tag: str
    step: int
    at_micros: int | None
    value: float


class DamagedError(BadInputError):
    """Some of an event file's records cannot be read."""


def is_event_file(head: bytes) -> bool:
    """Either sign is enough, so that damage to the other is reported as damage."""
    data = head[_HEADER.size : _HEADER.size + 32]
    if _VERSION in data:
        return True
    return data.startswith(_EVENT_START) and _checksum(head[:8]) == _HEADER.unpack_from(head)[1]


def read_event_file(content: Content, note: Callable[[str], None]) -> Iterator[LoggedStep | Scalar]:
    """Gives everything sound that it can reach, and only then raises `DamagedError`.

    A file that ends in the middle of a record is still being written: `note` is told.
    """
    faults: list[str] = []
    for offset, data in _records(content, faults, note):
        try:
            event = LoggedEvent.FromString(data)
            step = _step(event) if event.HasField("tagged_run_metadata") else None
        except (DecodeError, UnicodeDecodeError):
            faults.append(f"the record at byte {offset:,} is not a valid event")
            continue
        if step is not None:
            yield step
        for value in event.summary.value:
            if (number := _number(value)) is not None:
                yield Scalar(value.tag, event.step, _logged_at_micros(event), number)
    if faults:
        more = f", and {len(faults) - 1:,} more record(s) are bad" if faults[1:] else ""
        raise DamagedError(f"the event file is damaged: {faults[0]}{more}")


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
    return LoggedStep(number, _logged_at_micros(event), stats)


def _logged_at_micros(event: LoggedEvent) -> int | None:
    micros = event.wall_time * 1e6
    return int(micros) if 1 <= micros < LATEST_MICROS else None


def _number(value: LoggedValue) -> float | None:
    """None unless it is exactly one number."""
    if value.HasField("simple_value"):
        return value.simple_value
    if value.tensor.dtype not in _NUMBERS:
        return None
    field, packing = _NUMBERS[value.tensor.dtype]
    if len(value.tensor.tensor_content) == struct.calcsize(packing):
        return float(struct.unpack(packing, value.tensor.tensor_content)[0])
    numbers = getattr(value.tensor, field)
    return float(numbers[0]) if len(numbers) == 1 else None


def _checksum(data: bytes) -> int:
    # It comes with kafka-python, which a training job need not have installed.
    from crc32c import crc32c

    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
