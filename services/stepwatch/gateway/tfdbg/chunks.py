"""Putting chunks together, within the listener's one bound on memory."""

import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from stepwatch.errors import BadInputError

RETRY_SECONDS = 60
_MOST_OPEN = 256
# Python's own cost for keeping one small thing.
OVERHEAD_BYTES = 1024

About = TypeVar("About")
Chunk = TypeVar("Chunk")


class Budget:
    """The bytes that all streams and the buffer hold between them."""

    def __init__(self, most_bytes: int) -> None:
        self.free_bytes = most_bytes
        self._lock = threading.Lock()

    def take(self, size: int) -> bool:
        with self._lock:
            if size > self.free_bytes:
                return False
            self.free_bytes -= size
            return True

    def give(self, size: int) -> None:
        with self._lock:
            self.free_bytes += size


@dataclass(slots=True)
class Whole(Generic[About, Chunk]):
    """Whoever takes it from the `Assembly` gives its `size` back to the budget."""

    about: About
    count: int
    chunks: dict[int, Chunk] = field(default_factory=dict)
    size: int = 0
    arrived: int = 0
    problem: str | None = None
    touched_at: float = 0.0

    def in_order(self) -> list[Chunk]:
        return [self.chunks[index] for index in range(self.count)]


class Assembly(Generic[About, Chunk]):
    """One stream's unfinished graphs or tensors. Their chunks may interleave."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._open: dict[Hashable, Whole[About, Chunk]] = {}

    def add(
        self, key: Hashable, about: About, index: int, count: int, chunk: Chunk, size: int
    ) -> Whole[About, Chunk] | None:
        """The whole, if this was its last chunk. It has a problem if it did not fit."""
        if (index, count) == (0, 1) and self._budget.take(size + OVERHEAD_BYTES):
            return Whole(about, 1, {0: chunk}, size + OVERHEAD_BYTES)
        whole = self._open.get(key) or Whole(about, count)
        if not 0 <= index < count or count != whole.count or index in whole.chunks:
            raise BadInputError("a chunk whose number is impossible")
        if key not in self._open and len(self._open) >= _MOST_OPEN:
            raise BadInputError("a chunk beside too many unfinished ones")
        whole.arrived += 1
        if whole.problem is None and self._budget.take(size + OVERHEAD_BYTES):
            whole.chunks[index] = chunk
            whole.size += size + OVERHEAD_BYTES
        else:
            self._abandon(whole, "did not fit in the listener's buffer")
        if whole.arrived == count:
            self._open.pop(key, None)
            return whole
        whole.touched_at = time.monotonic()
        self._open[key] = whole
        return None

    def take_unfinished(self, idle_seconds: float) -> list[Whole[About, Chunk]]:
        cutoff = time.monotonic() - idle_seconds
        keys = [key for key, whole in self._open.items() if whole.touched_at <= cutoff]
        return [self._abandon(self._open.pop(key), "had chunks missing") for key in keys]

    def _abandon(self, whole: Whole[About, Chunk], problem: str) -> Whole[About, Chunk]:
        self._budget.give(whole.size)
        whole.chunks, whole.size, whole.problem = {}, 0, whole.problem or problem
        return whole
