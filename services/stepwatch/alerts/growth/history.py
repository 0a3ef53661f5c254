"""A series of any length in a fixed space: the further back, the coarser."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from stepwatch.alerts.findings import Floats
from stepwatch.alerts.growth.teeth import measure_garbage

MEASURES = ("peak", "held")
BUCKET_POINTS = 5
MERGED = 4
SCALES = 5
DEPTH = 72
TOOTHLESS_SCALE = 2
_FAST = -1
# Rows of `Buckets.sizes`. Each of the first three is a pair: the peak, then held memory.
# `teeth` explains the phase.
LOW, HIGH, MEAN, PHASE, RENUMBERED = 0, 2, 4, 6, 7


@dataclass(frozen=True, slots=True)
class Buckets:
    """Summaries of runs of points, one a column, oldest first. A size of 0 is unknown.

    A position counts steps but never goes back; adding the RENUMBERED row gives the job's own step.
    """

    times: Floats
    sizes: NDArray[np.float32]
    # By measure, for buckets too long to show a tooth: `measure_garbage` of the finest ones.
    garbage: tuple[float, ...] | None = None

    @property
    def positions(self) -> Floats:
        return self.times[0, :]

    @property
    def seconds(self) -> Floats:
        return self.times[1, :]

    def __len__(self) -> int:
        return int(self.times.shape[1])

    def cut(self, start: int, stop: int | None = None) -> "Buckets":
        return Buckets(self.times[:, start:stop], self.sizes[:, start:stop], self.garbage)

    def read_means(self, measure: int) -> Floats:
        """The means, less any sawtooth."""
        means: Floats = self.sizes[MEAN + measure].astype(np.float64)
        garbage = self.measure_garbage(measure) if means[0] else 0
        if garbage:
            means -= garbage * (self.sizes[PHASE] - self.sizes[PHASE].mean())
        return means

    def measure_garbage(self, measure: int) -> float:
        if self.garbage is not None:
            return self.garbage[measure]
        return measure_garbage(*self.sizes[[MEAN + measure, PHASE]].astype(np.float64))

    def merge(self) -> "Buckets":
        grouped = self.sizes.reshape(8, -1, MERGED)
        sizes = grouped[:, :, -1].copy()
        sizes[LOW:HIGH] = grouped[LOW:HIGH].min(axis=2)
        sizes[HIGH:MEAN] = grouped[HIGH:MEAN].max(axis=2)
        sizes[MEAN:RENUMBERED] = _average(grouped[MEAN:RENUMBERED])
        return Buckets(_average(self.times.reshape(2, -1, MERGED)), sizes)


class History:
    """The latest DEPTH buckets at each scale. A bucket is MERGED of those of the scale below."""

    __slots__ = ("_garbage", "_packed", "_scales", "count")

    def __init__(self) -> None:
        self._scales: list[Buckets] = []
        self._packed = b""
        self._garbage: tuple[tuple[float, ...] | None, ...] = ()
        self.count = 0

    @property
    def scales(self) -> list[Buckets]:
        if self._packed:
            self._unpack()
        return self._scales

    def pack(self) -> None:
        """Compresses the buckets, without loss, until they are next read."""
        if self._scales:
            times = np.concatenate([buckets.times for buckets in self._scales], axis=1)
            sizes = np.concatenate([buckets.sizes for buckets in self._scales], axis=1)
            packed = zstandard.compress(_split_bytes(times) + _split_bytes(sizes), _FAST)
            self._garbage = tuple(buckets.garbage for buckets in self._scales)
            # zstandard's result holds on to as much memory as its input took.
            self._packed, self._scales = bytes(memoryview(packed)), []

    def _unpack(self) -> None:
        lengths = [min(self.count // MERGED**scale, DEPTH) for scale in range(len(self._garbage))]
        content, total = zstandard.decompress(self._packed), sum(lengths)
        times = _join_bytes(content, 0, np.empty((2, total)))
        sizes = _join_bytes(content, times.nbytes, np.empty((8, total), np.float32))
        start = 0
        for length, garbage in zip(lengths, self._garbage, strict=True):
            cut = slice(start, start := start + length)
            self._scales.append(Buckets(times[:, cut], sizes[:, cut], garbage))
        self._packed = b""

    def extend(self, new: Buckets) -> int:
        """Returns how many scales, from the finest, gained a bucket."""
        scales, count = self.scales, self.count
        self.count += len(new)
        for scale in range(SCALES):
            unmerged = count % MERGED + len(new)
            if scale == len(scales):
                scales.append(new.cut(0, 0))
            times = np.concatenate((scales[scale].times, new.times), axis=1)
            sizes = np.concatenate((scales[scale].sizes, new.sizes), axis=1)
            scales[scale] = Buckets(times[:, -DEPTH:], sizes[:, -DEPTH:])
            if unmerged < MERGED:
                break
            new = Buckets(times, sizes).cut(-unmerged, -(unmerged % MERGED) or None).merge()
            count //= MERGED
        return scale + 1

    def pass_on_teeth(self) -> None:
        """Tells the coarse scales what the finest now shows. Extending a scale makes it forget."""
        garbage = tuple(map(self.scales[0].measure_garbage, range(len(MEASURES))))
        for scale in range(TOOTHLESS_SCALE, len(self.scales)):
            self.scales[scale] = Buckets(
                self.scales[scale].times, self.scales[scale].sizes, garbage
            )

    def find_scale(self, since: float) -> int:
        """The finest scale that reaches back to a position, or as far back as any does."""
        for scale, buckets in enumerate(self.scales):
            if len(buckets) < DEPTH or buckets.positions[0] <= since:
                return scale
        return len(self.scales) - 1


def summarise(points: Floats) -> Buckets:
    """Takes whole buckets of points, with rows of position, seconds, peak, held, phase and step."""
    grouped = points.reshape(6, -1, BUCKET_POINTS)
    means = _average(grouped)
    ordered = np.sort(grouped[2:4], axis=2)
    sizes = np.empty((8, means.shape[1]), np.float32)
    sizes[LOW:HIGH] = ordered[:, :, 0]
    sizes[HIGH:MEAN] = ordered[:, :, -1]
    sizes[MEAN:RENUMBERED] = means[2:5]
    sizes[RENUMBERED] = grouped[5, :, -1] - grouped[0, :, -1]
    return Buckets(means[:2], sizes)


def _split_bytes(numbers: NDArray[np.floating]) -> bytes:
    """The first byte of every number, then the second, and so on, as most of them never change."""
    return numbers.reshape(-1, 1).view(np.uint8).tobytes("F")


def _join_bytes(content: bytes, offset: int, numbers: NDArray[Any]) -> NDArray[Any]:
    split = np.frombuffer(content, np.uint8, numbers.nbytes, offset)
    numbers.reshape(-1, 1).view(np.uint8).T[:] = split.reshape(numbers.itemsize, -1)
    return numbers


def _average(groups: NDArray[np.floating]) -> Floats:
    totals: Floats = np.add.reduce(groups, axis=2, dtype=np.float64)
    totals /= groups.shape[2]
    return totals
