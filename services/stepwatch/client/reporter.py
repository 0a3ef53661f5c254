"""One process's share of a run: its meter, its steps, its heartbeats and its sender."""

import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict, replace
from typing import Any

from stepwatch.client.context.command import Context
from stepwatch.client.delivery.sender import Sender
from stepwatch.client.delivery.spool import Spool
from stepwatch.client.diagnose.diagnoser import Diagnoser
from stepwatch.client.ending import Ending, describe
from stepwatch.client.measure.gauge import Reading
from stepwatch.client.measure.meter import Meter
from stepwatch.client.measure.sync_wait import SyncWait
from stepwatch.client.measure.utilization import UtilizationMeter
from stepwatch.client.metrics import MetricFilter
from stepwatch.client.monitor import Monitor
from stepwatch.client.options import Options, as_name
from stepwatch.client.records import (
    DiagnosisRecord,
    LogRecord,
    SampleRecord,
    StepIdentity,
    TraceRecord,
)
from stepwatch.client.steps import StepNumbering
from stepwatch.wire.envelope import Sealer
from stepwatch.wire.frames import remove_source
from stepwatch.wire.out_of_memory import is_out_of_memory
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import (
    PHASE_TRAIN,
    STATUS_RUNNING,
    Diagnosis,
    Heartbeat,
    Payload,
    Trace,
)

# The parent sends what its child leaves in the spool.
_CHILD_CLOSE_SECONDS = 0.1
_RELAY_FLUSH_SECONDS = 3
# A job that handles SIGTERM may end at any moment, so at first its steps are sent as they come.
# One that still runs long after any scheduler's grace period has ignored it.
_HURRY_SECONDS = 30
_IGNORED_SECONDS = 600

# A forked child must neither use nor free its parent's sockets and database handles.
_inherited: list["Reporter"] = []


