"""The memory of child processes, such as a data loader's workers.

A child's counters are quick to read, but include the pages that it still shares with its parent.
Counting those takes milliseconds a gigabyte. So the counters are read often, and the shared part
as often as its budget allows. A forked worker that copies its parent's pages shows in the latter.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stepwatch.client.measure.budget import Budget
from stepwatch.client.measure.counters import read_file, read_sizes

_LISTING_SHARE = 0.001
_COUNTING_SHARE = 0.002
_LEAST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 300


@dataclass(slots=True)
class _Child:
    shared_bytes: int | None = None
    counted_at: float = 0.0
    faults: bytes | None = None


class Children:
    def __init__(self, parent: int | None = None) -> None:
        """By default, this process's."""
        self._parent = parent
        self._children: dict[int, _Child] = {}
        self._listing, self._counting = Budget(_LISTING_SHARE), Budget(_COUNTING_SHARE)
        self._listed_at = 0.0
        self._has_proc = Path("/proc/self/smaps_rollup").exists()

    def read(self) -> int | None:
        """What all descendants hold of their own, or None if there are none."""
        sizes = [self._measure(pid, child) for pid, child in self._children.items()]
        # After measuring: until it runs its program, a new child may look like its whole parent.
        if time.monotonic() > self._listed_at + _LEAST_PAUSE_SECONDS and self._listing.allows():
            parent, known = self._parent or os.getpid(), self._children
            pids = self._listing.spend(lambda: list_descendants(parent))
            found = [(pid, known.get(pid) or _Child()) for pid in pids]
            self._children = dict(sorted(found, key=lambda item: item[1].counted_at))
            self._listed_at = time.monotonic()
        return sum(sizes) or None

    def _measure(self, pid: int, child: _Child) -> int:
        size = _read_size(pid) if self._has_proc else _read_size_with_psutil(pid)
        age = time.monotonic() - child.counted_at
        if age > _LEAST_PAUSE_SECONDS and self._counting.allows():
            faults = _read_faults(pid)
            # A child copies no page without a fault.
            if faults is None or faults != child.faults or age > _LONGEST_PAUSE_SECONDS:
                child.shared_bytes = self._counting.spend(lambda: self._count_shared(pid, size))
                child.counted_at, child.faults = time.monotonic(), faults
        if child.shared_bytes is None:
            child.shared_bytes = size
        return max(size - child.shared_bytes, 0)

    def _count_shared(self, pid: int, size: int) -> int:
        if self._has_proc:
            return sum(read_sizes(f"/proc/{pid}/smaps_rollup", "Shared_Dirty").values())
        import psutil

        with suppress(psutil.Error):
            return max(size - int(psutil.Process(pid).memory_full_info().uss), 0)
        return 0


def _read_size(pid: int) -> int:
    return sum(read_sizes(f"/proc/{pid}/status", "RssAnon", "RssShmem", "VmSwap").values())


def _read_faults(pid: int) -> bytes | None:
    fields = read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return fields[7] if fields else None


def _read_size_with_psutil(pid: int) -> int:
    import psutil

    with suppress(psutil.Error):
        info = psutil.Process(pid).memory_info()
        return int(info.rss - getattr(info, "shared", 0))
    return 0


def list_descendants(root: int) -> list[int]:
    own = os.getpid()
    if not Path(f"/proc/{own}/task/{own}/children").exists():
        import psutil

        with suppress(psutil.Error):
            return [child.pid for child in psutil.Process(root).children(recursive=True)]
        return []
    pids = [root]
    for pid in pids:
        with suppress(OSError), os.scandir(f"/proc/{pid}/task") as threads:
            for thread in threads:
                pids += map(int, read_file(f"{thread.path}/children").split())
    return pids[1:]
