"""A series of any length in a fixed space: the further back, the coarser."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from stepwatch.alerts.findings import Floats
from stepwatch.alerts.growth.packing import pack, unpack
from stepwatch.alerts.growth.teeth import measure_garbage

MEASURES = ("peak", "held")
BUCKET_POINTS = 5
MERGED = 4
SCALES = 5
DEPTH = 72
TOOTHLESS_SCALE = 2
# Rows of `Buckets.sizes`. Each of the first three is a pair: the peak, then held memory.
# `teeth` explains the phase.
LOW, HIGH, MEAN, PHASE, RENUMBERED = 0, 2, 4, 6, 7

Float = TypeVar("Float", bound=np.floating)


@dataclass(frozen=True, slots=True)
class Buckets:
    """Summaries of runs of points, one a column, oldest first. A size of 0 is unknown.

    A position counts steps but never goes back; adding the RENUMBERED row gives the job's own step.
    Those of several series lie along a middle axis, and `read_means` is not for them.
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
        return int(self.times.shape[-1])

    def cut(self, start: int, stop: int | None = None) -> "Buckets":
        return Buckets(self.times[..., start:stop], self.sizes[..., start:stop], self.garbage)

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
        grouped = _group(self.sizes, MERGED)
        sizes = grouped[..., -1].copy()
        sizes[LOW:HIGH] = grouped[LOW:HIGH].min(axis=-1)
        sizes[HIGH:MEAN] = grouped[HIGH:MEAN].max(axis=-1)
        sizes[MEAN:RENUMBERED] = _average(grouped[MEAN:RENUMBERED])
        return Buckets(_average(_group(self.times, MERGED)), sizes)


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
            stacked = History.stack([self]).scales
            self._scales = [
                Buckets(buckets.times[:, 0], buckets.sizes[:, 0], garbage)
                for buckets, garbage in zip(stacked, self._garbage, strict=True)
            ]
            self._packed = b""
        return self._scales

    def pack(self) -> None:
        """Compresses the buckets, without loss, until they are next read."""
        if self._scales:
            self.deal([self])

    @staticmethod
    def stack(alike: Sequence["History"]) -> "History":
        """Histories of one `count` as a single one, to be extended and dealt back."""
        for history in alike:
            history.pack()
        stacked = History()
        stacked.count = count = alike[0].count
        lengths = [min(length, DEPTH) for s in range(SCALES) if (length := count // MERGED**s)]
        whole = Buckets(*unpack([history._packed for history in alike], sum(lengths)))
        stacked._scales = [whole.cut(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
        return stacked

    def deal(self, histories: Sequence["History"]) -> None:
        """Gives each of the histories that were stacked its own buckets, packed."""
        times = np.concatenate([buckets.times for buckets in self._scales], axis=-1)
        sizes = np.concatenate([buckets.sizes for buckets in self._scales], axis=-1)
        garbage = tuple(buckets.garbage for buckets in self._scales)
        for history, packed in zip(histories, pack(times, sizes), strict=True):
            history._scales, history._packed, history._garbage = [], packed, garbage
            history.count = self.count

    def extend(self, new: Buckets) -> int:
        """Returns how many scales, from the finest, gained a bucket."""
        # Unpacking goes by the count, so it comes first.
        scales, count = self.scales, self.count
        self.count += len(new)
        for scale in range(SCALES):
            unmerged = count % MERGED + len(new)
            if scale == len(scales):
                scales.append(new.cut(0, 0))
            times = np.concatenate((scales[scale].times, new.times), axis=-1)
            sizes = np.concatenate((scales[scale].sizes, new.sizes), axis=-1)
            scales[scale] = Buckets(times[..., -DEPTH:], sizes[..., -DEPTH:])
            if unmerged < MERGED:
                break
            new = Buckets(times, sizes).cut(-unmerged, -(unmerged % MERGED) or None).merge()
            count //= MERGED
        return scale + 1

    def pass_on_teeth(self) -> None:
        """Tells the coarse scales what the finest now shows. Extending a scale makes it forget."""
        self.assume_garbage(tuple(map(self.scales[0].measure_garbage, range(len(MEASURES)))))

    def assume_garbage(self, garbage: tuple[float, ...]) -> None:
        coarse = self.scales[TOOTHLESS_SCALE:]
        self.scales[TOOTHLESS_SCALE:] = [Buckets(b.times, b.sizes, garbage) for b in coarse]

    def find_scale(self, since: float) -> int:
        """The finest scale that reaches back to a position, or as far back as any does."""
        for scale, buckets in enumerate(self.scales):
            if len(buckets) < DEPTH or buckets.positions[0] <= since:
                return scale
        return len(self.scales) - 1


def summarise(points: Floats) -> Buckets:
    """Takes whole buckets of points, with rows of position, seconds, peak, held, phase and step."""
    grouped = _group(points, BUCKET_POINTS)
    means = _average(grouped)
    ordered = np.sort(grouped[2:4])
    sizes = np.empty((8, *means.shape[1:]), np.float32)
    sizes[LOW:HIGH] = ordered[..., 0]
    sizes[HIGH:MEAN] = ordered[..., -1]
    sizes[MEAN:RENUMBERED] = means[2:5]
    sizes[RENUMBERED] = grouped[5, ..., -1] - grouped[0, ..., -1]
    return Buckets(means[:2], sizes)


def _group(columns: NDArray[Float], size: int) -> NDArray[Float]:
    return columns.reshape(*columns.shape[:-1], -1, size)


def _average(groups: NDArray[np.floating]) -> Floats:
    totals: Floats = np.add.reduce(groups, axis=-1, dtype=np.float64)
    totals /= groups.shape[-1]
    return totals