class Reporter:
    """A forked child's has the pid of its `parent`, and sends no heartbeats."""

    def __init__(
        self, options: Options, tags: Mapping[str, str], parent: int | None = None
    ) -> None:
        self.options = options
        self.resets_peaks = options.reset_peaks
        self.numbering = StepNumbering()
        self.step: ContextVar[StepIdentity | None] = ContextVar("step", default=None)
        self.operation: ContextVar[Any] = ContextVar("operation", default=None)
        self.open_steps: dict[int, tuple[StepIdentity, int]] = {}
        self.open_passes: dict[int, Any] = {}
        """The timer of each thread's pass through `run.iterate`."""
        self.last_step: StepIdentity | None = None
        self.last_end_nanos: int | None = None
        self.sync_wait = SyncWait()
        self.steps_begun = 0
        self.phase = PHASE_TRAIN
        """That of the latest step or request, which samples take."""
        self.relay: Any = None
        self._parent, self._pid = parent, os.getpid()
        self._identity = Heartbeat(
            tags={**options.tags, **tags},
            host=as_name(socket.gethostname()),
            pid=self._pid,
            started_at_micros=time.time_ns() // 1000,
        )
        self._ending: Ending | None = None
        self._asked_to_end_at = -float(_IGNORED_SECONDS)
        self._context: Context | None = None
        if parent is None:
            self._context = Context(with_source=options.with_source, own_thread=False)
        self._utilization: UtilizationMeter | None = None
        self.sender = Sender(options, self._heartbeat)
        self._metrics = MetricFilter(self.sender.drop)
        self._diagnoser: Diagnoser | None = None
        # A forked child is asked by its parent.
        if options.diagnose and parent is None:
            self._diagnoser = Diagnoser(
                self._add_diagnosis, self._leave_diagnosis, options.with_source
            )
        self._monitor = Monitor.acquire()
        self.meter = Meter(self._monitor.peaks, self._add_sample)
        # A forked child's processor time is counted by its parent.
        if self._context is not None:
            self._utilization = UtilizationMeter(
                self.sender.add_step,
                list_allocators=self.meter.latest.copy,
                first=self._context.find,
            )
        self._monitor.add(self)

    def current_step(self) -> StepIdentity | None:
        """This context's step. A thread has no context to inherit, so it gets the only open one."""
        step = self.step.get()
        if step is not None and step.ended_at_micros is None:
            return step
        others = list(self.open_steps.values())
        return others[0][0] if len(others) == 1 and others[0][1] != threading.get_ident() else None

    def log(self, values: Mapping[str, object], step: StepIdentity | None = None) -> None:
        """An adapter gives the step. It leaves out the names that the program logs itself."""
        if step is None:
            step = self.current_step() or self.last_step
            self._metrics.note_programs(values, step.phase if step else self.phase)
        else:
            values = self._metrics.without_programs(values, step.phase)
        if accepted := self._metrics.accept(values):
            if step is None:
                now = time.time_ns() // 1000
                step = StepIdentity(self.numbering.next_id(), None, self.phase, now, timed=False)
            self.sender.add_log(LogRecord(step, accepted, self.sender.drop))

    def add_trace(self, step: StepIdentity, content: bytes, read: Callable[[bytes], Trace]) -> None:
        self.sender.add_trace(TraceRecord(step, step.traces, content, read))
        step.traces += 1

    def reach_boundary(self, step: int | None) -> None:
        """A step has ended, or a service's request."""
        if (diagnoser := self._diagnoser) is not None:
            diagnoser.step = step
            diagnoser.boundaries.reach()

    def tick(self) -> None:
        if self._ending is None:
            self.meter.tick()
            if self._diagnoser:
                self._diagnoser.tick(self.meter.latest.copy())
            if self._was_asked_to_end(_HURRY_SECONDS):
                self.sender.flush(0)

    def report_stop(self, seconds: float) -> None:
        self._asked_to_end_at = time.monotonic()
        self.meter.sample()
        self.sender.flush(0 if self._has_parent() else seconds)

    def close(self, cause: BaseException | Ending | None) -> None:
        """Reports how the worker ended, and waits a few seconds for what is unsent."""
        ending = cause if isinstance(cause, Ending) else describe(cause)
        if self._was_asked_to_end(_IGNORED_SECONDS) or self._monitor.has_unanswered_sigterm():
            ending = ending.after_sigterm()
        try:
            self.meter.sample(even_if_calm=bool(ending.error))
            if self._utilization:
                self._utilization.close()
            if self._diagnoser:
                self._diagnoser.close(is_out_of_memory(ending.error), self.meter.latest.copy())
            if not self.options.with_source:
                ending = replace(ending, traceback=remove_source(ending.traceback))
            if self.relay is not None:
                # Some versions of Python start no thread once they are exiting.
                with suppress(RuntimeError):
                    self.relay.flush(_RELAY_FLUSH_SECONDS)
            self._ending = ending
            if self._has_parent():
                self.sender.close(_CHILD_CLOSE_SECONDS, warn_unsent=False)
            else:
                self.sender.close()
        finally:
            self.sync_wait.close()
            self._monitor.release(self)

    def release_after_fork(self) -> None:
        """Called in a forked child, on its copy of the parent's."""
        self.sender.spool.let_go()
        _inherited.append(self)
        if self._diagnoser:
            self._diagnoser.children.after_fork()

    def for_child(self) -> "Reporter":
        """A worker of its own, so that two processes' memory is never one series."""
        origin = self.options.origin
        worker = replace(origin, worker=f"{origin.worker[:240]}.{os.getpid()}")
        return Reporter(replace(self.options, origin=worker), {}, self._pid)

    def _has_parent(self) -> bool:
        return self._parent is not None and os.getppid() == self._parent

    def _was_asked_to_end(self, within_seconds: float) -> bool:
        return time.monotonic() < self._asked_to_end_at + within_seconds

    def _add_sample(self, readings: list[Reading]) -> None:
        now = time.time_ns() // 1000
        self.sender.add_step(SampleRecord(self.numbering.next_id(), self.phase, now, readings))

    def _add_diagnosis(self, diagnosis: Diagnosis) -> None:
        self.sender.add_step(DiagnosisRecord(diagnosis))

    def _leave_diagnosis(self, diagnosis: Diagnosis) -> None:
        """In a forked child: into a spool that the parent takes over, under the parent's name."""
        options = self.options
        spool = Spool(options.spool, options.destination, options.spool_bytes)
        spool.open()
        spool.add(Sealer().seal(options.origin, TOPIC_STEPS, Payload(diagnoses=[diagnosis])), 1)
        spool.close()

    def _heartbeat(self) -> Heartbeat | None:
        if self._context is None:
            return None
        command, git_commit = self._context.read()
        ending = self._ending or Ending(STATUS_RUNNING)
        if self._ending is None and self._was_asked_to_end(_IGNORED_SECONDS):
            ending = ending.after_sigterm()
        heartbeat = Heartbeat(at_micros=time.time_ns() // 1000, **asdict(ending))
        if self.steps_begun:
            heartbeat.phase = self.phase
        heartbeat.command, heartbeat.git_commit = command, git_commit
        if self._utilization:
            heartbeat.gpu_model = self._utilization.gpu_model
        heartbeat.MergeFrom(self._identity)
        return heartbeat
