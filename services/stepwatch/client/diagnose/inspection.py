"""One diagnosis of a growing process, on a background thread. It leaves everything switched off."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from stepwatch.client.diagnose.allocations import Tracker, can_track
from stepwatch.client.diagnose.boundaries import Boundaries
from stepwatch.client.diagnose.containers import Holder, count_containers, find_holders
from stepwatch.client.diagnose.cuda import CudaHistory
from stepwatch.client.diagnose.keeping_lines import LineWatch
from stepwatch.client.diagnose.sites import Keeper, Site, Window, choose_sites
from stepwatch.client.diagnose.trigger import Rise
from stepwatch.wire.frames import Stack

# The first window lasts this many steps, within these bounds. The second is twice as long.
_WINDOW_STEPS, _LEAST_WINDOW_STEPS = 20, 2
_LEAST_WINDOW_SECONDS, _LONGEST_WINDOW_SECONDS = 0.2, 1.0
_WATCHED_HOLDERS = 3
_POLL_SECONDS = 0.01
_YIELD_SECONDS = 0.002


class Target(NamedTuple):
    """What grows. `read_bytes` gives an allocator's latest level."""

    rises: Mapping[str, Rise]
    read_bytes: Callable[[str], int]
    with_small_objects: bool
    watch_seconds: float
    """How long a growing container may be watched for the line that adds to it."""


class _Interval(NamedTuple):
    length: float
    holders: list[Holder]


class Inspection:
    """Once `hurry` is set it waits for nothing more, and reports what it has."""

    def __init__(self, target: Target, boundaries: Boundaries, hurry: threading.Event) -> None:
        self._target, self._boundaries, self._hurry = target, boundaries, hurry
        self.steps_per_second = max(rise.steps_per_second for rise in target.rises.values())
        step_seconds = 1 / self.steps_per_second if self.steps_per_second else 0
        self._pause_within = 3 * step_seconds + 0.1 * bool(step_seconds)
        seconds = min(_WINDOW_STEPS * step_seconds or 1, _LONGEST_WINDOW_SECONDS)
        seconds = max(seconds, _LEAST_WINDOW_SECONDS)
        self._window = (
            max(seconds * self.steps_per_second, _LEAST_WINDOW_STEPS * bool(step_seconds))
            or seconds
        )
        self._windows: dict[str, list[Window]] = defaultdict(list)

    def run(self, with_holders: bool) -> dict[str, list[Site]]:
        """By allocator. Empty if the growth stopped meanwhile, or a debugger has the job."""
        with self._boundaries.paused(self._pause_within):
            if self._boundaries.is_traced:
                return {}
        intervals, stacks = list[_Interval](), dict[int, Stack]()
        if not with_holders:
            self._track(self._window)
            self._track(2 * self._window)
        elif (found := self._follow_holders()) is not None:
            intervals, stacks = found
        else:
            return {}
        return {
            allocator: choose_sites(
                rise.bytes_per_second / (self.steps_per_second or 1),
                *_weigh(allocator, intervals, stacks),
                self._windows[allocator],
            )
            for allocator, rise in self._target.rises.items()
        }

    def _follow_holders(self) -> tuple[list[_Interval], dict[int, Stack]] | None:
        start, levels = self._read_clock(), self._read_levels()
        counts = count_containers(self._yield_to_job)
        self._track(self._window)
        if not self._wait_for_growth(levels):
            return None
        middle, levels = self._read_clock(), self._read_levels()
        first, counts = find_holders(counts, self._yield_to_job)
        growing = sorted(first, key=lambda holder: -sum(holder.grown_bytes.values()))
        watched = [h for h in growing[:_WATCHED_HOLDERS] if self._matters(h, middle - start)]
        watch = LineWatch(watched, self._yield_to_job)
        try:
            watch.start()
            self._boundaries.on_each = watch.enter_thread
            stop_at = time.monotonic() + self._target.watch_seconds
            self._wait(lambda: watch.is_done() or time.monotonic() > stop_at)
        finally:
            self._boundaries.on_each = None
            stacks = watch.stop()
        self._track(2 * self._window)
        if not self._wait_for_growth(levels):
            return None
        end = self._read_clock()
        second, _ = find_holders(counts, self._yield_to_job)
        return [_Interval(middle - start, first), _Interval(end - middle, second)], stacks

    def _matters(self, holder: Holder, length: float) -> bool:
        seconds = length / (self.steps_per_second or 1)
        return any(
            holder.grown_bytes.get(allocator, 0) >= rise.bytes_per_second * seconds / 10
            for allocator, rise in self._target.rises.items()
        )

    def _track(self, length: float) -> None:
        """Notes what each line allocates in so many steps, and does not free."""
        if self._hurry.is_set():
            return
        rises, boundaries = self._target.rises, self._boundaries
        with ExitStack() as stack:
            tracker = history = None
            if "host" in rises and can_track():
                stack.callback((tracker := Tracker(self._target.with_small_objects)).close)
            with boundaries.paused(self._pause_within):
                if rises.keys() != {"host"} and (history := CudaHistory.start()):
                    stack.callback(history.stop)
                before = history.measure() if history else {}
                if tracker and not boundaries.is_profiled:
                    tracker.start()
                start = self._read_clock()
            # A service's requests may stop coming.
            stop_at = time.monotonic() + 10 * length / (self.steps_per_second or 1)
            self._wait(lambda: self._read_clock() >= start + length or time.monotonic() > stop_at)
            with boundaries.paused(0 if self._hurry.is_set() else self._pause_within):
                length = self._read_clock() - start
                if tracker:
                    tracker.stop()
                after = history.measure() if history else {}
            if tracker:
                self._windows["host"].append(Window(length, tracker.read()))
        for allocator, lines in after.items():
            self._windows[allocator].append(Window(length, _subtract(lines, before.get(allocator))))

    def _wait_for_growth(self, levels: Mapping[str, int]) -> bool:
        """Memory that grows in jumps, as at each epoch, is waited for."""
        rises = self._target.rises
        longest = max(rise.seconds for rise in rises.values())
        stop_at = time.monotonic() + longest

        def has_grown() -> bool:
            return any(
                self._target.read_bytes(allocator) - levels[allocator]
                >= rise.bytes_per_second * min(rise.seconds / 16, _LONGEST_WINDOW_SECONDS * 10)
                for allocator, rise in rises.items()
            )

        self._wait(lambda: has_grown() or time.monotonic() > stop_at, 10 * _POLL_SECONDS)
        return has_grown() or self._hurry.is_set()

    def _read_levels(self) -> dict[str, int]:
        return {allocator: self._target.read_bytes(allocator) for allocator in self._target.rises}

    def _read_clock(self) -> float:
        return self._boundaries.count if self.steps_per_second else time.monotonic()

    def _wait(self, is_over: Callable[[], bool], poll_seconds: float = _POLL_SECONDS) -> None:
        while not is_over() and not self._hurry.wait(poll_seconds):
            pass

    def _yield_to_job(self) -> None:
        self._hurry.wait(_YIELD_SECONDS)


