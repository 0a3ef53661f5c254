"""This process's own memory: the part that the kernel cannot take back by dropping file pages."""

import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from stepwatch.client.measure.counters import FILE_BYTES
from stepwatch.client.measure.gauge import Level

if sys.platform != "win32":
    import resource

_FIELDS = ("VmSize", "VmHWM", "VmRSS", "RssAnon", "RssShmem", "VmData", "VmSwap")
_STATUS = re.compile(".*?".join(rf"\n{name}:\s+(\d+)" for name in _FIELDS).encode(), re.DOTALL)
# The kernel's mark counts file pages too. Taking them out is exact only if they have hardly moved.
_STEADY_FILE_BYTES = 1 << 20
# A change of rlimit shows in neither the faults nor the sizes.
_CALM_SECONDS = 0.05
_SIZES_BYTES = 128


class HostGauge:
    """Its limit is the level that an rlimit lets it reach. A forked child needs its own."""

    allocator = "host"

    def __init__(self, proc: str = "/proc/self", pid: int | None = None) -> None:
        """With the `pid` of another process, `read` raises once that has ended."""
        self._pid = pid
        self._status = _open(f"{proc}/status", os.O_RDONLY)
        self._clear_refs = _open(f"{proc}/clear_refs", os.O_WRONLY)
        self._sizes = _open(f"{proc}/statm", os.O_RDONLY) if pid is None else None
        self._mark = self._resident = self._file_pages = 0
        self._signs: tuple[int, int, bytes] | None = None
        self._calm = Level(0, 0, False, None)
        self._calm_until = 0.0

    def read(self, may_reset: bool) -> Level:
        """Memory cannot rise without a page fault, or fall without its sizes changing. A quick
        step seldom has either, and they cost a quarter as much to read as the whole status.
        """
        if self._sizes is None or may_reset:
            return self._read_status(may_reset)
        usage, now = resource.getrusage(resource.RUSAGE_SELF), time.monotonic()
        signs = usage.ru_minflt, usage.ru_majflt, os.pread(self._sizes, _SIZES_BYTES, 0)
        if signs == self._signs and now < self._calm_until:
            return self._calm
        self._signs = None
        level = self._read_status(may_reset)
        held, is_at_mark = level.held_bytes, self._mark <= self._resident
        self._calm = Level(held, held, is_at_mark and self._mark > 0, level.limit_bytes)
        self._signs, self._calm_until = signs, now + _CALM_SECONDS
        return level

    def _read_status(self, may_reset: bool) -> Level:
        status = b"" if self._status is None else os.pread(self._status, FILE_BYTES, 0)
        if (found := _STATUS.search(status)) is None:
            return _read_with_psutil(self._pid)
        size, mark, resident, anonymous, shared, data, swapped = [
            int(number) << 10 for number in found.groups()
        ]
        held, file_pages = anonymous + shared + swapped, resident - anonymous - shared
        peak, is_exact = held, False
        if mark != self._mark or mark <= max(resident, self._resident):
            # The mark was reached since the last read. One that fell was reset by the job.
            peak = max(mark - max(file_pages, self._file_pages) + swapped, held)
            is_exact = mark >= self._mark - _STEADY_FILE_BYTES
            is_exact &= abs(file_pages - self._file_pages) <= _STEADY_FILE_BYTES
        self._mark = resident if may_reset and self._reset() else mark
        self._resident, self._file_pages = resident, file_pages
        return Level(held, peak, is_exact, _find_reachable_bytes(held, size, data, self._pid))

    def close(self) -> None:
        pass

    def _reset(self) -> bool:
        with suppress(OSError):
            return self._clear_refs is not None and os.write(self._clear_refs, b"5") > 0
        return False

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        # Not in `close`: another thread's step may still be using these numbers.
        for file in (self._status, self._clear_refs, self._sizes):
            if file is not None:
                close(file)


def _open(path: str, flags: int) -> int | None:
    try:
        return os.open(path, flags)
    except OSError:
        return None


def _read_with_psutil(pid: int | None) -> Level:
    import psutil

    info = psutil.Process(pid).memory_info()
    held = info.rss - getattr(info, "shared", 0)
    limit = (
        _find_reachable_bytes(held, info.vms, info.data, pid) if sys.platform == "linux" else None
    )
    return Level(held, held, False, limit)


def _find_reachable_bytes(held: int, address_space: int, data: int, pid: int | None) -> int | None:
    """An rlimit counts mappings, of which the libraries and the stacks take their part first."""
    reachable = None
    for kind, used in ((resource.RLIMIT_AS, address_space), (resource.RLIMIT_DATA, data)):
        limit, _ = resource.getrlimit(kind) if pid is None else resource.prlimit(pid, kind)
        if limit > 0:
            level = held + max(limit - used, 0)
            reachable = min(level, reachable or level)
    return reachable
