"""This process's resident memory, and the limit at which it is killed."""

import os
from pathlib import Path

Reading = tuple[str, int | None, int | None, int | None, str]
"""The allocator, peak bytes, held bytes, limit bytes and method."""


class HostMemory:
    """On Linux, resets the kernel's high-water mark before a step and reads it afterwards.

    Elsewhere the peak is the larger of the readings before and after. A forked child needs its own.
    """

    def __init__(self) -> None:
        self._limit_bytes = find_limit_bytes()
        self._status = _open("/proc/self/status", os.O_RDONLY)
        self._reset = _open("/proc/self/clear_refs", os.O_WRONLY)
        self._before_bytes = 0

    def begin(self) -> None:
        if self._reset is not None:
            try:
                os.write(self._reset, b"5")
                return
            except OSError:
                self._reset = None
        self._before_bytes = self._read()[1]

    def end(self) -> Reading:
        peak, held = self._read()
        if self._reset is None or peak is None:
            return (
                "host",
                max(self._before_bytes, held),
                held,
                self._limit_bytes,
                "before_and_after",
            )
        return "host", max(peak, held), held, self._limit_bytes, "high_water_mark"

    def _read(self) -> tuple[int | None, int]:
        if self._status is not None:
            status = os.pread(self._status, 4096, 0)
            if (held := _field(status, b"VmRSS:")) is not None:
                return _field(status, b"VmHWM:"), held
        import psutil

        return None, psutil.Process().memory_info().rss

    def close(self) -> None:
        files, self._status, self._reset = (self._status, self._reset), None, None
        for file in files:
            if file is not None:
                os.close(file)


def _open(path: str, flags: int) -> int | None:
    try:
        return os.open(path, flags)
    except OSError:
        return None


def _field(status: bytes, name: bytes) -> int | None:
    start = status.find(name)
    return None if start < 0 else int(status[start + len(name) : status.index(b"kB", start)]) << 10


def find_limit_bytes(root: Path = Path("/")) -> int:
    """The tightest of the machine's memory and the limits of our cgroup and its ancestors."""
    limits = [_machine_bytes()]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for level in (Path(group), *Path(group).parents):
            if (limit := _text(mount / level.relative_to("/") / name).strip()).isdecimal():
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
