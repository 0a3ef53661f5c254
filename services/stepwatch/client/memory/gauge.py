"""Turns a counter with a high-water mark into one step's peak."""

from typing import Protocol

Reading = tuple[str, int | None, int | None, int | None, str]
"""The allocator, peak bytes, held bytes, limit bytes and method."""

Level = tuple[int | None, int]
"""The high-water mark, if there is one, and the bytes held now."""


class Gauge(Protocol):
    allocator: str
    limit_bytes: int | None

    def read(self) -> Level: ...

    def reset(self) -> bool:
        """Bring the high-water mark down to what is held now, if that can be done."""


def measure(gauge: Gauge, before: Level | None) -> Reading:
    """`before` is None after a reset. Without one, the mark is this step's only if it has risen."""
    mark, held = gauge.read()
    if mark is not None and (before is None or mark > (before[0] or 0)):
        return gauge.allocator, max(mark, held), held, gauge.limit_bytes, "high_water_mark"
    peak = held if before is None else max(before[1], held)
    return gauge.allocator, peak, held, gauge.limit_bytes, "before_and_after"
