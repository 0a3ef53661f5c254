"""One step under `torch.profiler` or `tf.profiler`.

Neither is asked about memory: torch's own count rises in a healthy loop when it is only sampled.
"""

import io
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwatch.client.destination import importing
from stepwatch.client.warn import warn_once
from stepwatch.wire.v1.payload_pb2 import Trace

if TYPE_CHECKING:
    from stepwatch.importers.profile import ProfiledStep


class Profiler:
    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="stepwatch-trace-")

    def stop(self) -> bytes | None:
        try:
            with self._scratch as folder:
                return self._export(Path(folder))
        except Exception as error:
            warn_once("profiler", f"the profiler failed: {error!r}")
            return None

    def read(self, content: bytes) -> Trace:
        return Trace(ops=[op for step in self._parse(content) for op in step.ops])

    def _export(self, folder: Path) -> bytes:
        raise NotImplementedError

    def _parse(self, content: bytes) -> Iterable["ProfiledStep"]:
        raise NotImplementedError


class _TorchProfiler(Profiler):
    def __init__(self, torch: Any) -> None:
        if torch.autograd._profiler_enabled():
            raise RuntimeError("the job's own profiler is running")
        super().__init__()
        kinds = torch.profiler.ProfilerActivity
        wanted = [kinds.CPU, kinds.CUDA] if torch.cuda.is_initialized() else [kinds.CPU]
        self._profile = torch.profiler.profile(activities=wanted)
        self._profile.start()

    def _export(self, folder: Path) -> bytes:
        profile, self._profile = self._profile, None
        profile.stop()
        profile.export_chrome_trace(str(folder / "trace.json"))
        # It is in a cycle, and would otherwise keep its events until a full collection.
        vars(profile).clear()
        return (folder / "trace.json").read_bytes()

    def _parse(self, content: bytes) -> Iterable["ProfiledStep"]:
        with importing:
            from stepwatch.importers.kineto import read_kineto
        return read_kineto(io.BytesIO(content))


class _TensorFlowProfiler(Profiler):
    def __init__(self, tensorflow: Any) -> None:
        super().__init__()
        self._api = tensorflow.profiler.experimental
        self._api.start(self._scratch.name, self._api.ProfilerOptions(python_tracer_level=0))

    def _export(self, folder: Path) -> bytes:
        self._api.stop()
        return next(folder.rglob("*.xplane.pb")).read_bytes()

    def _parse(self, content: bytes) -> Iterable["ProfiledStep"]:
        with importing:
            from stepwatch.importers.xplane import read_xplane
        return read_xplane(content)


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
