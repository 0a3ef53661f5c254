"""Finds the steps of a program that does not report them itself.

This runs in every Python process of a command, so an adapter is imported only with its framework.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from stepwatch.client.adapters.patching import after_import, surround
from stepwatch.client.adapters.precedence import precedence
from stepwatch.client.adapters.shield import shielded

if TYPE_CHECKING:
    from collections.abc import Callable

    from stepwatch.client.reporter import Reporter
    from stepwatch.client.run import Run
    from stepwatch.client.timers import Lookup


def install(get_run: Callable[[], Run | None]) -> None:
    """Call it once in a process. `get_run` is first called for the first step, and then for each.

    It never raises, and neither do the hooks that it sets.
    """

    def lookup() -> Reporter | None:
        run = get_run()
        return None if run is None else run._lookup()

    watchers = {
        "torch": _watch_torch,
        "transformers.trainer": _watch_huggingface,
        "lightning.pytorch.trainer.trainer": _watch_lightning,
        "pytorch_lightning.trainer.trainer": _watch_lightning,
        "keras.src.callbacks.callback_list": _watch_keras,
        "keras.src.backend.torch.trainer": _watch_keras_on_torch,
    }
    after_import({name: functools.partial(watch, lookup) for name, watch in watchers.items()})


def _watch_torch(lookup: Lookup, torch: Any) -> None:
    from stepwatch.client.adapters.torch_hooks import watch

    watch(torch, lookup)


def _watch_huggingface(lookup: Lookup, module: Any) -> None:
    from stepwatch.client.adapters import huggingface

    def adding(trainer: Any) -> Any:
        return _adding_callback(huggingface, lookup, trainer.callback_handler)

    # First, so that its wrappers are inside these, and find the callback.
    huggingface.watch_trainers(module.Trainer)
    for method in huggingface.ENTRY_POINTS:
        surround(module.Trainer, method, adding)


def _watch_lightning(lookup: Lookup, module: Any) -> None:
    from stepwatch.client.adapters import lightning

    # Every stage passes through `_run`, in the process of each rank.
    surround(module.Trainer, "_run", functools.partial(_adding_callback, lightning, lookup))


@contextmanager
def _adding_callback(adapter: Any, lookup: Lookup, owner: Any) -> Iterator[None]:
    """For one call only, so that the program finds its list of callbacks as it left it."""
    with precedence.framework_running():
        if precedence.has_program_stepped or adapter.find_callback(owner.callbacks):
            yield
            return
        ours = adapter.make_callback(lookup, is_automatic=True)
        # First, so that a checkpoint that another callback saves falls between the steps.
        owner.callbacks = [ours, *owner.callbacks]
        try:
            yield
        finally:
            owner.callbacks = [callback for callback in owner.callbacks if callback is not ours]
            ours.recorder.abandon()


def _watch_keras(lookup: Lookup, module: Any) -> None:
    original = module.CallbackList.__init__

    @shielded
    def extend(callbacks: Any) -> list[Any] | None:
        from stepwatch.client.adapters.keras import StepwatchCallback

        given = module.tree.flatten(callbacks) if callbacks else []
        nested = [inner for outer in given for inner in getattr(outer, "callbacks", ())]
        if any(isinstance(callback, StepwatchCallback) for callback in given + nested):
            return None
        return [StepwatchCallback(lookup, is_automatic=True), *given]

    @functools.wraps(original)
    def initialize(self: Any, callbacks: Any = None, *args: Any, **kwargs: Any) -> None:
        extended = None if precedence.has_program_stepped else extend(callbacks)
        original(self, extended or callbacks, *args, **kwargs)

    module.CallbackList.__init__ = initialize


def _watch_keras_on_torch(lookup: Lookup, module: Any) -> None:
    # Keras has renamed it.
    trainer = getattr(module, "TorchTrainer", None) or module.Trainer
    for method in ("fit", "evaluate", "predict"):
        surround(trainer, method, lambda model: precedence.framework_running())
