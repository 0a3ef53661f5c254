"""Makes each pass of a `for` loop a step."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Generic, TypeVar, cast

from stepwatch.client.timers import Lookup, StepTimer
from stepwatch.wire.v1.payload_pb2 import Phase

Item = TypeVar("Item")


class Loop(Generic[Item]):
    """A step lasts from an item's arrival to the request for the next, so fetching is the gap."""

    def __init__(
        self, lookup: Lookup, items: Iterable[Item], phase: Callable[[], Phase], start: int | None
    ) -> None:
        self._lookup, self._items, self._phase, self._start = lookup, items, phase, start

    def __iter__(self) -> Iterator[Item]:
        reporter = self._lookup()
        around = reporter.current_step() if reporter else None
        try:
            # In a list, so that this frame does not keep a batch that the job has let go of.
            for box in map(_box, self._items):
                number, self._start = self._start, None
                timer = StepTimer(self._lookup, self._phase(), number)
                passes, thread = reporter.open_passes if reporter else {}, threading.get_ident()
                with timer:
                    passes[thread] = timer
                    try:
                        yield box.pop()
                    finally:
                        if passes.get(thread) is timer:
                            del passes[thread]
        finally:
            # What is logged after an evaluation belongs to the training step that it interrupted.
            last = reporter.last_step if reporter else None
            if reporter and around and last and last.phase != around.phase:
                reporter.last_step = around


class SizedLoop(Loop[Item]):
    """For progress bars and schedulers, which ask a loader for its length."""

    def __len__(self) -> int:
        return len(cast(Sized, self._items))

    def __bool__(self) -> bool:
        return bool(self._items)


def _box(item: Item) -> list[Item]:
    return [item]
