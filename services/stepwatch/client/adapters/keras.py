"""A Keras 3 callback: `fit` is train, and `evaluate` and `predict` are infer."""

from __future__ import annotations

import functools
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import keras

from stepwatch.client.adapters.keras_loss import EpochLosses
from stepwatch.client.adapters.recorder import PhaseName, Recorder
from stepwatch.client.adapters.shield import shielded

if TYPE_CHECKING:
    from stepwatch.client.timers import Lookup

# The recorder of each thread's latest batch.
_latest = threading.local()


class StepwatchCallback(keras.callbacks.Callback):  # type: ignore[misc]
    async_safe = True

    def __init__(self, lookup: Lookup, is_automatic: bool = False) -> None:
        super().__init__()
        self.recorder = Recorder(lookup, keras.backend.backend(), is_automatic)
        self._first_number: int | None = None
        self._losses = EpochLosses(None)

    @shielded
    def on_train_begin(self, logs: Any = None) -> None:
        # Keras tells no callback that a batch raised, and the next try may have a new callback.
        if abandoned := getattr(_latest, "recorder", None):
            abandoned.abandon()
        # A model that was restored from a checkpoint counts on from where it was.
        with suppress(Exception):
            optimizer = self.model.optimizer
            batches_a_step = optimizer.gradient_accumulation_steps or 1
            self._first_number = int(optimizer.iterations.numpy()) * batches_a_step

    @shielded
    def on_epoch_begin(self, *others: Any, **named: Any) -> None:
        self._losses = EpochLosses(self.model)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._begin("train", self._first_number)
        self._first_number = None

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._begin("infer", None)

    @shielded
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._is_batch_of_this_thread():
            self.recorder.end(shielded(self._losses.take)(logs))

    @shielded
    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._is_batch_of_this_thread():
            self.recorder.end()

    @shielded
    def on_train_end(self, logs: Any = None) -> None:
        self.recorder.abandon()

    on_test_begin = on_epoch_begin
    on_predict_batch_begin = on_test_batch_begin
    on_test_batch_end = on_train_batch_end
    on_test_end = on_predict_end = on_train_end

    def _is_batch_of_this_thread(self) -> bool:
        return getattr(_latest, "recorder", None) is self.recorder

    @shielded
    def _begin(self, phase: PhaseName, number: int | None) -> None:
        _end_batches_in_place()
        # Keras begins one batch more than it ends when a dataset of unknown length runs out.
        self.recorder.abandon()
        _latest.recorder = self.recorder
        self.recorder.begin(phase, number)


@functools.cache
def _end_batches_in_place() -> None:
    """Keras waits for the device before it calls `on_*_batch_end`, in a pool of threads if every
    callback allows that. Ours does, and is then told of the end here, with no wait.
    """
    for stage in ("train", "test", "predict"):
        name = f"on_{stage}_batch_end"
        original = getattr(keras.callbacks.CallbackList, name)
        setattr(keras.callbacks.CallbackList, name, _tell_ours_first(original, f"_async_{stage}"))


def _tell_ours_first(original: Any, is_pooled: str) -> Any:
    @functools.wraps(original)
    def end_batch(self: Any, batch: int, logs: Any = None) -> Any:
        if getattr(self, is_pooled, False):
            for callback in self.callbacks:
                if isinstance(callback, StepwatchCallback):
                    getattr(callback, original.__name__)(batch, logs)
        return original(self, batch, logs)

    return end_batch
