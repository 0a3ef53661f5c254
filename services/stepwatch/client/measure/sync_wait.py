"""How long a rank waits for the others in DistributedDataParallel's exchange of gradients.

All ranks' steps take as long as the slowest one's, so only this wait shows which is slow.

DDP waits in a callback that autograd runs when the backward pass is done. Callbacks run in the
order in which they were queued. So one of ours, queued when the last layer gets its gradient, runs
just before DDP's, and another that it queues in turn runs just after.
"""

import gc
import sys
import time
from typing import Any, NamedTuple

from stepwatch.client.measure.accelerators.graph_capture import find_exchange_mode, relaxed_capture
from stepwatch.client.records import Pending
from stepwatch.client.warn import warn_once

# A search for the model pauses the job for some tens of milliseconds, so it gets ever rarer.
_SEARCH_BACKOFF = 16
_STEPS_BETWEEN_CHECKS = 50
_MOST_PASSES_A_STEP = 4096


class SyncWait:
    def __init__(self) -> None:
        self._hooks: list[Any] = []
        self._marks: list[tuple[Any, Any]] = []
        self._misses, self._search_at = 0, 1

    def begin(self) -> None:
        self._marks.clear()

    def end(self) -> int | Pending | None:
        """The nanoseconds that were waited since `begin`. Call it for training steps only."""
        marks, self._marks = self._marks, []
        if not marks:
            self._misses += 1
            if self._misses >= self._search_at:
                self._search()
            return None
        self._misses = 0
        if all(isinstance(start, int) for start, _ in marks):
            return int(sum(end - start for start, end in marks))
        return _DeviceWait(marks)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _search(self) -> None:
        try:
            distributed = sys.modules.get("torch.distributed")
            if not (distributed and distributed.is_available() and distributed.is_initialized()):
                self._misses -= _STEPS_BETWEEN_CHECKS
                return
            self._search_at *= _SEARCH_BACKOFF
            self.close()
            if distributed.get_world_size() > 1:
                for parameter in _find_last_parameters():
                    self._hooks.append(parameter.register_post_accumulate_grad_hook(self._queue))
        except Exception as error:
            self._search_at = sys.maxsize
            warn_once("sync", f"the wait for other ranks cannot be measured: {error!r}")

    def _queue(self, parameter: Any) -> None:
        torch = sys.modules["torch"]
        if torch.compiler.is_compiling() or len(self._marks) >= _MOST_PASSES_A_STEP:
            return
        if not (parameter.is_cpu or parameter.is_cuda):
            return
        if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        queue_callback = torch.autograd.Variable._execution_engine.queue_callback

        def mark() -> Any:
            if parameter.is_cpu:
                return time.perf_counter_ns()
            # On a GPU it is the stream that waits, while the host runs on.
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(parameter.device))
            return event

        def before_exchange() -> None:
            start = mark()
            queue_callback(lambda: self._marks.append((start, mark())))

        queue_callback(before_exchange)


def _find_last_parameters() -> list[Any]:
    """Of each DDP model. An instance refers to its class, so nothing of PyTorch's is patched."""
    ddp = sys.modules["torch"].nn.parallel.DistributedDataParallel
    last = {}
    for model in gc.get_referrers(ddp, *ddp.__subclasses__()):
        if issubclass(type(model), ddp):
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            last.update({id(parameter): parameter for parameter in trained[-1:]})
    return list(last.values())


class _DeviceWait(NamedTuple):
    events: list[tuple[Any, Any]]

    def is_ready(self) -> bool:
        with relaxed_capture(find_exchange_mode(sys.modules["torch"])):
            return all(end.query() for _, end in self.events)

    def read(self) -> float:
        with relaxed_capture(find_exchange_mode(sys.modules["torch"])):
            return float(sum(start.elapsed_time(end) for start, end in self.events) * 1e6)
