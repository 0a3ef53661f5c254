"""Tells each thread's `TorchLoop` about PyTorch's loaders, backward passes and optimizers.

No module gets a hook, as that slows every call of it. TorchDynamo neither compiles these functions
nor finds anything in them to guard on.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from stepwatch.client.adapters.patching import after_import
from stepwatch.client.adapters.precedence import precedence
from stepwatch.client.adapters.recorder import Recorder
from stepwatch.client.adapters.shield import shielded, warn_of_fault
from stepwatch.client.adapters.torch_loop import TorchLoop
from stepwatch.client.adapters.totals import is_scalar

if TYPE_CHECKING:
    from stepwatch.client.timers import Lookup

_SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"
_MOST_SCALED_LOSSES = 64


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_fetching = self.is_in_backward = False
        self.unscaled: dict[int, Any] = {}
        """The losses that a scaler was given, by the id of what it returned."""


class _Compiled:
    """A compiled step cannot call us, but it does repeat an assignment that it has traced."""

    def __init__(self) -> None:
        self.stepped_optimizer: Any = None


_thread, _compiled = _Thread(), _Compiled()


class _Loops:
    """The loop of each thread, and the one way to call it."""

    def __init__(self, torch: Any, lookup: Lookup) -> None:
        self._torch, self._lookup = torch, lookup
        self._optimizers: dict[int, weakref.ref[Any]] = {}
        self._local = threading.local()
        self._set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
        self._is_closed_at_exit = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def tell(self, event: Callable[..., Any], *args: Any) -> Any:
        if precedence.has_program_stepped or precedence.running_frameworks:
            _compiled.stepped_optimizer = None
            return None
        # Code that a compiled function calls is compiled too.
        compiler = self._set_compiler(None)
        try:
            loop = getattr(self._local, "loop", None) or self._start()
            if _compiled.stepped_optimizer is not None and loop.is_training():
                optimizer, _compiled.stepped_optimizer = _compiled.stepped_optimizer, None
                loop.step_optimizer(optimizer)
            return event(loop, *args)
        except Exception as error:
            warn_of_fault(error)
            return None
        finally:
            self._set_compiler(compiler)

    def _start(self) -> TorchLoop:
        recorder = Recorder(self._look_up, "torch", is_automatic=True)
        loop = TorchLoop(recorder, self._optimizers, self._torch.autograd._get_sequence_nr)
        self._local.loop = loop
        precedence.loops.add(loop)
        return loop

    def _look_up(self) -> Any:
        if self._is_closed_at_exit:
            return self._lookup()
        # A loader's worker may run a model or an optimizer to make a sample.
        if self._torch.utils.data.get_worker_info() is not None:
            return None
        reporter = self._lookup()
        # Registered after the run's own handler, so called before it.
        atexit.register(self.tell, TorchLoop.abandon)
        self._is_closed_at_exit = True
        return reporter

    def _forget(self) -> None:
        self._local, self._is_closed_at_exit = threading.local(), False
        precedence.loops.clear()


def watch(torch: Any, lookup: Lookup) -> None:
    tell = _Loops(torch, lookup).tell
    _never_compile(torch, _Loops.tell)
    hooks = (_watch_optimizers, _watch_loaders, _watch_backward, _watch_scalers, _watch_autograd)
    for install in hooks:
        shielded(install)(torch, tell)


def _never_compile(torch: Any, function: Any) -> None:
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)


def _replace(torch: Any, kind: Any, method: str, wrapper: Any) -> None:
    _never_compile(torch, wrapper)
    setattr(kind, method, functools.wraps(getattr(kind, method))(wrapper))


def _watch_optimizers(torch: Any, tell: Callable[..., Any]) -> None:
    is_traced, initialize = torch.compiler.is_dynamo_compiling, torch.optim.Optimizer.__init__

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if not is_traced():
            tell(TorchLoop.make_optimizer, self)

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if is_traced():
            _compiled.stepped_optimizer = optimizer
        else:
            tell(TorchLoop.step_optimizer, optimizer)

    _never_compile(torch, after_step)
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step)
    _replace(torch, torch.optim.Optimizer, "__init__", __init__)


def _watch_loaders(torch: Any, tell: Callable[..., Any]) -> None:
    kind = torch.utils.data.dataloader._BaseDataLoaderIter
    is_traced, run_next = torch.compiler.is_dynamo_compiling, kind.__next__

    def fetch(iterator: Any, advance: Callable[[Any], Any] = run_next) -> Any:
        # Of loaders that read from one another, the outermost feeds the loop.
        if is_traced() or _thread.is_fetching:
            return advance(iterator)
        source = weakref.ref(iterator)
        tell(TorchLoop.request_batch, source)
        _thread.is_fetching = True
        try:
            batch = advance(iterator)
        except StopIteration:
            tell(TorchLoop.run_out, source)
            raise
        finally:
            _thread.is_fetching = False
        tell(TorchLoop.receive_batch, source, torch.is_grad_enabled())
        return batch

    def watch_generator(loader: Any) -> None:
        generate = loader.__iter__

        def __iter__(self: Any) -> Iterator[Any]:
            batches = generate(self)
            with suppress(StopIteration):
                while True:
                    yield fetch(batches, next)

        _replace(torch, loader, "__iter__", __iter__)

    def watch_accelerate(module: Any) -> None:
        """Its loaders read a batch ahead, so the last is handed out after PyTorch's has run out."""
        watch_generator(module.DataLoaderShard)
        watch_generator(module.DataLoaderDispatcher)

    _replace(torch, kind, "__next__", fetch)
    after_import({"accelerate.data_loader": watch_accelerate})


