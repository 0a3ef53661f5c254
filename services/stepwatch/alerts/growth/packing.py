"""The times and sizes of buckets as compressed bytes, one string for each series."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from stepwatch.alerts.findings import Floats

_FAST = -1
_TIMES, _SIZES = 2, 8
_TIME_BYTES = 8


def pack(times: Floats, sizes: NDArray[np.float32]) -> list[bytes]:
    """Several series lie along a middle axis."""
    rows = np.concatenate((_split_bytes(times), _split_bytes(sizes)), axis=1)
    compress = zstandard.ZstdCompressor(_FAST).compress
    # zstandard's result holds on to as much memory as its input took.
    return [bytes(memoryview(compress(row))) for row in rows]


def unpack(packed: Sequence[bytes], length: int) -> tuple[Floats, NDArray[np.float32]]:
    """Of series with `length` buckets each. They come along a middle axis, even if only one."""
    content = b"".join(map(zstandard.ZstdDecompressor().decompress, packed))
    rows = np.frombuffer(content, np.uint8).reshape(len(packed), -1)
    cut = _TIMES * _TIME_BYTES * length
    return (
        _join_bytes(rows[:, :cut], np.empty((_TIMES, len(packed), length))),
        _join_bytes(rows[:, cut:], np.empty((_SIZES, len(packed), length), np.float32)),
    )


def _by_byte(numbers: NDArray[Any]) -> NDArray[np.uint8]:
    """By series: the first byte of every number, then the second, as most of them never change."""
    shape = len(numbers), -1, numbers.shape[-1], numbers.itemsize
    return numbers.view(np.uint8).reshape(shape).transpose(1, 3, 0, 2)


def _split_bytes(numbers: NDArray[Any]) -> NDArray[np.uint8]:
    split = _by_byte(np.ascontiguousarray(numbers))
    return split.reshape(len(split), -1)


def _join_bytes(rows: NDArray[np.uint8], numbers: NDArray[Any]) -> NDArray[Any]:
    split = _by_byte(numbers)
    split[:] = rows.reshape(split.shape)
    return numbers
