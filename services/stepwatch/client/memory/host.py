"""This process's resident memory, and the limit at which it is killed."""

import os
from collections.abc import Callable
from pathlib import Path

from stepwatch.client.memory.gauge import Level


class HostGauge:
    """Linux's own counters, or psutil without them. A forked child needs its own."""

    allocator = "host"

    def __init__(self, root: Path = Path("/")) -> None:
        self._status = _open(root / "proc/self/status", os.O_RDONLY)
        self._reset = _open(root / "proc/self/clear_refs", os.O_WRONLY)
        self.limit_bytes: int | None = find_limit_bytes(root)

    def reset(self) -> bool:
        if self._status is None or self._reset is None:
            return False
        try:
            return os.write(self._reset, b"5") > 0
        except OSError:
            return False

    def read(self) -> Level:
        if self._status is not None:
            status = os.pread(self._status, 4096, 0)
            if (held := _field(status, b"VmRSS:")) is not None:
                return _field(status, b"VmHWM:"), held
        import psutil

        return None, psutil.Process().memory_info().rss

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        # Not when the run ends: another thread's step may still be using these numbers.
        for file in (self._status, self._reset):
            if file is not None:
                close(file)


def _open(path: Path, flags: int) -> int | None:
    try:
        return os.open(path, flags)
    except OSError:
        return None


def _field(status: bytes, name: bytes) -> int | None:
    start = status.find(name)
    return None if start < 0 else int(status[start + len(name) : status.index(b"kB", start)]) << 10


def find_limit_bytes(root: Path) -> int:
    """The tightest of the machine's memory and the limits of our cgroup and its ancestors."""
    limits = [_machine_bytes()]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for level in (Path(group), *Path(group).parents):
            if (limit := _text(mount / str(level).lstrip("/") / name).strip()).isdecimal():
                limits.append(int(limit))
    return min(limits)


def _machine_bytes() -> int:
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    import psutil

    return psutil.virtual_memory().total


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
