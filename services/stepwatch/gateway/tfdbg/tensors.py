"""A tensor's figures. A small tensor also keeps its values."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from stepwatch.errors import BadInputError
from stepwatch.wire.v1.debug_pb2 import WatchedTensor
from stepwatch.wire.v1.tensor_pb2 import DT_STRING, DataType, TensorProto

KEPT_ELEMENTS = 256
KEPT_TEXT_BYTES = 16 << 10
# Figures are taken in float64, this many elements at a time.
_BLOCK = 1 << 20
_REFERENCE_OFFSET = 100

_NAMES = {number: name for name, number in DataType.items()}
_SPELLINGS = {"float": "float32", "double": "float64", "half": "float16"}


def _numpy_type(name: str) -> "np.dtype[Any] | None":
    plain = name.removeprefix("DT_").lower().removeprefix("q")
    plain = _SPELLINGS.get(plain, plain)
    kind = getattr(ml_dtypes, plain, None) or np.sctypeDict.get(plain)
    return None if kind is None else np.dtype(kind)


_NUMPY_TYPES = {
    name: kind for name in _NAMES.values() if (kind := _numpy_type(name)) and kind.itemsize
}


def describe(row: WatchedTensor, chunks: Sequence[TensorProto]) -> None:
    """Fill in what the watched tensor was like. Whatever is wrong with it goes into the note."""
    try:
        if row.debug_op == "DebugNumericSummary":
            _from_summary(row, _elements(chunks))
        elif row.debug_op == "DebugNanCount":
            [row.nan_count] = _elements(chunks).astype(np.int64).tolist()
        else:
            _from_tensor(row, chunks)
    except BadInputError as error:
        row.note = str(error)
    except (ValueError, OverflowError):
        row.note = f"this is not what {row.debug_op} sends"


def describe_header(row: WatchedTensor, tensor: TensorProto) -> None:
    """What any one chunk says."""
    sizes = [dim.size for dim in tensor.tensor_shape.dim]
    row.dtype = _dtype_name(tensor.dtype)
    row.shape.sizes.extend(sizes)
    if not sizes:
        row.shape.SetInParent()
    if min(sizes, default=0) >= 0 and (count := math.prod(sizes)) < 1 << 63:
        row.element_count = count


def _dtype_name(number: int) -> str:
    return _NAMES.get(number % _REFERENCE_OFFSET, str(number))


def _from_tensor(row: WatchedTensor, chunks: Sequence[TensorProto]) -> None:
    describe_header(row, chunks[0])
    if chunks[0].dtype == DT_STRING:
        _from_strings(row, [text for chunk in chunks for text in chunk.string_val])
        return
    elements = _elements(chunks)
    _check_count(row, elements.size)
    row.size_bytes = elements.nbytes
    is_small = elements.size <= KEPT_ELEMENTS
    if elements.dtype.kind == "c":
        row.nan_count = int(np.count_nonzero(np.isnan(elements)))
        row.inf_count = int(np.count_nonzero(np.isinf(elements)))
        row.numbers.extend(elements.view(elements.real.dtype).tolist() if is_small else ())
        return
    numbers = elements.tolist() if is_small else []
    row.numbers.extend(numbers)
    # Most tensors are small and finite, and for those NumPy's calls cost more than their work.
    if numbers and math.isfinite(total := sum(numbers)):
        row.nan_count = row.inf_count = 0
        row.min, row.max, row.mean = min(numbers), max(numbers), total / len(numbers)
    else:
        with np.errstate(all="ignore"):
            _measure(row, elements)


def _measure(row: WatchedTensor, elements: NDArray[Any]) -> None:
    nans = finite = 0
    total, low, high = 0.0, math.inf, -math.inf
    for start in range(0, elements.size, _BLOCK):
        block = elements[start : start + _BLOCK].astype(np.float64)
        subtotal = float(block.sum())
        if not math.isfinite(subtotal):
            nans += int(np.count_nonzero(np.isnan(block)))
            block = block[np.isfinite(block)]
            subtotal = float(block.sum())
        if block.size:
            finite, total = finite + block.size, total + subtotal
            low, high = min(low, float(block.min())), max(high, float(block.max()))
    row.nan_count, row.inf_count = nans, elements.size - finite - nans
    if finite:
        row.min, row.max, row.mean = low, high, total / finite


def _from_strings(row: WatchedTensor, texts: list[bytes]) -> None:
    _check_count(row, len(texts))
    row.size_bytes = sum(map(len, texts))
    if len(texts) <= KEPT_ELEMENTS and row.size_bytes <= KEPT_TEXT_BYTES:
        row.texts.extend(text.decode(errors="backslashreplace") for text in texts)


def _from_summary(row: WatchedTensor, summary: NDArray[Any]) -> None:
    fields = summary.real.astype(np.float64).tolist()
    ready, count, nans, below, _, _, _, above, low, high, mean, _, dtype, _, *sizes = fields
    row.dtype = _dtype_name(int(dtype))
    row.shape.SetInParent()
    row.shape.sizes.extend(map(int, sizes))
    if not ready:
        raise BadInputError("it is not initialised")
    row.element_count, row.nan_count, row.inf_count = int(count), int(nans), int(below + above)
    if count > nans + below + above:
        row.min, row.max, row.mean = low, high, mean


def _elements(chunks: Sequence[TensorProto]) -> NDArray[Any]:
    name = _dtype_name(chunks[0].dtype)
    if (kind := _NUMPY_TYPES.get(name)) is None:
        raise BadInputError(f"{name} has no numbers to measure")
    content = bytearray()
    for chunk in chunks:
        content += chunk.tensor_content
    return np.frombuffer(content, kind)


def _check_count(row: WatchedTensor, count: int) -> None:
    if count == 0 and row.element_count:
        raise BadInputError("it is not initialised")
    if count != row.element_count:
        raise BadInputError(f"it has {count:,} elements, which does not fit its shape")


def make_override(held: WatchedTensor, numbers: Sequence[float]) -> TensorProto:
    """A tensor like the held one. One number fills it."""
    kind = _NUMPY_TYPES.get(held.dtype)
    if kind is None or not held.HasField("size_bytes"):
        raise BadInputError(f"only a whole tensor of numbers can be overridden, not {held.node}")
    if len(numbers) not in (1, held.element_count):
        raise BadInputError(f"{held.node} has {held.element_count} elements, not {len(numbers)}")
    return TensorProto(
        dtype=held.dtype,
        tensor_shape={"dim": [{"size": size} for size in held.shape.sizes]},
        tensor_content=np.resize(np.array(numbers).astype(kind), held.element_count).tobytes(),
    )
