"""The segments of PyTorch's caching allocator, summed by device and by line of source."""

import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from stepwatch.errors import BadInputError
from stepwatch.wire.frames import Frame, Stack, is_users

MAX_STACK_FRAMES = 100
_MAX_NAME_CHARACTERS = 512
# PyTorch keeps a device's index in one signed byte.
_MAX_DEVICES = 128
_MAX_BYTES = 1 << 60
_NATIVE_FILE = re.compile(
    r"(^\?*|\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|hip|inc|inl|tcc|s|S|dll|so[.0-9]*))$"
)

Line = tuple[str, int] | None
"""The user's innermost file and line, or else the innermost. None without a Python frame."""

_T = TypeVar("_T")


@dataclass
class LiveBlocks:
    stack: Stack = ()
    """Of the stacks that end at the line, the one with the most bytes."""
    held_bytes: int = 0
    count: int = 0


@dataclass
class DeviceMemory:
    reserved_bytes: int = 0
    lines: dict[Line, LiveBlocks] = field(default_factory=dict)


def get_line(stack: Stack) -> Line:
    return (stack[-1].file, stack[-1].line) if stack else None


def sum_segments(segments: object) -> dict[str, DeviceMemory]:
    """By allocator, as `cuda:0`. Raises `BadInputError` for a field that is missing or absurd."""
    devices: dict[str, DeviceMemory] = {}
    sizes: dict[tuple[str, Stack], list[int]] = {}
    reader = _Reader()
    for segment in reader.read_records(segments, "segments"):
        allocator = f"cuda:{_read_number(segment, 'segment', 'device', _MAX_DEVICES)}"
        device = devices.setdefault(allocator, DeviceMemory())
        free_bytes = _read_number(segment, "segment", "total_size", _MAX_BYTES)
        device.reserved_bytes += free_bytes
        if device.reserved_bytes >= _MAX_BYTES:
            raise BadInputError(f"the segments of {allocator} are larger than any device")
        for block in reader.read_records(segment.get("blocks"), "a segment's blocks"):
            size = _read_number(block, "block", "size", _MAX_BYTES)
            if (free_bytes := free_bytes - size) < 0:
                raise BadInputError("a segment is smaller than its blocks")
            # A block that waits for another stream is already freed, as `memory_allocated` counts.
            if _expect(block.get("state"), str, "a block's state") == "active_allocated":
                sizes.setdefault((allocator, reader.read_stack(block)), []).append(size)
    for (allocator, stack), held in sorted(sizes.items(), key=lambda item: -sum(item[1])):
        blocks = devices[allocator].lines.setdefault(get_line(stack), LiveBlocks(stack))
        blocks.held_bytes += sum(held)
        blocks.count += len(held)
    return devices


class _Reader:
    """Reads each object once, since a few shared references can stand for billions of frames."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._stacks: dict[int, Stack] = {}
        self._frames: dict[int, Frame | None] = {}
        self._is_users = cache(is_users)

    def read_records(self, value: object, what: str) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = _expect(value, list, what)
        for record in records:
            if id(_expect(record, dict, f"one of {what}")) in self._seen:
                raise BadInputError(f"one of {what} is listed twice")
            self._seen.add(id(record))
        return records

    def read_stack(self, block: dict[str, Any]) -> Stack:
        # Before PyTorch 2.1, a block lists the allocations that have used it, the latest first.
        if history := block.get("history"):
            block = _expect(_expect(history, list, "a block's history")[0], dict, "its entry")
        if not (listed := block.get("frames")):
            return ()
        if id(listed) not in self._stacks:
            read = map(self._read_frame, _expect(listed, list, "a block's frames"))
            frames = [frame for frame in read if frame]
            # As `cut_at_user`, but from the inside, so that a deep stack costs no more.
            start = next((n for n, frame in enumerate(frames) if self._is_users(frame.file)), 0)
            self._stacks[id(listed)] = tuple(reversed(frames[start : start + MAX_STACK_FRAMES]))
        return self._stacks[id(listed)]

    def _read_frame(self, value: object) -> Frame | None:
        """None for a frame of C or C++."""
        if id(value) not in self._frames:
            record = _expect(value, dict, "a frame")
            file = _expect(record.get("filename"), str, "a frame's filename")
            name = _expect(record.get("name"), str, "a frame's name")
            line = _expect(record.get("line"), int, "a frame's line")
            file, name = file[-_MAX_NAME_CHARACTERS:], name[:_MAX_NAME_CHARACTERS]
            is_native = line == 0 or "::" in name or _NATIVE_FILE.search(file)
            # Python has no line for some instructions, and PyTorch stores that as 2^64 - 1.
            frame = Frame(file, line if 0 < line < 1 << 31 else 0, name)
            self._frames[id(value)] = None if is_native else frame
        return self._frames[id(value)]


def _expect(value: object, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind) or isinstance(value, bool):
        found = "nothing" if value is None else type(value).__name__
        raise BadInputError(f"expected {kind.__name__} for {what}, and found {found}")
    return value


def _read_number(record: dict[str, Any], what: str, name: str, limit: int) -> int:
    number = _expect(record.get(name), int, f"a {what}'s {name}")
    if not 0 <= number < limit:
        raise BadInputError(f"a {what}'s {name} is negative or too large")
    return number
