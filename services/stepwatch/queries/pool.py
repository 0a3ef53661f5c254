"""The query processes of this process: whose turn it is, and how much they take together."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from stepwatch.errors import BadInputError, BusyError
from stepwatch.queries.child import Child
from stepwatch.queries.limits import Capacity, Limits, too_much_disk, too_much_memory
from stepwatch.store.database import Store

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.02
_KEPT_SECONDS = 300


class Pool:
    """Processes start when they are first needed, and end after five minutes without a query."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.user_turns = threading.Semaphore(capacity.processes)
        self.rule_turns = threading.Semaphore(1)
        self.stream_turns = threading.Semaphore(capacity.streams)
        # Reentrant, because the garbage collector can close a dropped stream at any point.
        self._changed = threading.Condition(threading.RLock())
        self._idle: list[Child] = []
        self._busy: set[Child] = set()
        threading.Thread(target=self._watch, name="query-limits", daemon=True).start()

    def warm_up(self) -> None:
        """Starts a process for a query that is about to come. Does not wait for it."""
        with self._changed:
            if not self._idle:
                self._idle.append(Child())
                self._changed.notify()

    def take(self) -> Child:
        """The caller has a turn, and later calls `give_back`."""
        with self._changed:
            while self._idle and not self._idle[-1].is_alive():
                self._idle.pop().close()
            child = self._idle.pop() if self._idle else Child()
            self._busy.add(child)
            self._changed.notify()
            return child

    def give_back(self, child: Child, can_go_on: bool) -> None:
        with self._changed:
            self._busy.remove(child)
            child.check, child.idle_since = None, time.monotonic()
            if can_go_on and child.is_alive() and len(self._idle) < self.capacity.processes:
                self._idle.append(child)
                return
        child.close()

    def close_idle(self, seconds: float = 0) -> bool:
        """Ends the processes that have had no query for this long. Returns whether any had."""
        with self._changed:
            ended = [c for c in self._idle if time.monotonic() - c.idle_since >= seconds]
            self._idle = [child for child in self._idle if child not in ended]
        for child in ended:
            child.close()
        return bool(ended)

    def _watch(self) -> None:
        while True:
            with self._changed:
                if not self._busy:
                    self._changed.wait(_KEPT_SECONDS / 10 if self._idle else None)
            time.sleep(_WATCH_SECONDS)
            try:
                self._check()
            except Exception:
                # Without this thread, no later query would have a limit.
                log.exception("a query could not be stopped cleanly")

    def _check(self) -> None:
        self.close_idle(_KEPT_SECONDS)
        self._enforce(Child.measure_memory, self.capacity.memory_mb, too_much_memory)
        self._enforce(Child.measure_disk, self.capacity.disk_mb, too_much_disk)
        with self._changed:
            checks = [child.check for child in self._busy if child.check]
        for check in checks:
            check()

    def _enforce(
        self, measure: Callable[[Child], int], most_mb: int, refusal: Callable[[], BadInputError]
    ) -> None:
        """Past the limit, idle processes go first, and then the one that takes the most."""
        with self._changed:
            children = [child for child in (*self._idle, *self._busy) if child.error is None]
        used = {child: measure(child) for child in children}
        if sum(used.values()) <= most_mb << 20:
            return
        largest = max(used, key=used.__getitem__)
        if used[largest] <= most_mb << 20 and self.close_idle():
            return
        is_at_fault = used[largest] > (most_mb << 20) / self.capacity.processes
        largest.kill(refusal() if is_at_fault else BusyError("too many queries are open at once"))


@contextmanager
def wait_for_turn(turns: threading.Semaphore, limits: Limits) -> Iterator[None]:
    if not turns.acquire(timeout=limits.wait_seconds):
        raise BusyError(
            f"other queries kept every query process busy for {limits.wait_seconds:g} seconds. "
            "Try again, close streams that are no longer read, or raise query_processes"
        )
    try:
        yield
    finally:
        turns.release()


_lock = threading.RLock()
# By process id too, since a fork has no use for its parent's.
_pools: dict[tuple[int, Capacity, bool], Pool] = {}
_capacities: WeakKeyDictionary[Store, Capacity] = WeakKeyDictionary()


def set_capacity(store: Store, limits: Limits) -> None:
    """Makes the queries whose limits name no capacity, such as SQL rules, share in this one."""
    if limits.capacity is not None:
        _capacities[store] = limits.capacity


def find_pool(limits: Limits, store: Store | None = None) -> Pool:
    capacity = limits.capacity or (store and _capacities.get(store)) or Capacity()
    return _find_pool(capacity, for_lake=False)


def find_lake_pool(limits: Limits) -> Pool:
    """Its processes are given credentials, so they run no query of a store."""
    return _find_pool(limits.capacity or Capacity(), for_lake=True)


def _find_pool(capacity: Capacity, for_lake: bool) -> Pool:
    with _lock:
        if (key := (os.getpid(), capacity, for_lake)) not in _pools:
            _pools[key] = Pool(capacity)
        return _pools[key]


@atexit.register
def _close_pools() -> None:
    for (pid, *_), pool in list(_pools.items()):
        if pid == os.getpid():
            pool.close_idle()
