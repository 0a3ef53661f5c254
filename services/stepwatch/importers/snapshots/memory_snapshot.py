"""A saved PyTorch memory snapshot into a sample and a diagnosis of each device."""

from pathlib import Path
from typing import Any

from stepwatch.errors import BadInputError
from stepwatch.importers.content import MAX_FILE_BYTES, Content
from stepwatch.importers.errors import UnknownFormatError
from stepwatch.importers.snapshots.plain_pickle import load_plain
from stepwatch.importers.snapshots.segments import DeviceMemory, LiveBlocks, sum_segments
from stepwatch.importers.traces.placement import Placement
from stepwatch.wire.envelope import Origin
from stepwatch.wire.frames import is_users
from stepwatch.wire.ids import derived_id
from stepwatch.wire.times import LATEST_MICROS, WALL_CLOCK_MICROS
from stepwatch.wire.v1.payload_pb2 import SITE_KIND_ALLOCATES, Diagnosis, Payload

# The limits follow the size on disk, so that a small file cannot cost much. For each byte of gzip,
# a real snapshot has about 20 bytes and one object.
_MIN_BYTES, _BYTES_PER_BYTE = 4 << 20, 250
_MIN_OBJECTS, _OBJECTS_PER_BYTE, _MAX_OBJECTS = 200_000, 5, 30_000_000
_MAX_STACK_BYTES = 16 << 20
# What a frame's numbers and framing add to its names.
_FRAME_BYTES = 16
_TIE_MICROS = 10_000
_NOT_A_SNAPSHOT = "it is a pickle, but not a PyTorch memory snapshot"


def read_snapshot(content: Content, place: Placement) -> tuple[Origin, Payload]:
    """Raises `UnknownFormatError` for any other pickle, and `BadInputError` for a damaged one."""
    data, snapshot = _load(content, place.path)
    devices = sum_segments(snapshot["segments"])
    if not devices:
        raise BadInputError("the snapshot has no segments: PyTorch had reserved no GPU memory")
    origin, number = place.profile_origin(None), place.profile_number()
    sample_id = derived_id(origin.job, origin.run, origin.worker, place.phase, number, data)
    # The store knows a diagnosis by its time, and files from one archive can share theirs.
    recorded_micros = _find_last_event_micros(snapshot)
    at_micros = recorded_micros or max(place.saved_at_micros() - sample_id % _TIE_MICROS, 1)
    payload = Payload()
    sample = payload.samples.add(
        id=sample_id, number=number, phase=place.phase, started_at_micros=at_micros
    )
    sample.dated_by_file = not recorded_micros
    for allocator, device in devices.items():
        sample.memory.add(
            allocator=allocator,
            held_bytes=sum(blocks.held_bytes for blocks in device.lines.values()),
            reserved_bytes=device.reserved_bytes,
        )
        diagnosis = payload.diagnoses.add(at_micros=at_micros, step=number, allocator=allocator)
        _add_sites(diagnosis, device, _MAX_STACK_BYTES // len(devices))
    return origin, payload


def _load(content: Content, path: Path) -> tuple[bytes, dict[str, Any]]:
    stored_bytes = path.stat().st_size if path.is_file() else MAX_FILE_BYTES
    max_bytes = min(_MIN_BYTES + _BYTES_PER_BYTE * stored_bytes, MAX_FILE_BYTES)
    data = content.read(max_bytes)
    if content.read(1):
        raise BadInputError(
            f"the pickle is over {max_bytes >> 20:,} MiB, the limit for this file: "
            "record with a lower max_entries, or unzip it"
        )
    max_objects = _MIN_OBJECTS + _OBJECTS_PER_BYTE * min(stored_bytes, len(data))
    try:
        value = load_plain(data, min(max_objects, _MAX_OBJECTS))
    except UnknownFormatError as error:
        raise UnknownFormatError(f"{_NOT_A_SNAPSHOT}: {error}") from error
    if isinstance(value, dict) and _are_segments(value.get("segments")):
        return data, value
    if value and _are_segments(value):
        return data, {"segments": value}
    raise UnknownFormatError(f"{_NOT_A_SNAPSHOT}: it has no list of segments")


def _are_segments(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(v, dict) and "blocks" in v for v in value[:1])


def _find_last_event_micros(snapshot: dict[str, Any]) -> int | None:
    """Unlike the file's own time, this survives a copy."""
    traces = snapshot.get("device_traces")
    if not isinstance(traces, list):
        return None
    events = (trace[-1] for trace in traces if isinstance(trace, list) and trace)
    times = (event.get("time_us") for event in events if isinstance(event, dict))
    sane = (t for t in times if isinstance(t, int) and WALL_CLOCK_MICROS <= t < LATEST_MICROS)
    return max(sane, default=None)


def _add_sites(diagnosis: Diagnosis, device: DeviceMemory, room_bytes: int) -> None:
    """Largest first. Lines whose stacks do not fit are counted with the blocks that have none."""
    rest = LiveBlocks()
    for blocks in sorted(device.lines.values(), key=lambda blocks: -blocks.held_bytes):
        room_bytes -= sum(len(f.file) + len(f.function) + _FRAME_BYTES for f in blocks.stack)
        if blocks.stack and room_bytes >= 0:
            _add_site(diagnosis, blocks)
        else:
            rest.held_bytes += blocks.held_bytes
            rest.count += blocks.count
    if rest.count:
        _add_site(diagnosis, rest)


def _add_site(diagnosis: Diagnosis, blocks: LiveBlocks) -> None:
    contents = "1 block" if blocks.count == 1 else f"{blocks.count} blocks"
    site = diagnosis.sites.add(
        kind=SITE_KIND_ALLOCATES, held_bytes=blocks.held_bytes, contents=contents
    )
    for file, line, function in blocks.stack:
        site.stack.add(file=file, line=line, function=function, is_user=is_users(file))
