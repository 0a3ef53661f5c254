"""One step under `torch.profiler` or `tf.profiler`.

Neither is asked about memory: torch's own count rises in a healthy loop when it is only sampled.
The job's own profiler comes first: a step that meets it is not traced.
"""

import functools
import io
import os
import sys
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from stepwatch.client.adapters.profiler_hooks import TorchWatch, call_before
from stepwatch.client.delivery.destination import importing
from stepwatch.client.warn import warn_once
from stepwatch.wire.v1.payload_pb2 import Trace

if TYPE_CHECKING:
    from stepwatch.importers.traces.profile import ProfiledStep


_JOB_IS_PROFILING = "the job's own profiler is running"
OTHER_THREAD_SECONDS = 5


class Profiler:
    def stop(self) -> bytes | None:
        """None if it failed, or gave way to the job's own profiler."""
        try:
            return self._export()
        except Exception as error:
            warn_once("profiler", f"the profiler failed: {error!r}")
            return None

    def read(self, content: bytes) -> Trace:
        return Trace(ops=[op for step in self._parse(content) for op in step.ops])

    def _export(self) -> bytes | None:
        raise NotImplementedError

    def _parse(self, content: bytes) -> Iterable["ProfiledStep"]:
        raise NotImplementedError


class _TorchProfiler(Profiler):
    """Only the thread that started a session can end it."""

    running: ClassVar["_TorchProfiler | None"] = None
    _is_overtaken: bool

    def __init__(self, torch: Any) -> None:
        self._watch = _watch_torch(torch)
        if (earlier := _TorchProfiler.running) and earlier._is_overtaken:
            earlier._end()
        anywhere = getattr(torch.autograd.profiler, "_is_profiler_enabled", False)
        if self._watch.is_job_profiling() or anywhere or torch.autograd._profiler_enabled():
            raise RuntimeError(_JOB_IS_PROFILING)
        self._thread, self._pid = threading.get_ident(), os.getpid()
        self._ended = threading.Event()
        self._is_overtaken = False
        device = {"use_device": "cuda"} if torch.cuda.is_initialized() else {}
        self._session = self._watch.Own(use_kineto=True, **device)
        _TorchProfiler.running = self
        try:
            self._session.__enter__()
        except BaseException:
            _TorchProfiler.running = None
            self._ended.set()
            raise

    @staticmethod
    def give_way() -> None:
        if (ours := _TorchProfiler.running) is None:
            return
        if ours._thread == threading.get_ident():
            warn_once("profiler", f"a step was not traced: {_JOB_IS_PROFILING}")
            with suppress(Exception):
                ours._end(is_giving_way=True)
        elif not ours._is_overtaken:
            seconds = OTHER_THREAD_SECONDS if ours._pid == os.getpid() else 0
            ours._is_overtaken = not ours._ended.wait(seconds)

    def _end(self, is_giving_way: bool = False) -> Any:
        """The session, if it has a trace."""
        if self._session is None:
            return None
        if self._thread != threading.get_ident():
            self._is_overtaken = True
            return None
        if self._is_overtaken and self._watch.is_job_profiling() and not is_giving_way:
            # Ending ours would end the job's. The next traced step tries again.
            return None
        session, self._session = self._session, None
        try:
            if self._is_overtaken:
                # The job's profiler has used up the trace that ending a session collects.
                session._prepare_trace()
            session.__exit__(None, None, None)
        finally:
            _TorchProfiler.running = None
            self._ended.set()
        return None if self._is_overtaken else session

    def _export(self) -> bytes | None:
        if (session := self._end()) is None:
            return None
        with tempfile.TemporaryDirectory(prefix="stepwatch-trace-") as folder:
            file = Path(folder, "trace.json")
            session.export_chrome_trace(str(file))
            return file.read_bytes()

    def _parse(self, content: bytes) -> Iterable["ProfiledStep"]:
        with importing:
            from stepwatch.importers.traces.kineto import read_kineto
        return read_kineto(io.BytesIO(content))


@functools.cache
def _watch_torch(torch: Any) -> TorchWatch:
    return TorchWatch(torch, _TorchProfiler.give_way)


class _TensorFlowProfiler(Profiler):
    """It has a session of its own, so the job's `start` and `stop` never see it."""

    running: ClassVar["_TensorFlowProfiler | None"] = None

    def __init__(self, tensorflow: Any) -> None:
        api = _watch_tensorflow()
        self._lock = threading.Lock()
        # The job's `start` holds the same lock, so it finds ours either absent or started.
        with api._profiler_lock:
            if api._profiler is not None:
                raise RuntimeError(_JOB_IS_PROFILING)
            if _TensorFlowProfiler.running is not None:
                raise RuntimeError("another step is being traced")
            self._scratch = tempfile.TemporaryDirectory(prefix="stepwatch-trace-")
            options = tensorflow.profiler.experimental.ProfilerOptions(python_tracer_level=0)
            self._session = api._pywrap_profiler.ProfilerSession()
            self._session.start(self._scratch.name, options._asdict())
            _TensorFlowProfiler.running = self

    @staticmethod
    def give_way(starting: object) -> None:
        if (ours := _TensorFlowProfiler.running) is not None:
            warn_once("profiler", f"a step was not traced: {_JOB_IS_PROFILING}")
            ours.stop()

    def _export(self) -> bytes | None:
        with self._lock:
            session, self._session = self._session, None
            if session is None:
                return None
            with self._scratch as folder:
                try:
                    session.export_to_tb()
                finally:
                    del session
                    _TensorFlowProfiler.running = None
                return next(Path(folder).rglob("*.xplane.pb")).read_bytes()

    def _parse(self, content: bytes) -> Iterable["ProfiledStep"]:
        with importing:
            from stepwatch.importers.traces.xplane import read_xplane
        return read_xplane(content)


@functools.cache
def _watch_tensorflow() -> Any:
    api = import_module("tensorflow.python.profiler.profiler_v2")
    call_before(api._pywrap_profiler.ProfilerSession, "start", _TensorFlowProfiler.give_way)
    return api


_PROFILERS = {"torch": _TorchProfiler, "tensorflow": _TensorFlowProfiler}


def start_profiler(framework: str | None) -> Profiler | None:
    """That framework's; without a name, the first that the job has imported."""
    for name, kind in _PROFILERS.items():
        if framework in (None, name) and name in sys.modules:
            try:
                return kind(sys.modules[name])
            except Exception as error:
                warn_once("profiler", f"a step was not traced: {error}")
                return None
    return None
