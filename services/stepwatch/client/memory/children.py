"""The memory of child processes, such as a data loader's workers."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

_LEAST_PAUSE_SECONDS = 1.0
# A child's pages take milliseconds a gigabyte to count, so the pause is this many times the cost.
_PAUSE_FACTOR = 500
_PRIVATE = re.compile(rb"^Private_(?:Clean|Dirty): +(\d+)", re.MULTILINE)


class ChildSampler:
    """Counts only private pages: that is where a forked worker grows, under a level RSS."""

    def __init__(self) -> None:
        self._due = 0.0
        self._fresh: int | None = None

    def refresh(self) -> None:
        """Slow, so the sender's thread calls it."""
        if (start := time.monotonic()) >= self._due:
            cost = time.thread_time()
            self._fresh = (_from_proc(os.getpid()) if _has_proc() else _from_psutil()) or None
            cost = time.thread_time() - cost
            self._due = start + max(_LEAST_PAUSE_SECONDS, cost * _PAUSE_FACTOR)

    def sample(self) -> int | None:
        """Each measurement is given once."""
        fresh, self._fresh = self._fresh, None
        return fresh


def _has_proc() -> bool:
    own = Path("/proc/self")
    return (own / f"task/{os.getpid()}/children").exists() and (own / "smaps_rollup").exists()


def _from_proc(pid: int) -> int:
    total = 0
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in listing.read_text().split():
                with suppress(OSError):
                    pages = Path(f"/proc/{child}/smaps_rollup").read_bytes()
                    total += sum(map(int, _PRIVATE.findall(pages))) << 10
                    total += _from_proc(int(child))
    return total


def _from_psutil() -> int:
    import psutil

    total = 0
    with suppress(psutil.Error):
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                total += child.memory_full_info().uss
    return total
