"""What malloc has handed out. It tells a leak far more cleanly than resident memory does."""

import ctypes

from stepwatch.client.measure.budget import Budget

# mallinfo2 walks the free lists: a microsecond on a clean heap, and tens of milliseconds on a
# fragmented one. So it gets this much for each step, and this share of the time besides.
_SECONDS_PER_STEP = 4e-6
_SHARE = 0.001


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
        self._budget = Budget(_SHARE)
        try:
            # PyDLL keeps the GIL. Giving it up could mean a wait of 5 ms to get it back.
            self._mallinfo = ctypes.PyDLL(None).mallinfo2
            self._mallinfo.restype = _Info
            self._works = True
        except (AttributeError, OSError, TypeError):
            self._works = False

    def sample(self) -> int | None:
        return self.read() if self._works and self._budget.allows(_SECONDS_PER_STEP) else None

    def read(self) -> int | None:
        """For the second of a pair, after `sample` has given the first. It is paid off too."""
        info = self._budget.spend(self._mallinfo)
        # Zero means that another allocator, such as jemalloc, has taken malloc's place.
        return int(info.uordblks + info.hblkhd) or None
