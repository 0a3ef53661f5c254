"""What every step repeats, set apart so that it is stored once.

A *kind* is one combination of values, such as an output's type, shape and size. A row carries its
kind's digest, which depends on those values alone. Writing swaps it for a number.
"""

from hashlib import blake2b

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stepwatch.consumer.flatten.nested import bools

Digests = NDArray[np.uint64]

_NULL = np.uint64(0xD1B54A32D192ED03)
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


def set_apart(**columns: object) -> tuple[Digests, pa.Table]:
    """Each row's digest, and the distinct rows with theirs."""
    table = pa.table(columns)
    digests = np.zeros(table.num_rows, np.uint64)
    for column in table.columns:
        digests += _SPREAD
        digests = _mix(digests + _digest(column.combine_chunks()))
    encoded = pa.array(digests).dictionary_encode()
    rows = np.empty(len(encoded.dictionary), np.int64)
    rows[encoded.indices.to_numpy()] = np.arange(len(digests))
    kinds = {name: _spell_out(table[name].take(rows)) for name in columns}
    return digests, pa.table({**kinds, "digest": encoded.dictionary})


def _spell_out(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.string()) if pa.types.is_dictionary(column.type) else column


def _digest(values: pa.Array) -> Digests:
    if pa.types.is_string(values.type) or pa.types.is_dictionary(values.type):
        digests = _digest_texts(values.dictionary_encode())
    elif pa.types.is_list(values.type):
        digests = _digest_lists(values)
    else:
        digests = values.cast(pa.int64()).fill_null(0).to_numpy().view(np.uint64)
    return np.where(bools(values.is_null()), _NULL, digests) if values.null_count else digests


def _digest_texts(texts: pa.DictionaryArray) -> Digests:
    distinct = texts.dictionary.cast(pa.binary()).to_pylist() or [b""]
    joined = b"".join([blake2b(text, digest_size=8).digest() for text in distinct])
    digests: Digests = np.frombuffer(joined, "<u8")[texts.indices.fill_null(0).to_numpy()]
    return digests


def _digest_lists(lists: pa.ListArray) -> Digests:
    items = lists.flatten()
    if not len(items):
        return np.zeros(len(lists), np.uint64)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    ends = lengths.cumsum()
    places = np.arange(1, len(items) + 1) - np.repeat(ends - lengths, lengths)
    totals = np.zeros(len(items) + 1, np.uint64)
    _mix(_mix(places.astype(np.uint64) * _SPREAD) + _digest(items)).cumsum(out=totals[1:])
    digests: Digests = totals[ends] - totals[ends - lengths]
    return digests


def _mix(bits: Digests) -> Digests:
    """SplitMix64's last step, in place: each bit of the input changes half of the output."""
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits
