"""The blocks that a job wraps its work in."""

from __future__ import annotations

import functools
import inspect
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from stepwatch.client.adapters.precedence import precedence
from stepwatch.client.adapters.profilers import Profiler, start_profiler
from stepwatch.client.records import OperationRecord, StepIdentity, StepRecord
from stepwatch.client.reporter import Reporter
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, PHASE_TRAIN, Phase

Function = TypeVar("Function", bound=Callable[..., Any])
# The reporter is looked up at each use, since a decorated function may be called after a fork.
Lookup = Callable[[], Reporter | None]


class StepTimer:
    """One step. The program's own, unlike an automatic one, ends the automatic steps for good."""

    __slots__ = (
        "_framework",
        "_is_automatic",
        "_last_end_nanos",
        "_lookup",
        "_number",
        "_open",
        "_phase",
        "_start_nanos",
    )

    def __init__(
        self,
        lookup: Lookup,
        phase: Phase,
        number: int | None,
        framework: str | None = None,
        is_automatic: bool = False,
    ) -> None:
        self._lookup, self._phase, self._number = lookup, phase, number
        self._framework, self._is_automatic = framework, is_automatic
        self._open: tuple[Reporter, StepIdentity, Any, Any, Profiler | None] | None = None

    def __enter__(self) -> None:
        if (reporter := self._lookup()) is None:
            return
        if not (self._is_automatic or precedence.has_program_stepped):
            precedence.yield_to_program()
        if reporter.open_passes and (
            outer := reporter.open_passes.pop(threading.get_ident(), None)
        ):
            # An evaluation ends the training step around it. A loop over epochs has no steps.
            outer.end(keep=outer._phase != self._phase)
        reporter.steps_begun += 1
        every, profiler = reporter.options.trace_every, None
        if every and reporter.steps_begun % every == 0 and not reporter.open_steps:
            profiler = start_profiler(self._framework)
        memory = reporter.meter.begin()
        step = reporter.numbering.begin(self._phase, self._number)
        self._last_end_nanos = None if reporter.open_steps else reporter.last_end_nanos
        if self._phase == PHASE_TRAIN:
            reporter.sync_wait.begin()
        reporter.open_steps[step.id] = (step, threading.get_ident())
        reporter.phase = self._phase
        self._open = (reporter, step, reporter.step.get(), memory, profiler)
        reporter.step.set(step)
        self._start_nanos = time.perf_counter_ns()

    def __exit__(self, *exception: object) -> None:
        self.end(keep=True)

    def end(self, keep: bool, span: tuple[int, int] | None = None) -> StepIdentity | None:
        """`span` replaces the measured start and end, in the terms of `perf_counter_ns`."""
        now = time.perf_counter_ns()
        opened, self._open = self._open, None
        if opened is None or opened[0] is not self._lookup():
            return None
        reporter, step, outer, memory, profiler = opened
        start, end = span or (self._start_nanos, now)
        step.started_at_micros += (start - self._start_nanos) // 1000
        step.ended_at_micros = (time.time_ns() + end - now) // 1000
        reporter.step.set(outer)
        if keep:
            reporter.last_step, reporter.last_end_nanos = step, end
        reporter.open_steps.pop(step.id, None)
        if keep:
            readings, last_end = reporter.meter.end(memory), self._last_end_nanos
            gap = None if last_end is None or start < last_end else start - last_end
            wait = reporter.sync_wait.end() if step.phase == PHASE_TRAIN else None
            record = StepRecord(step, end - start, readings, gap, wait)
        else:
            reporter.numbering.discard(step)
        # After the memory is read, so that the profiler's own export is not in it.
        if profiler is not None and (content := profiler.stop()) and keep:
            reporter.add_trace(step, content, profiler.read)
        if keep:
            reporter.sender.add_step(record)
            reporter.reach_boundary(step.number)
        return step


@dataclass(slots=True, eq=False)
class _OpenOperation:
    reporter: Reporter
    name: str
    parent: _OpenOperation | None
    step: StepIdentity | None
    memory: int | None
    bytes_before: int | None
    heap_before: int | None
    started_at_micros: int
    start_nanos: int
    has_ended: bool = False


def _nearest_open(operation: _OpenOperation | None) -> _OpenOperation | None:
    """A task or a callback inherits the operation that made it, and may outlive it."""
    while operation is not None and operation.has_ended:
        operation = operation.parent
    return operation


class OperationTimer:
    """A context manager, plain or async, and a decorator. Threads and tasks may share one."""

    def __init__(self, lookup: Lookup, name: str, phase: Phase | None, source: str) -> None:
        self._lookup, self._name, self._phase, self._source = lookup, name, phase, source
        self._open: list[_OpenOperation] = []

    def __enter__(self) -> None:
        if (reporter := self._lookup()) is None:
            return
        parent, meter, memory = _nearest_open(reporter.operation.get()), reporter.meter, None
        if parent or reporter.steps_begun:
            meter.peaks.read(only_host=True)
        else:
            # A service has no steps to carry its memory, so its outermost operations do.
            reporter.phase = self._phase or PHASE_INFER
            memory = meter.begin()
        opened = _OpenOperation(
            reporter,
            self._name,
            parent,
            reporter.current_step(),
            memory,
            meter.peaks.get_held_bytes()[0],
            meter.operation_heap.sample(),
            time.time_ns() // 1000,
            time.perf_counter_ns(),
        )
        self._open.append(opened)
        reporter.operation.set(opened)

    def __exit__(self, *exception: object) -> None:
        now = time.perf_counter_ns()
        if (reporter := self._lookup()) is None or not self._open:
            return
        innermost = reporter.operation.get()
        opened = innermost if innermost in self._open else self._open[-1]
        self._open.remove(opened)
        if opened.reporter is not reporter:
            return
        parent_name = opened.parent.name if opened.parent else ""
        opened.parent, opened.has_ended = _nearest_open(opened.parent), True
        reporter.operation.set(opened.parent)
        step, meter = opened.step, reporter.meter
        heap_after = opened.heap_before and meter.operation_heap.read()
        sample = []
        if opened.memory is None or reporter.steps_begun:
            meter.peaks.read()
        else:
            sample = meter.end(opened.memory)
        record = OperationRecord(
            reporter.numbering.next_id(),
            self._name,
            parent_name,
            self._source,
            self._phase or (step.phase if step else None),
            step.number if step else None,
            opened.started_at_micros,
            now - opened.start_nanos,
            opened.bytes_before,
            *meter.peaks.get_held_bytes(),
            heap_after - opened.heap_before if heap_after and opened.heap_before else None,
            sample,
        )
        reporter.sender.add_operation(record)
        if sample:
            reporter.reach_boundary(None)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()

    def __call__(self, function: Function) -> Function:
        def fresh() -> OperationTimer:
            return OperationTimer(self._lookup, self._name, self._phase, self._source)

        async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
            with fresh():
                return await function(*args, **kwargs)

        def timed(*args: Any, **kwargs: Any) -> Any:
            with fresh():
                return function(*args, **kwargs)

        wrapper = timed_coroutine if inspect.iscoroutinefunction(function) else timed
        return cast(Function, functools.wraps(function)(wrapper))
