"""Accelerators, through whichever frameworks the job has already imported and started.

Nothing here may start one: that takes GPU memory, and fixes settings that the job has yet to make.
"""

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from stepwatch.client.memory.gauge import Gauge, Level


class _TorchGauge:
    def __init__(self, cuda: Any, index: int) -> None:
        self._cuda, self._index = cuda, index
        self.allocator = f"cuda:{index}"
        self.limit_bytes: int | None = cuda.get_device_properties(index).total_memory

    def read(self) -> Level:
        # max_memory_allocated and memory_allocated would each build and flatten this whole tree.
        allocated = self._cuda.memory_stats_as_nested_dict(self._index)["allocated_bytes"]["all"]
        return allocated["peak"], allocated["current"]

    def reset(self) -> bool:
        self._cuda.reset_peak_memory_stats(self._index)
        return True


class _TensorFlowGauge:
    def __init__(self, tensorflow: Any, index: int) -> None:
        self._config, self._device = tensorflow.config.experimental, f"GPU:{index}"
        self.allocator = f"cuda:{index}"
        devices = import_module("tensorflow.python.client.device_lib").list_local_devices()
        limits = (d.memory_limit for d in devices if d.name == f"/device:{self._device}")
        self.limit_bytes: int | None = next(limits, None)

    def read(self) -> Level:
        info = self._config.get_memory_info(self._device)
        return info["peak"], info["current"]

    def reset(self) -> bool:
        self._config.reset_memory_stats(self._device)
        return True


class _JaxGauge:
    def __init__(self, device: Any) -> None:
        self._device = device
        kind = "cuda" if device.platform == "gpu" else device.platform
        self.allocator = f"{kind}:{device.local_hardware_id}"
        self.limit_bytes: int | None = device.memory_stats().get("bytes_limit")

    def read(self) -> Level:
        stats = self._device.memory_stats()
        return stats.get("peak_bytes_in_use"), stats["bytes_in_use"]

    def reset(self) -> bool:
        return False


def find_torch(known: set[str]) -> Iterator[Gauge]:
    """Only the devices that it has used, since every rank sees all of a machine's."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is not None and cuda.is_initialized():
        for index in range(cuda.device_count()):
            if f"cuda:{index}" not in known and cuda.max_memory_allocated(index):
                yield _TorchGauge(cuda, index)


def find_tensorflow(known: set[str]) -> Iterator[Gauge]:
    contexts = sys.modules.get("tensorflow.python.eager.context")
    if contexts is not None and getattr(contexts.context_safe(), "_initialized", False):
        tensorflow = sys.modules["tensorflow"]
        for index in range(len(tensorflow.config.list_logical_devices("GPU"))):
            used = tensorflow.config.experimental.get_memory_info(f"GPU:{index}")["peak"]
            if f"cuda:{index}" not in known and used:
                yield _TensorFlowGauge(tensorflow, index)


def find_jax(known: set[str]) -> Iterator[Gauge]:
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge is not None and bridge.backends_are_initialized():
        for device in sys.modules["jax"].local_devices():
            if (device.memory_stats() or {}).get("bytes_in_use"):
                gauge = _JaxGauge(device)
                if gauge.allocator not in known:
                    yield gauge


FINDERS = (find_torch, find_tensorflow, find_jax)
