"""How busy a process and its descendants keep the processors."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stepwatch.client.delivery.destination import importing
from stepwatch.client.measure.children import list_descendants
from stepwatch.client.measure.counters import read_file

# The kernel counts in hundredths of a second.
_LEAST_SECONDS = 0.2


class _Times(NamedTuple):
    own_seconds: float
    reaped_seconds: float
    """Of the children that it has waited for."""


_NEW = _Times(0, 0)


class CpuUse:
    """Descendants for which `is_apart` holds are left out."""

    def __init__(self, pid: int, is_apart: Callable[[int], bool] = lambda _: False) -> None:
        self._pid, self._is_apart = pid, is_apart
        self._read_times = _read_proc if Path("/proc/self/stat").exists() else _read_with_psutil
        self._apart: set[int] = set()
        self._times: dict[int, _Times] = {}
        self._times, self._apart = self._read_tree()
        self._read_at = time.monotonic()

    def read(self) -> float | None:
        """Percent of one core since the last reading. None if that cannot be told."""
        if time.monotonic() < self._read_at + _LEAST_SECONDS:
            return None
        before, was_apart, began = self._times, self._apart, self._read_at
        self._times, self._apart = now, apart = self._read_tree()
        self._read_at = time.monotonic()
        if self._pid not in now:
            return None
        own = sum(
            max(times.own_seconds - before.get(pid, _NEW).own_seconds, 0)
            for pid, times in now.items()
        )
        # A child that ends adds its whole life to its parent's count, and some was counted before.
        reaped = sum(t.reaped_seconds for t in now.values())
        reaped -= sum(t.reaped_seconds for t in before.values())
        reaped -= sum(times.own_seconds for pid, times in before.items() if pid not in now)
        if was_apart - apart:
            reaped = 0
        return 100 * (own + max(reaped, 0)) / (self._read_at - began)

    def _read_tree(self) -> tuple[dict[int, _Times], set[int]]:
        pids = list_descendants(self._pid)
        apart = {
            pid
            for pid in pids
            if pid in self._apart or (pid not in self._times and self._is_apart(pid))
        }
        counted = [self._pid, *(pid for pid in pids if pid not in apart)]
        return {pid: times for pid in counted if (times := self._read_times(pid))}, apart


def is_other_rank(pid: int) -> bool:
    """Lightning's rank 0 is the parent of the other ranks, which report for themselves."""
    own = f"LOCAL_RANK={os.environ.get('LOCAL_RANK', '0')}".encode()
    with suppress(OSError):
        variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        return any(entry.startswith(b"LOCAL_RANK=") and entry != own for entry in variables)
    return False


def _read_proc(pid: int) -> _Times | None:
    fields = read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields:
        return None
    user, system, reaped_user, reaped_system = map(int, fields[11:15])
    ticks = os.sysconf("SC_CLK_TCK")
    return _Times((user + system) / ticks, (reaped_user + reaped_system) / ticks)


def _read_with_psutil(pid: int) -> _Times | None:
    with importing:
        import psutil

    with suppress(psutil.Error):
        times = psutil.Process(pid).cpu_times()
        return _Times(times.user + times.system, times.children_user + times.children_system)
    return None