def _subtract(
    after: Mapping[Stack, tuple[int, int]], before: Mapping[Stack, tuple[int, int]] | None
) -> dict[Stack, tuple[int, int]]:
    """A recording that the job started has older blocks in it."""
    earlier = {stack[-1]: kept for stack, kept in (before or {}).items()}
    lines = ((s, kept, earlier.get(s[-1], (0, 0))) for s, kept in after.items() if s)
    return {s: (new[0] - old[0], new[1] - old[1]) for s, new, old in lines if new[0] > old[0]}


def _weigh(
    allocator: str, intervals: list[_Interval], stacks: Mapping[int, Stack]
) -> tuple[list[Keeper], list[float]]:
    """The holders that grew in both intervals, and the rates at which others turn over."""
    intervals = [interval for interval in intervals if interval.length > 0]
    if not intervals:
        return [], []
    first = {holder.id: holder for holder in intervals[0].holders}
    named = {holder.name: holder for holder in intervals[0].holders if holder.name}
    keepers = []
    for holder in intervals[-1].holders:
        earlier = first.get(holder.id) or named.get(holder.name)
        grown = [each.grown_bytes.get(allocator, 0) for each in (earlier, holder) if each]
        if earlier and min(grown) > 0:
            rate = sum(grown) / (intervals[0].length + intervals[-1].length)
            held, stack = holder.bytes.get(allocator, 0), stacks.get(earlier.id, ())
            keepers.append(Keeper(holder.name, holder.contents, held, rate, stack))
    turnover = [
        holder.replaced_bytes.get(allocator, 0) / interval.length
        for interval in intervals
        for holder in interval.holders
    ]
    return sorted(keepers, key=lambda keeper: -(keeper.rate or 0)), turnover
