"""A batch's own loss. Keras logs the epoch's mean so far, in which each batch weighs its size."""

import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras

from stepwatch.client.metrics import take_value
from stepwatch.client.records import Pending, is_settled


class _Tally(NamedTuple):
    mean: float | Pending
    weight: float | Pending


def _read(value: float | Pending) -> float:
    return value if isinstance(value, float) else value.read()


class _Batch(NamedTuple):
    before: _Tally
    after: _Tally

    def is_ready(self) -> bool:
        return all(map(is_settled, (*self.before, *self.after)))

    def read_samples(self) -> float:
        before, after = _read(self.before.weight), _read(self.after.weight)
        # A callback that evaluates the model resets the mean.
        return after - before if after > before else after

    def read_loss(self) -> float:
        mean, weight = map(_read, self.after)
        samples = self.read_samples()
        if samples == weight or not math.isfinite(mean):
            return mean
        return (mean * weight - _read(self.before.mean) * (weight - samples)) / samples


class _Figure(NamedTuple):
    is_ready: Callable[[], bool]
    read: Callable[[], float]


class EpochLosses:
    """Only the epoch's first batch waits for the device, to learn whether the mean is Keras's."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tally = _Tally(0.0, 0.0)
        self._batches = 0
        self._counter: Any = getattr(getattr(model, "_loss_tracker", None), "count", None)
        strategy = getattr(model, "distribute_strategy", None)
        # Reading the count of several replicas is a collective call.
        self._is_counted = getattr(strategy, "num_replicas_in_sync", 1) == 1

    def take(self, logs: Mapping[str, Any] | None) -> dict[str, object]:
        """Call it as each batch ends. The logs may hold tensors that are yet to be computed."""
        if not logs or (mean := logs.get("loss")) is None:
            return {}
        if not self._is_mean:
            return {"loss": mean}
        self._batches += 1
        weight = take_value(self._copy_count()) if self._is_counted else float(self._batches)
        batch = _Batch(self._tally, _Tally(take_value(mean), weight))
        self._tally = batch.after
        samples = _Figure(batch.is_ready, batch.read_samples) if self._is_counted else None
        return {"loss": _Figure(batch.is_ready, batch.read_loss), "samples": samples}

    @functools.cached_property
    def _is_mean(self) -> bool:
        """A model's own `train_step` may do without Keras's mean."""
        if self._counter is None:
            return False
        if self._is_counted:
            return float(keras.ops.convert_to_numpy(self._copy_count())) > 0
        return type(self._model).train_step is keras.Model.train_step

    def _copy_count(self) -> Any:
        # On JAX, the model's variables are empty while it runs, and the next batch deletes these.
        if state := getattr(self._model, "_jax_state", None):
            return state["metrics_variables"][self._place].copy()
        count = self._counter.value
        if hasattr(count, "handle") and (tensorflow := sys.modules.get("tensorflow")):
            # Here Keras has already waited. The variable's own methods take three times as long.
            read = tensorflow.raw_ops.ReadVariableOp(resource=count.handle, dtype=count.dtype)
            return float(read)
        return count

    @functools.cached_property
    def _place(self) -> int:
        return [id(variable) for variable in self._model.metrics_variables].index(id(self._counter))
