"""A step's loss, samples and tokens, summed over its batches with no wait for a device."""

import sys
from collections.abc import Mapping
from typing import Any

_DEEPEST = 3
# Not XLA, where reading a tensor runs the graph so far.
_EAGER_DEVICES = ("cuda", "xpu", "mps")


class Totals:
    def __init__(self) -> None:
        self.loss: Any = None
        self.losses = 0
        self._samples: int | None = 0
        self._tokens: int | None = 0

    def add_loss(self, loss: object) -> None:
        if is_scalar(loss):
            self.loss = add_loss(self.loss, loss)
            self.losses += 1

    def add_batch(self, batch: object) -> None:
        """A count that one batch does not give is left out for the whole step."""
        lengths = _find_lengths(batch, _DEEPEST)
        is_known = self._samples is not None and len(lengths) == 1
        self._samples = (self._samples or 0) + lengths.pop() if is_known else None
        ids: Any = batch.get("input_ids") if isinstance(batch, (dict, Mapping)) else None
        is_known = self._tokens is not None and _is_tensor(ids)
        self._tokens = self._tokens + ids.numel() if is_known else None

    def values(self) -> dict[str, object]:
        return {"loss": self.loss, "samples": self._samples or None, "tokens": self._tokens or None}


def is_scalar(value: Any) -> bool:
    """Whether it is a tensor of one number that can be read without disturbing the job."""
    if not _is_tensor(value) or value.numel() != 1 or hasattr(value, "fake_mode"):
        return False
    if value.is_cuda:
        return not sys.modules["torch"].cuda.is_current_stream_capturing()
    return bool(value.is_cpu or value.device.type in _EAGER_DEVICES)


def add_loss(total: Any, loss: Any) -> Any:
    """A number, or a new tensor on the loss's device, which has no graph."""
    # Reading a DTensor can be a collective call.
    loss = getattr(loss, "_local_tensor", loss)
    if loss.is_cpu:
        value = loss.item()
    else:
        value = loss.detach().to(sys.modules["torch"].float32, copy=True)
    if total is None:
        return value
    is_elsewhere = _is_tensor(total) and _is_tensor(value) and total.device != value.device
    return total + (value.to(total.device, non_blocking=True) if is_elsewhere else value)


def _is_tensor(value: object) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)


def _find_lengths(batch: Any, depth: int) -> set[int]:
    """The first dimensions of a batch's tensors."""
    if _is_tensor(batch):
        return {batch.size(0)} if batch.dim() else set()
    if isinstance(batch, (dict, Mapping)):
        parts = list(batch.values())
    elif isinstance(batch, (list, tuple)) and depth == _DEEPEST:
        parts = list(batch)
    elif isinstance(batch, (list, tuple)):
        # Further in, a list may as well hold one tensor for each sample, as in object detection.
        return {len(batch)} if batch else set()
    else:
        return set()
    lengths: set[int] = set()
    for part in parts if depth else ():
        lengths |= _find_lengths(part, depth - 1)
    return lengths
