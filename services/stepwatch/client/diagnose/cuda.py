"""Which lines hold CUDA memory, from the stacks that PyTorch's allocator records for its blocks."""

import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stepwatch.client.measure.accelerators.frameworks import get_allocator_name, get_imported
from stepwatch.client.measure.accelerators.graph_capture import find_exchange_mode, relaxed_capture
from stepwatch.importers.snapshots.segments import Line, sum_segments
from stepwatch.wire.frames import Stack

# Functions of torch._C, which PyTorch's Python layer looks up at each call.
_IS_RECORDING = "_cuda_isHistoryEnabled"
_RECORD = "_cuda_record_memory_history"
_RECORD_LEGACY = "_cuda_record_memory_history_legacy"


class CudaHistory:
    """A window in which new blocks get a stack. Any thread may call it, and nothing raises.

    PyTorch has one recording for the process, and does not say whose it is. So until `stop`, hooks
    hide ours from the job, and end it as soon as the job sets up its own.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._exchange_mode = find_exchange_mode(torch)
        # Our own calls pass through the hooks too.
        self._lock = threading.RLock()
        self._is_ours = False
        self._hooks: dict[str, Any] = {}
        self._stacks: dict[Line, Stack] = {}

    @classmethod
    def start(cls) -> "CudaHistory | None":
        """None if the job has not started CUDA through PyTorch, or its allocator has no history."""
        torch, history = get_imported("torch"), None
        # The functions are private, so any release may lack them or take other arguments.
        with suppress(Exception):
            if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":
                history = cls(torch)
                history._record()
                return history
        if history is not None:
            history.stop()
        return None

    def measure(self) -> dict[str, dict[Stack, tuple[int, int]]]:
        """The bytes and count of the live blocks that have a stack, by allocator and by line.

        A line has the same stack in every call, so results can be subtracted. An allocator that is
        missing has no memory or could not be read. Blocks from earlier recordings count too.
        """
        try:
            devices = sum_segments(self._read_segments())
        except Exception:
            return {}
        return {
            get_allocator_name("torch", name): {
                self._stacks.setdefault(line, blocks.stack): (blocks.held_bytes, blocks.count)
                for line, blocks in device.lines.items()
                if line is not None
            }
            for name, device in devices.items()
        }

    def stop(self) -> None:
        """Ends the recording only if it is still ours. It may be called again."""
        with self._lock:
            self._end_ours()
            for name, hook in self._hooks.items():
                # Under someone else's wrapper it has to stay, and only passes calls on.
                if getattr(self._torch._C, name) is hook:
                    setattr(self._torch._C, name, hook.__wrapped__)
            self._hooks.clear()
            self._stacks.clear()

    def _record(self) -> None:
        with self._lock, relaxed_capture(self._exchange_mode):
            self._hook(_IS_RECORDING, self._ask_for_job)
            self._hook(_RECORD, self._record_for_job)
            if hasattr(self._torch._C, _RECORD_LEGACY):
                self._hook(_RECORD_LEGACY, self._record_for_job)
            if not getattr(self._torch._C, _IS_RECORDING)():
                self._torch.cuda.memory._record_memory_history(
                    enabled="state", context="state", stacks="python", max_entries=1
                )
                self._is_ours = True

    def _end_ours(self) -> None:
        was_ours, self._is_ours = self._is_ours, False
        # CUDA does not count as started in a forked child, which must not call the driver.
        if was_ours and self._torch.cuda.is_initialized():
            with suppress(Exception), relaxed_capture(self._exchange_mode):
                self._torch.cuda.memory._record_memory_history(enabled=None)

    def _read_segments(self) -> object:
        if not self._torch.cuda.is_initialized():
            return []
        with relaxed_capture(self._exchange_mode):
            try:
                # The job's own recording may have gigabytes of events.
                return self._torch.cuda.memory_snapshot(include_traces=False)
            except TypeError:
                return self._torch.cuda.memory_snapshot()

    def _hook(self, name: str, handle: Callable[[Callable[[], object]], object]) -> None:
        original = getattr(self._torch._C, name)

        @functools.wraps(original)
        def hook(*arguments: object, **options: object) -> object:
            with self._lock:
                return handle(functools.partial(original, *arguments, **options))

        # torch.compile cannot trace into the original, and should not trace into this.
        vars(hook)["_torchdynamo_disable"] = True
        self._hooks[name] = hook
        setattr(self._torch._C, name, hook)

    def _ask_for_job(self, ask: Callable[[], object]) -> object:
        """A job that saw our recording would skip its own, or refuse to go on."""
        return not self._is_ours and ask()

    def _record_for_job(self, record: Callable[[], object]) -> object:
        self._end_ours()
        return record()
