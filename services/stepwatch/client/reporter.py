"""One process's share of a run: its meter, its steps and its sender."""

import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from stepwatch.client.memory.meter import Meter
from stepwatch.client.options import Options
from stepwatch.client.records import StepIdentity, TraceRecord
from stepwatch.client.sender import Sender
from stepwatch.client.steps import StepBook
from stepwatch.wire.v1.payload_pb2 import Heartbeat, Trace

# A forked child must neither use nor free its parent's sockets and database handles.
_inherited: list["Reporter"] = []


class Reporter:
    def __init__(
        self, options: Options, meter: Meter, heartbeat: Callable[[], Heartbeat | None]
    ) -> None:
        self.options = options
        self.meter = meter
        self.book = StepBook()
        self.sender = Sender(options, heartbeat, meter.children.refresh)
        self.step: ContextVar[StepIdentity | None] = ContextVar("step", default=None)
        self.operation: ContextVar[Any] = ContextVar("operation", default=None)
        self.open_steps: dict[int, tuple[StepIdentity, int]] = {}
        self.steps_begun = 0
        self.relay: Any = None

    def current_step(self) -> StepIdentity | None:
        """This context's step. A thread has no context to inherit, so it gets the only open one."""
        step = self.step.get()
        if step is not None and step.ended_at_micros is None:
            return step
        others = list(self.open_steps.values())
        return others[0][0] if len(others) == 1 and others[0][1] != threading.get_ident() else None

    def add_trace(self, step: StepIdentity, content: bytes, read: Callable[[bytes], Trace]) -> None:
        self.sender.add_trace(TraceRecord(step, step.traces, content, read))
        step.traces += 1

    def forsake(self) -> None:
        """Called in a forked child, on its copy of the parent's."""
        self.sender.spool.let_go()
        _inherited.append(self)

    def for_child(self, close: Callable[[], None]) -> "Reporter":
        """A worker of its own, so that two processes' memory is never one series."""
        origin = self.options.origin
        worker = replace(origin, worker=f"{origin.worker[:240]}.{os.getpid()}")
        child = Reporter(replace(self.options, origin=worker), self.meter.for_child(), lambda: None)
        # multiprocessing ends its children without running atexit.
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, close, exitpriority=0)
        return child
