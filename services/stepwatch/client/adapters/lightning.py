"""A Lightning callback: each optimizer step is train, and each other batch is infer."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from stepwatch.client.adapters.recorder import Recorder
from stepwatch.client.adapters.shield import shielded
from stepwatch.client.adapters.totals import Totals

if TYPE_CHECKING:
    from stepwatch.client.timers import Lookup

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class Hooks:
    """The callback without its base class, of which each of Lightning's two packages has one."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._began_nanos = self._global_step = 0
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return _make, (self.recorder,)

    @shielded
    def on_train_batch_start(self, trainer: Any, *others: Any, **named: Any) -> None:
        self._global_step = trainer.global_step
        self.recorder.begin("train", self._global_step)
        self._began_nanos = time.perf_counter_ns()

    @shielded
    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, *others: Any, **named: Any
    ) -> None:
        end = time.perf_counter_ns()
        self._busy_nanos += end - self._began_nanos
        self._totals.add_batch(batch)
        self._totals.add_loss(_find_loss(outputs))
        if trainer.global_step == self._global_step and not _has_own_optimizers(trainer, module):
            return
        totals, busy_nanos = self._totals, self._busy_nanos
        self._reset()
        # Lightning divides each loss by the number of batches that a full step has.
        divisor = trainer.accumulate_grad_batches if module.automatic_optimization else 1
        if totals.losses not in (0, divisor):
            totals.loss = totals.loss * (divisor / totals.losses)
        self.recorder.end(totals.values(), busy_nanos, end)

    @shielded
    def on_validation_batch_start(self, *others: Any, **named: Any) -> None:
        self.recorder.begin("infer")

    @shielded
    def on_validation_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, *others: Any, **named: Any
    ) -> None:
        totals = Totals()
        totals.add_batch(batch)
        totals.add_loss(None if trainer.predicting else _find_loss(outputs))
        self.recorder.end(totals.values())

    @shielded
    def on_exception(self, *others: Any, **named: Any) -> None:
        self._reset()
        self.recorder.abandon()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_train_end = on_exception

    def _reset(self) -> None:
        self._totals, self._busy_nanos = Totals(), 0


def make_callback(lookup: Lookup, is_automatic: bool = False) -> Any:
    return _make(Recorder(lookup, "torch", is_automatic))


def find_callback(callbacks: list[Any]) -> Hooks | None:
    ours = (callback for callback in callbacks if isinstance(callback, Hooks))
    return next((callback for callback in ours if callback.recorder.is_connected()), None)


def _make(recorder: Recorder) -> Any:
    packages = tuple(name for name in PACKAGES if name in sys.modules)
    if not packages:
        packages = PACKAGES[:1] if find_spec("lightning") else PACKAGES[1:]
    return _make_class(packages)(recorder)


@functools.cache
def _make_class(packages: tuple[str, ...]) -> type:
    bases = (import_module(f"{name}.callbacks").Callback for name in packages)
    return type("StepwatchCallback", (Hooks, *bases), {})


def _find_loss(outputs: Any) -> Any:
    return outputs.get("loss") if isinstance(outputs, Mapping) else outputs


def _has_own_optimizers(trainer: Any, module: Any) -> bool:
    """Whether the module steps none of Lightning's, so that the global step never moves."""
    if module.automatic_optimization:
        return False
    return all(type(optimizer).__name__ == "_MockOptimizer" for optimizer in trainer.optimizers)