def _watch_backward(torch: Any, tell: Callable[..., Any]) -> None:
    is_traced, run_backward = torch.compiler.is_dynamo_compiling, torch.Tensor.backward

    def begin(loop: TorchLoop, loss: Any) -> bool:
        # A tensor subclass, or a mode such as a default device, sends the call through again.
        if _thread.is_in_backward:
            return False
        if unscaled := _thread.unscaled:
            loss = unscaled.pop(id(loss)) if id(loss) in unscaled else unscaled.popitem()[1]
        if type(loss) is torch.Tensor and loss.is_cpu and not loss.dim():
            loop.begin_backward(loss)
        elif not torch.compiler.is_compiling():
            loop.begin_backward(loss if is_scalar(loss) else None)
        _thread.is_in_backward = True
        return True

    def backward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or not tell(begin, self):
            return run_backward(self, *args, **kwargs)
        try:
            return run_backward(self, *args, **kwargs)
        finally:
            _thread.is_in_backward = False

    _replace(torch, torch.Tensor, "backward", backward)


def _watch_scalers(torch: Any, tell: Callable[..., Any]) -> None:
    """A scaler multiplies the loss, and leaves out the optimizer's step if a gradient overflows."""
    is_traced, run_step = torch.compiler.is_dynamo_compiling, torch.amp.GradScaler.step

    def note_scaled(loop: TorchLoop, scaled: Any, loss: Any) -> None:
        if len(_thread.unscaled) >= _MOST_SCALED_LOSSES:
            _thread.unscaled.clear()
        if is_scalar(loss):
            _thread.unscaled[id(scaled)] = loss.detach()

    def watch_scale(kind: Any) -> None:
        run_scale = kind.scale

        def scale(self: Any, outputs: Any) -> Any:
            scaled = run_scale(self, outputs)
            if not is_traced():
                tell(note_scaled, scaled, outputs)
            return scaled

        _replace(torch, kind, "scale", scale)

    def count_calls(loop: TorchLoop) -> int:
        _thread.unscaled.clear()
        return loop.optimizer_calls

    def step_if_skipped(loop: TorchLoop, optimizer: Any, calls: int | None) -> None:
        if loop.optimizer_calls == calls:
            loop.step_optimizer(optimizer, was_skipped=True)

    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return run_step(self, optimizer, *args, **kwargs)
        calls = tell(count_calls)
        result = run_step(self, optimizer, *args, **kwargs)
        tell(step_if_skipped, optimizer, calls)
        return result

    watch_scale(torch.amp.GradScaler)
    _replace(torch, torch.amp.GradScaler, "step", step)
    after_import({_SHARDED_SCALER: lambda module: watch_scale(module.ShardedGradScaler)})


def _watch_autograd(torch: Any, tell: Callable[..., Any]) -> None:
    """`no_grad` itself is left alone, since TorchScript compiles it from its source."""

    def watch_method(kind: Any, method: str) -> None:
        is_traced, original = torch.compiler.is_dynamo_compiling, getattr(kind, method)

        def switch(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if not is_traced():
                tell(TorchLoop.switch_autograd, torch.is_grad_enabled())

        _replace(torch, kind, method, switch)

    watch_method(torch.set_grad_enabled, "__init__")
    watch_method(torch.set_grad_enabled, "__exit__")
    watch_method(torch.inference_mode, "__enter__")
    watch_method(torch.inference_mode, "__exit__")
