"""A Keras 3 callback: `fit` is train, and `evaluate` and `predict` are infer."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import keras

from stepwatch.client.adapters.recorder import PhaseName, Recorder
from stepwatch.client.adapters.shield import shielded

if TYPE_CHECKING:
    from stepwatch.client.timers import Lookup

# The recorder of each thread's latest batch.
_latest = threading.local()


class StepwatchCallback(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self, lookup: Lookup, is_automatic: bool = False) -> None:
        super().__init__()
        self.recorder = Recorder(lookup, keras.backend.backend(), is_automatic)
        self._first_number: int | None = None
        self._mean = _RunningMean(None)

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
        self._mean = _RunningMean(self.model)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._begin("train", self._first_number)
        self._first_number = None

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._begin("infer", None)

    @shielded
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.recorder.end(self._mean.undo(logs))

    @shielded
    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self.recorder.end()

    @shielded
    def on_train_end(self, logs: Any = None) -> None:
        self.recorder.abandon()

    on_test_begin = on_epoch_begin
    on_predict_batch_begin = on_test_batch_begin
    on_test_batch_end = on_train_batch_end
    on_test_end = on_predict_end = on_train_end

    @shielded
    def _begin(self, phase: PhaseName, number: int | None) -> None:
        # Keras begins one batch more than it ends when a dataset of unknown length runs out.
        self.recorder.abandon()
        _latest.recorder = self.recorder
        self.recorder.begin(phase, number)


class _RunningMean:
    """Keras logs the mean loss of the epoch so far, in which each batch weighs its size."""

    def __init__(self, model: Any) -> None:
        self._total = self._weight = 0.0
        self._model = model
        self._counter: Any = getattr(getattr(model, "_loss_tracker", None), "count", None)
        strategy = getattr(model, "distribute_strategy", None)
        # Reading the count of several replicas is a collective call.
        self._is_counted = getattr(strategy, "num_replicas_in_sync", 1) == 1

    @shielded
    def undo(self, logs: Mapping[str, Any] | None) -> dict[str, object]:
        """The latest batch's own loss. Keras has already waited for the device, to fill `logs`."""
        if not logs or not isinstance(mean := logs.get("loss"), float):
            return {}
        weight = self._read_weight()
        if weight < self._weight:
            # A callback has evaluated the model, which resets the mean.
            self._total = self._weight = 0.0
        if weight == self._weight:
            # The model's own `train_step` does without Keras's mean.
            return {"loss": mean}
        added, total = weight - self._weight, mean * weight
        loss = (total - self._total) / added if math.isfinite(mean) else mean
        self._total, self._weight = total, weight
        return {"loss": loss, "samples": added if self._is_counted else None}

    def _read_weight(self) -> float:
        if self._counter is None:
            return 0.0
        if not self._is_counted:
            return self._weight + (type(self._model).train_step is keras.Model.train_step)
        # On JAX, the model's variables are empty while it runs.
        if state := getattr(self._model, "_jax_state", None):
            return float(state["metrics_variables"][self._place])
        return float(self._counter.numpy())

    @functools.cached_property
    def _place(self) -> int:
        return [id(variable) for variable in self._model.metrics_variables].index(id(self._counter))
