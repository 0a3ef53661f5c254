"""Logged numbers: their bounds, and how a tensor's value is taken without waiting for a device."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, cast

from stepwatch.client.measure.accelerators.graph_capture import find_exchange_mode, relaxed_capture
from stepwatch.client.options import as_name
from stepwatch.client.records import Pending
from stepwatch.client.warn import warn_once

MOST_NAMES = 256
MOST_NUMBERS_A_SECOND = 20_000
_ADAPTERS_NAMES = frozenset(("loss", "samples", "tokens"))


class MetricFilter:
    """One worker's. `drop` counts the numbers that are past a bound."""

    def __init__(self, drop: Callable[[str, int], None]) -> None:
        self._drop = drop
        self._names: dict[object, str] = {}
        self._second = self._count = 0
        self._programs: dict[int, set[str]] = defaultdict(set)

    def note_programs(self, names: Iterable[str], phase: int) -> None:
        for name in names:
            if name in _ADAPTERS_NAMES:
                self._programs[phase].add(name)

    def without_programs(self, values: Mapping[str, object], phase: int) -> Mapping[str, object]:
        taken = self._programs[phase]
        return {name: values[name] for name in values if name not in taken} if taken else values

    def accept(self, values: Mapping[Any, object]) -> list[tuple[str, float | Pending]]:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._count = second, 0
        if self._count >= MOST_NUMBERS_A_SECOND:
            self._drop(f"logged numbers past {MOST_NUMBERS_A_SECOND:,} a second", len(values))
            return []
        accepted = []
        for key, value in values.items():
            if value is None:
                continue
            name = self._names.get(key)
            if name is None and len(self._names) >= MOST_NAMES:
                self._drop(f"logged numbers past the first {MOST_NAMES} names", 1)
                continue
            try:
                number = take_value(value)
            except Exception as error:
                warn_once("log", f"{key!r} is not logged, as it is not one number: {error}")
                continue
            if name is None:
                name = self._names[key] = as_name(key) or "unnamed"
            accepted.append((name, number))
        self._count += len(accepted)
        return accepted


def take_value(value: Any) -> float | Pending:
    """The value as it is now, with no reference to a graph. Raises unless it is one number."""
    if isinstance(value, (float, int)):
        return float(value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return float(value.item()) if value.is_cpu else _copy_from_device(torch, value)
    if hasattr(value, "copy_to_host_async"):
        _require_one(value.size)
        # Not a copy: a computation that only one host of several starts can hang them all.
        return _JaxValue(value)
    if hasattr(value, "is_ready"):
        return cast(Pending, value)
    if (tensorflow := sys.modules.get("tensorflow")) and tensorflow.is_tensor(value):
        tensor = tensorflow.convert_to_tensor(value)
        _require_one(tensor.shape.num_elements())
        return _TensorFlowValue(tensor.numpy)
    if isinstance(value, str | bytes):
        raise TypeError("it is text")
    return float(value.item() if hasattr(value, "item") else value)


def _require_one(count: int) -> None:
    if count != 1:
        raise ValueError(f"it has {count} elements")


def _copy_from_device(torch: Any, tensor: Any) -> Pending:
    """The copy joins the device's queue, so a later change in place does not reach it."""
    _require_one(tensor.numel())
    device = torch.get_device_module(tensor.device)
    if tensor.is_cuda and device.is_current_stream_capturing():
        raise ValueError("a CUDA graph is being captured")
    copy, copied = tensor.detach().to("cpu", non_blocking=True), device.Event()
    if hasattr(device, "current_stream"):
        copied.record(device.current_stream(tensor.device))
    else:
        copied.record()
    return _TorchValue(copy, copied, find_exchange_mode(torch) if tensor.is_cuda else None)


class _TorchValue(NamedTuple):
    copy: Any
    copied: Any
    exchange_mode: Any

    def is_ready(self) -> bool:
        with relaxed_capture(self.exchange_mode):
            return bool(self.copied.query())

    def read(self) -> float:
        return float(self.copy.item())


class _JaxValue(NamedTuple):
    array: Any

    def is_ready(self) -> bool:
        return bool(self.array.is_ready())

    def read(self) -> float:
        return float(self.array.item())


class _TensorFlowValue(NamedTuple):
    """An eager tensor never changes. Reading it blocks only the thread that reads."""

    numpy: Callable[[], Any]

    def is_ready(self) -> bool:
        return True

    def read(self) -> float:
        return float(self.numpy().item())
