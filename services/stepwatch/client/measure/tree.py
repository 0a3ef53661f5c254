"""Another process's memory, with its children's and the pool's, sampled from outside."""

import time
from contextlib import suppress

import psutil

from stepwatch.client.measure.children import Children
from stepwatch.client.measure.gauge import Reading
from stepwatch.client.measure.host import HostGauge
from stepwatch.client.measure.meter import NEW_HIGH_SECONDS, QUIET_SECONDS, is_higher
from stepwatch.client.measure.pool import Pool


class TreeMeter:
    """It gives samples as often as a process with no steps does from inside."""

    def __init__(self, pid: int) -> None:
        self._host, self._children = HostGauge(f"/proc/{pid}", pid), Children(pid)
        self._pool = Pool()
        self._waiting: dict[str, Reading] = {}
        self._reported: dict[str, Reading] = {}
        self._reported_at = -QUIET_SECONDS

    def read(self) -> None:
        """Call it several times a second."""
        self._keep("pool", *self._pool.read())
        limit = self._pool.least_limit_bytes
        # A process that has ended holds nothing, and that is no reading.
        with suppress(psutil.Error, ProcessLookupError):
            if (level := self._host.read(may_reset=False)).held_bytes:
                own_limit = min(filter(None, (level.limit_bytes, limit)), default=None)
                self._keep("host", level.held_bytes, own_limit, level.peak_bytes)
        if (held := self._children.read()) is not None:
            self._keep("children", held, limit)

    def is_due(self) -> bool:
        age = time.monotonic() - self._reported_at
        has_new_high = any(
            name not in self._reported or is_higher(reading, self._reported[name].peak_bytes)
            for name, reading in self._waiting.items()
        )
        return age >= (NEW_HIGH_SECONDS if has_new_high else QUIET_SECONDS)

    def take(self) -> list[Reading]:
        """The latest levels, and the peaks since it was last called."""
        waiting, self._waiting = self._waiting, {}
        self._reported |= waiting
        self._reported_at = time.monotonic()
        return list(waiting.values())

    def _keep(self, allocator: str, held: int, limit: int | None, peak: int = 0) -> None:
        before = self._waiting.get(allocator)
        peak = max(peak, held, before.peak_bytes if before else 0)
        self._waiting[allocator] = Reading(allocator, peak, held, limit, "sampled")
