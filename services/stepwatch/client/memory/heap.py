"""What malloc has handed out. It tells a leak far more cleanly than resident memory does."""

import ctypes
import time

# mallinfo2 walks the free lists: a microsecond on a clean heap, and tens of milliseconds on a
# fragmented one. Each step earns this much, and a sample waits until the last one is paid off.
_NANOS_PER_STEP = 12_000


class _Info(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


class HeapSampler:
    """Needs glibc 2.33 or later, and gives nothing without it."""

    def __init__(self) -> None:
        self._debt_nanos = 0
        try:
            # PyDLL keeps the GIL. Giving it up could mean a wait of 5 ms to get it back.
            self._mallinfo = ctypes.PyDLL(None).mallinfo2
            self._mallinfo.restype = _Info
            self._works = True
        except (AttributeError, OSError, TypeError):
            self._works = False

    def sample(self) -> int | None:
        self._debt_nanos -= _NANOS_PER_STEP
        return self.read() if self._debt_nanos <= 0 and self._works else None

    def read(self) -> int | None:
        """For the second of a pair, after `sample` has given the first. It is paid off too."""
        start = time.perf_counter_ns()
        info = self._mallinfo()
        self._debt_nanos = max(self._debt_nanos, 0) + time.perf_counter_ns() - start
        # Zero means that another allocator, such as jemalloc, has taken malloc's place.
        return int(info.uordblks + info.hblkhd) or None
