"""A run, as the job sees it."""

import atexit
import operator
import os
import sys
import time
import traceback
from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from stepwatch import config
from stepwatch.client.destination import Destination, find_destination, find_listener
from stepwatch.client.host_memory import HostMemory
from stepwatch.client.records import StepIdentity, StepRecord, TraceRecord
from stepwatch.client.sender import Sender
from stepwatch.client.steps import StepBook
from stepwatch.client.warn import warn_once
from stepwatch.errors import BadInputError, UsageError
from stepwatch.wire.envelope import MAX_NAME_CHARACTERS, Origin
from stepwatch.wire.phase import parse_phase
from stepwatch.wire.v1 import payload_pb2
from stepwatch.wire.v1.payload_pb2 import PHASE_TRAIN, Heartbeat, Phase

if TYPE_CHECKING:
    from stepwatch.client.relay import Relay
    from stepwatch.wire.v1.tfdbg_pb2 import Stamp

_CLOSE_SECONDS = 10


def init(
    job: str,
    *,
    run: str | None = None,
    worker: str | int | None = None,
    tags: Mapping[str, object] | None = None,
    url: str | None = None,
    kafka: str | None = None,
) -> "Run":
    """Start reporting for this process. It returns at once, whether or not the server is up."""
    run = run or f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"
    job = job or Path(sys.argv[0]).stem or "job"
    origin = Origin(_name(job), _name(run), _name(worker or 0))
    try:
        destination = find_destination(url, kafka)
    except UsageError as error:
        warn_once("settings", str(error))
        destination = Destination("url", url or config.DEFAULT_URL)
    return Run(origin, {_name(k): _text(v) for k, v in (tags or {}).items()}, destination)


class Run:
    """One worker of one run. Nothing raises: trouble is logged once, on the `stepwatch` logger."""

    def __init__(self, origin: Origin, tags: dict[str, str], destination: Destination) -> None:
        self.job, self.run, self.worker = origin.job, origin.run, origin.worker
        self._tags = tags
        self._status = payload_pb2.STATUS_RUNNING
        self._error = ""
        self._book = StepBook()
        self._current: ContextVar[StepIdentity | None] = ContextVar("step", default=None)
        self._memory = HostMemory()
        self._sender = Sender(origin, destination, self._heartbeat)
        self._destination = destination
        self._relay: Relay | None = None
        atexit.register(self.close)

    def step(
        self, phase: str | None = None, step: int | None = None
    ) -> AbstractContextManager[None]:
        """Time a block and measure its memory. Numbers count up within each phase unless given."""
        return _Step(self, _phase(phase) or PHASE_TRAIN, _number(step))

    def log_step_stats(self, stats: Any, step: int | None = None, phase: str | None = None) -> None:
        """Send a RunMetadata, a StepStats or the bytes of either.

        It joins the step that is open, else the latest step with that number, else the last step
        if that has no trace yet. Failing those, it is a step of its own.
        """
        try:
            if isinstance(stats, bytes | bytearray | memoryview):
                content = bytes(stats)
            else:
                content = getattr(stats, "step_stats", stats).SerializeToString()
        except Exception as error:
            warn_once("trace", f"log_step_stats needs a RunMetadata, StepStats or bytes: {error}")
            return
        given, number = _phase(phase), _number(step)
        found = self._book.find_traced(given, number, self._current.get())
        identity = found or self._book.add_traced(given or PHASE_TRAIN, number)
        self._sender.add(TraceRecord(identity, identity.traces, content, found is None))
        identity.traces += 1

    def debug_url(self, gateway: str | None = None) -> str:
        """A URL for any tfdbg client, whose events then land under this run and its steps.

        `gateway` is the listener's HOST:PORT. By default it is the `grpc` setting, else port 6064
        on the server's host. While the listener is away, events are dropped and the job goes on.
        """
        if self._relay is None:
            from stepwatch.client.relay import Relay

            address = gateway or find_listener(self._destination)
            dropped = partial(self._sender.drop, f"debugger events, as {address} did not take them")
            self._relay = Relay(address.removeprefix("grpc://"), self._stamp_at, dropped)
        return self._relay.url

    def _stamp_at(self, micros: float) -> "Stamp":
        from stepwatch.wire.v1.tfdbg_pb2 import Stamp

        step = self._book.find_running_at(micros)
        names = {"job": self.job, "run": self.run, "worker": self.worker}
        return Stamp(**names, step=step.message() if step else None)

    def close(self) -> None:
        """Mark the worker finished, and wait a few seconds for what is unsent."""
        self._end(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, stack: TracebackType | None
    ) -> None:
        self._end(None if isinstance(error, SystemExit) and not error.code else error)

    def _end(self, error: BaseException | None) -> None:
        if self._status != payload_pb2.STATUS_RUNNING:
            return
        if self._relay is not None:
            self._relay.flush(_CLOSE_SECONDS / 2)
        if error is not None:
            self._error = _text("".join(traceback.format_exception_only(error)).strip())
        self._status = payload_pb2.STATUS_FAILED if self._error else payload_pb2.STATUS_FINISHED
        atexit.unregister(self.close)
        self._sender.close(_CLOSE_SECONDS)
        self._memory.close()

    def _heartbeat(self) -> Heartbeat:
        now = time.time_ns() // 1000
        return Heartbeat(at_micros=now, status=self._status, tags=self._tags, error=self._error)


class _Step:
    __slots__ = ("_identity", "_number", "_outer", "_phase", "_run", "_start_nanos")

    def __init__(self, run: Run, phase: Phase, number: int | None) -> None:
        self._run, self._phase, self._number = run, phase, number

    def __enter__(self) -> None:
        run = self._run
        self._identity = run._book.begin(self._phase, self._number)
        self._outer = run._current.get()
        run._current.set(self._identity)
        run._memory.begin()
        self._start_nanos = time.perf_counter_ns()

    def __exit__(self, *exception: object) -> None:
        nanos = time.perf_counter_ns() - self._start_nanos
        run = self._run
        self._identity.ended_at_micros = time.time_ns() // 1000
        run._current.set(self._outer)
        run._sender.add(StepRecord(self._identity, nanos, [run._memory.end()]))


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()[:4096]


def _name(value: object) -> str:
    return _text(value)[:MAX_NAME_CHARACTERS]


def _phase(text: str | None) -> Phase | None:
    try:
        return None if text is None else parse_phase(str(text))
    except BadInputError as error:
        warn_once("phase", f"{error}; the default is used instead")
        return None


def _number(value: Any) -> int | None:
    try:
        return None if value is None else operator.index(value)
    except TypeError:
        warn_once("number", f"{value!r} is not a step number; steps are counted instead")
        return None
