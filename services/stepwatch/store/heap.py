"""The C library's heap, which holds DuckDB's small objects and the rules' arrays."""

import ctypes
import sys

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_free_pages() -> None:
    """Left alone, glibc gives back only the end of a heap, so each thread's stays at its largest.

    With another C library, this does nothing.
    """
    if _TRIM is not None:
        _TRIM(ctypes.c_size_t(0))
