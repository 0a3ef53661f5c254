"""The GPUs that a worker uses: their models, and how busy they are. Nothing here starts CUDA."""

import ctypes
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from stepwatch.client.context.ancestors import read_first_variables
from stepwatch.client.delivery.destination import importing
from stepwatch.client.measure.accelerators.frameworks import get_imported
from stepwatch.client.measure.children import list_descendants


class Card(NamedTuple):
    device: str
    """As its allocator is named, such as `cuda:0`."""
    model: str
    handle: Any
    """NVML's, or None if the card's utilization cannot be read."""


class OwnCards:
    """Those on which this process's frameworks have allocated."""

    def __init__(self, list_allocators: Callable[[], Iterable[str]]) -> None:
        self._list_allocators = list_allocators
        self._cards: dict[str, Card] = {}

    def find(self) -> list[Card]:
        for allocator in self._list_allocators():
            device = allocator.partition("/")[0]
            kind, _, number = device.partition(":")
            if kind in ("cuda", "xpu") and device not in self._cards:
                model, uuid = _ask_driver(int(number)) if kind == "cuda" else ("", "")
                model = model or _ask_torch(kind, int(number))
                self._cards[device] = Card(device, model, _find_handle(uuid) if uuid else None)
        return list(self._cards.values())


class OthersCards:
    """Those on which NVML sees another process, or one of its descendants."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cards: dict[int, Card] = {}

    def find(self) -> list[Card]:
        if (nvml := load_nvml()) is None:
            return []
        pids = {self._pid, *list_descendants(self._pid)}
        for index in range(nvml.nvmlDeviceGetCount()):
            # A card may be forbidden to this job, or have fallen off its bus.
            with suppress(nvml.NVMLError):
                if index not in self._cards and (card := self._find_card(nvml, index, pids)):
                    self._cards[index] = card
        return list(self._cards.values())

    def _find_card(self, nvml: Any, index: int, pids: set[int]) -> Card | None:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        if not pids & {user.pid for user in nvml.nvmlDeviceGetComputeRunningProcesses(handle)}:
            return None
        # The first process's list, since each of its children may call its own card 0.
        visible = (read_first_variables(self._pid) or {}).get("CUDA_VISIBLE_DEVICES", "")
        uuid = _as_text(nvml.nvmlDeviceGetUUID(handle))
        places = (
            place
            for place, entry in enumerate(map(str.strip, visible.split(",")))
            if entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry))
        )
        model = _as_text(nvml.nvmlDeviceGetName(handle))
        return Card(f"cuda:{next(places, index)}", model, handle)


def read_busy_percent(card: Card) -> int | None:
    """The share of the last second or less in which any process's kernel ran. MIG has none."""
    if card.handle is not None:
        nvml = load_nvml()
        with suppress(nvml.NVMLError):
            return int(nvml.nvmlDeviceGetUtilizationRates(card.handle).gpu)
    return None


@cache
def load_nvml() -> Any:
    """None without nvidia-ml-py or a driver. It is never shut down, since the job may share it."""
    try:
        with importing:
            import pynvml  # type: ignore[import-not-found, import-untyped, unused-ignore]
        pynvml.nvmlInit()
    except Exception:
        return None
    return pynvml


def _find_handle(uuid: str) -> Any:
    """A MIG slice's UUID is no card's, so it gets none."""
    if (nvml := load_nvml()) is not None:
        with suppress(nvml.NVMLError):
            return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode())
    return None


def _ask_driver(number: int) -> tuple[str, str]:
    """The model and the UUID. Only CUDA knows how it has numbered the visible cards.

    These calls need no context, and fail unless the job has started CUDA.
    """
    with suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        device = ctypes.c_int()
        name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        if not (
            driver.cuDeviceGet(ctypes.byref(device), number)
            or driver.cuDeviceGetName(name, len(name), device)
            or driver.cuDeviceGetUuid_v2(uuid, device)
        ):
            parts = [uuid.raw[a:b].hex() for a, b in ((0, 4), (4, 6), (6, 8), (8, 10), (10, 16))]
            return _as_text(name.value), "-".join(parts)
    return "", ""


def _ask_torch(kind: str, number: int) -> str:
    """For AMD's and Intel's cards."""
    backend: Any = getattr(get_imported("torch"), kind, None)
    with suppress(Exception):
        if backend.is_initialized():
            return str(backend.get_device_name(number))
    return ""


def _as_text(value: str | bytes) -> str:
    """nvidia-ml-py gave bytes until 2023."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
