"""Reads a process's gauges, and tells each one's peak since any earlier read.

The counters belong to the process, so all its runs, threads and overlapping steps share this.
"""

import threading
import time
from bisect import bisect_right

from stepwatch.client.measure.accelerators import FINDERS
from stepwatch.client.measure.gauge import Gauge, Level, Reading
from stepwatch.client.measure.host import HostGauge
from stepwatch.client.warn import warn_once

_SEARCH_SECONDS = 1.0
# A job starts its framework within its first steps, however quick they are.
_EAGER_SEARCHES = 10
_MOST_PEAKS = 4096


class _Track:
    """One gauge's peaks that no later one has topped, so they fall from the oldest on."""

    __slots__ = ("gauge", "level", "peaks", "reading", "reads")

    def __init__(self, gauge: Gauge, level: Level) -> None:
        self.gauge, self.level = gauge, level
        # The latest, for quick steps to share: they are mostly alike, and wait in a queue.
        self.reading = Reading(gauge.allocator, 0, 0, None, "")
        self.reads: list[int] = []
        self.peaks: list[tuple[int, bool]] = []

    def add(self, read: int, level: Level) -> None:
        if level is self.level and self.peaks and self.peaks[-1] == level[1:3]:
            self.reads[-1] = read
            return
        peak = max(level.peak_bytes, self.level.held_bytes)
        self.level = level
        while self.peaks and self.peaks[-1] <= (peak, level.is_exact):
            del self.peaks[-1], self.reads[-1]
        self.reads.append(read)
        self.peaks.append((peak, level.is_exact))
        if len(self.peaks) > _MOST_PEAKS:
            # Of each pair, the higher peak stays, and stands for both.
            self.reads[:_MOST_PEAKS] = self.reads[1:_MOST_PEAKS:2]
            self.peaks[:_MOST_PEAKS] = [(size, False) for size, _ in self.peaks[:_MOST_PEAKS:2]]


class Peaks:
    """A gauge that fails is dropped, with one warning."""

    def __init__(self, may_find_accelerators: bool = True) -> None:
        self.may_reset = False
        # A signal handler may end the run on a thread that is in the middle of a read.
        self._lock = threading.RLock()
        host = HostGauge()
        self._tracks = [_Track(host, host.read(False))]
        self._host = self._tracks[:1]
        self._known = {host.allocator}
        self._finders = FINDERS if may_find_accelerators else ()
        self._reads = self._searches = 0
        self._search_at = 0.0

    @property
    def has_accelerators(self) -> bool:
        return len(self._known) > 1

    def read(self, only_host: bool = False) -> int:
        """Returns the number of this read, for `since`."""
        with self._lock:
            self._reads += 1
            for track in self._host if only_host else self._tracks:
                try:
                    track.add(self._reads, track.gauge.read(self.may_reset))
                except MemoryError:
                    pass
                except Exception as error:
                    self._drop(track, error)
            return self._reads

    def since(self, read: int, host_limit_bytes: int | None) -> list[Reading]:
        """As of the latest read. The host's limit is the tighter of its own and the one given."""
        readings = []
        with self._lock:
            inexact = "sampled" if self._reads > read + 1 else "before_and_after"
            for track in self._tracks:
                if (place := bisect_right(track.reads, read)) == len(track.reads):
                    continue
                peak, is_exact = track.peaks[place]
                held, _, _, limit, reserved = track.level
                if host_limit_bytes and track in self._host:
                    limit = min(limit or host_limit_bytes, host_limit_bytes)
                limit = limit and max(limit, peak)
                method = "high_water_mark" if is_exact else inexact
                values = track.gauge.allocator, peak, held, limit, method, reserved
                if values != track.reading:
                    track.reading = Reading(*values)
                readings.append(track.reading)
        return readings

    def has_fallen_since(self, read: int) -> bool:
        """Whether any gauge has been above its present level."""
        with self._lock:
            for track in self._tracks:
                place = bisect_right(track.reads, read)
                if place < len(track.reads) and track.peaks[place][0] > track.level.held_bytes:
                    return True
        return False

    def get_held_bytes(self) -> tuple[int | None, int | None]:
        """On the host, and on all accelerators together, as of their latest reads."""
        others = [track.level.held_bytes for track in self._tracks if track not in self._host]
        host = [track.level.held_bytes for track in self._host]
        return sum(host) if host else None, sum(others) if others else None

    def search(self, is_step: bool) -> None:
        """Looks for accelerators that the job has begun to use, if that is due."""
        is_eager = is_step and self._searches < _EAGER_SEARCHES
        if not is_eager and time.monotonic() < self._search_at:
            return
        self._searches += is_step
        self._search_at = time.monotonic() + _SEARCH_SECONDS
        with self._lock:
            for find in self._finders:
                try:
                    for gauge in find(self._known):
                        self._known.add(gauge.allocator)
                        self._tracks = [*self._tracks, _Track(gauge, gauge.read(self.may_reset))]
                except Exception as error:
                    warn_once(find.__name__, f"accelerator memory cannot be measured: {error!r}")

    def close(self) -> None:
        with self._lock:
            tracks, self._tracks, self._host, self._finders = self._tracks, [], [], ()
            for track in tracks:
                try:
                    track.gauge.close()
                except Exception as error:
                    self._drop(track, error)

    def _drop(self, track: _Track, error: Exception) -> None:
        self._tracks = [other for other in self._tracks if other is not track]
        self._host = [other for other in self._host if other is not track]
        allocator = track.gauge.allocator
        warn_once(allocator, f"{allocator} memory cannot be measured: {error!r}")
