"""A Keras 3 callback: `fit` is train, and `evaluate` and `predict` are infer."""

import threading
from contextlib import suppress
from typing import Any

import keras

from stepwatch.client.timers import Lookup, StepTimer
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, PHASE_TRAIN, Phase

# The timer of each thread's latest batch.
_latest = threading.local()


class StepwatchCallback(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self, lookup: Lookup) -> None:
        super().__init__()
        self._lookup = lookup
        self._timer: StepTimer | None = None
        self._first_number: int | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        # Keras tells no callback that a batch raised, and the next try may have a new callback.
        if abandoned := getattr(_latest, "timer", None):
            abandoned.end(keep=False)
        # A model that was restored from a checkpoint counts on from where it was.
        with suppress(Exception):
            self._first_number = int(self.model.optimizer.iterations.numpy())

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._begin(PHASE_TRAIN, self._first_number)
        self._first_number = None

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._begin(PHASE_INFER, None)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._end(keep=True)

    def on_train_end(self, logs: Any = None) -> None:
        self._end(keep=False)

    on_predict_batch_begin = on_test_batch_begin
    on_test_batch_end = on_predict_batch_end = on_train_batch_end
    on_test_end = on_predict_end = on_train_end

    def _begin(self, phase: Phase, number: int | None) -> None:
        # Keras begins one batch more than it ends when a dataset of unknown length runs out.
        self._end(keep=False)
        self._timer = StepTimer(self._lookup, phase, number, keras.backend.backend())
        _latest.timer = self._timer
        self._timer.__enter__()

    def _end(self, keep: bool) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.end(keep)
