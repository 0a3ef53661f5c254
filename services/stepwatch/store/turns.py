"""Lets ingest go before the alert rules, with which it shares one interpreter.

Side by side, two threads of many short calls spend half of their time handing it to each other.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class Turns:
    """One thread goes `first`. Another works `between` its turns, and is never starved."""

    def __init__(self, patience_seconds: float = 1.0) -> None:
        self._patience_seconds = patience_seconds
        self._free = threading.Event()
        self._free.set()
        self._insisting_until = 0.0

    @contextmanager
    def first(self) -> Iterator[None]:
        self._free.clear()
        try:
            yield
        finally:
            self.end()

    def end(self) -> None:
        """Called early, before a long call that needs no interpreter."""
        self._free.set()

    def between(self, items: Iterable[T]) -> Iterator[T]:
        """Waits before an item for a turn to end, then goes on for half as long regardless."""
        for item in items:
            if not self._free.is_set() and (began := time.monotonic()) >= self._insisting_until:
                self._free.wait(self._patience_seconds)
                ended = time.monotonic()
                self._insisting_until = ended + (ended - began) / 2
            yield item
