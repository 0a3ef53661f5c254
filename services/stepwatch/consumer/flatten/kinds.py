"""What every step repeats, set apart so that it is stored once.

A *kind* is one combination of values, such as an output's type, shape and size. A row carries its
kind's digest, which depends on those values alone. Writing swaps it for a number.
"""

from hashlib import blake2b

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stepwatch.consumer.flatten.nested import Ints

Digests = NDArray[np.uint64]

_NULL = 0x51B54A32D192ED03
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


def set_apart(**columns: object) -> tuple[pa.DictionaryArray, pa.Table]:
    """Each row's digest, and the distinct rows with theirs."""
    table = pa.table(columns)
    digests = np.zeros(table.num_rows, np.uint64)
    for column, salt in zip(table.columns, _make_salts(np.arange(len(columns))), strict=True):
        digests += _digest_column(column.combine_chunks(), salt)
    encoded = pa.array(digests).dictionary_encode()
    rows = np.empty(len(encoded.dictionary), np.int64)
    rows[encoded.indices.to_numpy()] = np.arange(len(digests))
    kinds = {name: _spell_out(table[name].take(rows)) for name in columns}
    return encoded, pa.table({**kinds, "digest": encoded.dictionary})


def _spell_out(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.string()) if pa.types.is_dictionary(column.type) else column


def _digest_column(values: pa.Array, salt: np.uint64) -> Digests:
    """A column that holds one value throughout, as many do, gives one digest for all."""
    if pa.types.is_string(values.type) or pa.types.is_dictionary(values.type):
        texts = values.dictionary_encode()
        places: Ints = texts.indices.fill_null(len(texts.dictionary)).to_numpy()
        return _mix(_hash_texts(texts.dictionary) + salt).take(places)
    bits = _to_bits(values)
    return _mix((bits[:1] if (bits == bits[:1]).all() else bits) + salt)


def _to_bits(values: pa.Array) -> Digests:
    if pa.types.is_string(values.type):
        return _digest_column(values, _SPREAD)
    if pa.types.is_list(values.type):
        return _digest_lists(values)
    bits: Digests = values.cast(pa.int64()).fill_null(_NULL).to_numpy().view(np.uint64)
    return bits


def _hash_texts(texts: pa.Array) -> Digests:
    """With NULL's hash after the last."""
    null = _NULL.to_bytes(8, "little")
    hashes = [
        null if text is None else blake2b(text, digest_size=8).digest()
        for text in texts.cast(pa.binary()).to_pylist()
    ]
    return np.frombuffer(b"".join(hashes) + null, "<u8")


def _digest_lists(lists: pa.ListArray) -> Digests:
    sizes = pc.list_value_length(lists)
    digests, items = _to_bits(sizes), lists.flatten()
    if not len(items):
        return digests
    lengths = sizes.fill_null(0).to_numpy()
    ends = lengths.cumsum()
    starts = ends - lengths
    salts = _make_salts(np.arange(lengths.max()))
    places = np.arange(len(items)) - np.repeat(starts, lengths)
    totals = np.zeros(len(items) + 1, np.uint64)
    _mix(salts.take(places) + _to_bits(items)).cumsum(out=totals[1:])
    sums: Digests = totals.take(ends) - totals.take(starts)
    return digests + sums


def _make_salts(places: Ints) -> Digests:
    """They tell the same value apart in different places."""
    return _mix((places + 1).astype(np.uint64) * _SPREAD)


def _mix(bits: Digests) -> Digests:
    """SplitMix64's last step, in place: each bit of the input changes half of the output."""
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits
