"""A run, as the job sees it."""

from __future__ import annotations

import atexit
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import AbstractContextManager
from functools import partial
from types import TracebackType
from typing import Any, Self

from stepwatch.client.ending import Ending, exits
from stepwatch.client.loop import Item, Loop, SizedLoop
from stepwatch.client.options import Options, as_name, as_text, read_options
from stepwatch.client.records import find_start_micros, read_step_stats
from stepwatch.client.reporter import Reporter
from stepwatch.client.supervise.startup import folder
from stepwatch.client.timers import OperationTimer, StepTimer
from stepwatch.client.warn import warn_once
from stepwatch.errors import BadInputError
from stepwatch.wire.phase import parse_phase
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, PHASE_TRAIN, Phase


def init(
    job: str | None = None,
    *,
    run: str | None = None,
    worker: str | int | None = None,
    tags: Mapping[str, object] | None = None,
    url: str | None = None,
    kafka: str | None = None,
    token: str | None = None,
    trace_every: int | None = None,
    reset_peaks: bool | None = None,
    diagnose: bool | None = None,
) -> Run:
    """Start reporting for this process. It returns at once, whether or not the server is up.

    What is not given comes from `STEPWATCH_*`, then stepwatch.toml, then the launcher.
    """
    arguments = {
        "job": job,
        "run": run,
        "worker": worker,
        "url": url,
        "kafka": kafka,
        "token": token,
        "trace_every": trace_every,
        "reset_peaks": reset_peaks,
        "diagnose": diagnose,
    }
    if not isinstance(tags, Mapping | None):
        warn_once("tags", "tags must be a mapping, so they are left out")
        tags = None
    texts = {as_name(key): as_text(value) for key, value in (tags or {}).items()}
    if folder.OWN is not None:
        from stepwatch.client.supervise.joining import join_by_init

        return join_by_init(arguments, texts)
    return Run(read_options(**arguments), texts)


class Run:
    """One worker of one run. Nothing raises: trouble is logged once, on the `stepwatch` logger."""

    def __init__(
        self,
        options: Options,
        tags: dict[str, str],
        make_reporter: Callable[[Options, dict[str, str]], Reporter] = Reporter,
    ) -> None:
        origin = options.origin
        self.job, self.run, self.worker = origin.job, origin.run, origin.worker
        self._earlier_error = getattr(sys, "last_value", None)
        self._lock = threading.RLock()
        self._parents: Reporter | None = None
        self._reporter: Reporter | None = make_reporter(options, tags)
        atexit.register(self._at_exit)
        self._close_with_child_process()
        exits.add(self)
        _runs.add(self)

    def step(
        self, phase: str | None = None, step: int | None = None
    ) -> AbstractContextManager[None]:
        """Time a block and measure its memory. Numbers count up within each phase unless given.

        The phase defaults to train, or to infer while PyTorch's autograd is off.
        """
        return StepTimer(self._lookup, _phase(phase) or _default_phase(), _number(step))

    def iterate(
        self, items: Iterable[Item], phase: str | None = None, start: int | None = None
    ) -> Iterable[Item]:
        """Make each pass of a `for` loop a step. The wait for the next item is its gap.

        `start` is the first step's number, for a job that resumes.
        """
        given, kind = _phase(phase), SizedLoop if isinstance(items, Sized) else Loop
        return kind(self._lookup, items, lambda: given or _default_phase(), _number(start))

    def log(self, values: Mapping[str, object] | None = None, /, **numbers: object) -> None:
        """Store numbers with the open step, or else the latest. A tensor may stay on its device.

        `samples` and `tokens` count what the step processed, and give its throughput.
        """
        if values is not None and not isinstance(values, Mapping):
            warn_once("log", "log takes numbers by name, as in `run.log(loss=loss)`")
            values = None
        if (reporter := self._lookup()) is not None:
            reporter.log({**values, **numbers} if values else numbers)

    def operation(self, name: str, phase: str | None = None) -> OperationTimer:
        """Time a piece of work, with `with`, `async with`, or as a decorator."""
        caller = sys._getframe(1)
        source = as_text(f"{caller.f_code.co_filename}:{caller.f_lineno}")
        return OperationTimer(self._lookup, as_name(name) or "unnamed", _phase(phase), source)

    def log_step_stats(self, stats: Any, step: int | None = None, phase: str | None = None) -> None:
        """Send a RunMetadata, a StepStats or the bytes of either.

        It joins the step that is open, else the latest step with that number, else the last step
        if that has no trace yet. Failing those, it is a step of its own.
        """
        if (reporter := self._lookup()) is None:
            return
        try:
            if isinstance(stats, bytes | bytearray | memoryview):
                content = bytes(stats)
            else:
                content = getattr(stats, "step_stats", stats).SerializeToString()
        except Exception as error:
            warn_once("trace", f"log_step_stats needs a RunMetadata, StepStats or bytes: {error}")
            return
        given, number = _phase(phase), _number(step)
        traced = reporter.numbering.find_traced(given, number, reporter.current_step())
        if traced is None:
            start = find_start_micros(content)
            traced = reporter.numbering.add_traced(given or PHASE_TRAIN, number, start)
        reporter.add_trace(traced, content, read_step_stats)

    def trainer_callback(self) -> Any:
        """A callback for Hugging Face's Trainer, which makes each optimizer step a step."""
        from stepwatch.client.adapters.huggingface import make_callback

        return make_callback(self._lookup)

    def lightning_callback(self) -> Any:
        """A callback for Lightning's Trainer, which makes each optimizer step a step."""
        from stepwatch.client.adapters.lightning import make_callback

        return make_callback(self._lookup)

    def keras_callback(self) -> Any:
        """A Keras 3 callback for `fit`, `evaluate` and `predict`, which makes each batch a step."""
        from stepwatch.client.adapters.keras import StepwatchCallback

        return StepwatchCallback(self._lookup)

    def session_hook(self, trace_every: int = 100, phase: str | None = None) -> Any:
        """A TensorFlow 1 hook that makes each `run` a step, and sends every Nth one's StepStats."""
        from stepwatch.client.adapters.session_hook import StepwatchHook

        return StepwatchHook(self._lookup, _phase(phase) or PHASE_TRAIN, _number(trace_every) or 0)

    def debug_url(self, gateway: str | None = None) -> str:
        """A URL for any tfdbg client, whose events then land under this run and its steps.

        `gateway` is the listener's HOST:PORT. By default it is the `grpc` setting, else port 6064
        on the server's host. While the listener is away, events are dropped and the job goes on.
        """
        from stepwatch.client.delivery.relay import Relay, stamp_at

        if (reporter := self._lookup()) is None:
            warn_once("closed", "debug_url was called after the run was closed")
            return ""
        if reporter.relay is None:
            options = reporter.options
            address = gateway or options.grpc or options.destination.guess_listener()
            reporter.relay = Relay(
                address.removeprefix("grpc://"),
                partial(stamp_at, options.origin, reporter.numbering),
                partial(reporter.sender.drop, f"debugger events, as {address} did not take them"),
                options.destination.listener_token(),
            )
        return str(reporter.relay.url)

    def close(self) -> None:
        """Report how the worker ended, and wait a few seconds for what is unsent.

        It has finished, unless an exception is on its way out, as under `finally`.
        """
        # An exit handler of the job's own runs after the exception is gone.
        is_exiting = not threading.main_thread().is_alive()
        self._end(sys.exception() or (self._find_cause_of_exit() if is_exiting else None))

    def __enter__(self) -> Self:
        exits.discard(self)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, stack: TracebackType | None
    ) -> None:
        self._end(error)

    def _at_exit(self) -> None:
        self._end(self._find_cause_of_exit())

    def _find_cause_of_exit(self) -> BaseException | Ending | None:
        # Python leaves an exception that nobody caught here. So does a prompt, for any typo.
        error = getattr(sys, "last_value", None)
        has_crashed = error is not self._earlier_error and not hasattr(sys, "ps1")
        return error if has_crashed else exits.find_ending()

    def _end(self, cause: BaseException | Ending | None) -> None:
        # First, since at the limit of its address space a job cannot even take a lock.
        if (reporter := self._reporter) is not None:
            reporter.sender.release_reserve()
        with self._lock:
            reporter, self._reporter, self._parents = self._reporter, None, None
        exits.discard(self)
        if reporter is not None:
            atexit.unregister(self._at_exit)
            # At its memory limit, the job has its own exception to raise.
            try:  # noqa: SIM105 (`suppress` needs memory too)
                reporter.close(cause)
            except MemoryError:
                pass

    def _close_with_child_process(self) -> None:
        """multiprocessing ends its children without running atexit."""
        if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
            util.Finalize(None, self.close, exitpriority=0)

    def _lookup(self) -> Reporter | None:
        """None once closed. A forked child starts its own threads only if it reports something."""
        if self._reporter is None and self._parents is not None:
            with self._lock:
                if self._parents is not None:
                    self._reporter, self._parents = self._parents.for_child(), None
                    self._close_with_child_process()
        return self._reporter

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._reporter is not None:
            self._reporter.release_after_fork()
            self._reporter, self._parents = None, self._reporter


_runs: weakref.WeakSet[Run] = weakref.WeakSet()


def _after_fork() -> None:
    for run in _runs:
        run._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _default_phase() -> Phase:
    is_grad_enabled = getattr(sys.modules.get("torch"), "is_grad_enabled", None)
    return PHASE_TRAIN if is_grad_enabled is None or is_grad_enabled() else PHASE_INFER


def _phase(text: str | None) -> Phase | None:
    try:
        return None if text is None else parse_phase(str(text))
    except BadInputError as error:
        warn_once("phase", f"{error}; the default is used instead")
        return None


def _number(value: Any) -> int | None:
    if value is None:
        return None
    try:
        if abs(number := operator.index(value)) < 1 << 62:
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    warn_once("number", f"{value!r} is not a step number; steps are counted instead")
    return None
