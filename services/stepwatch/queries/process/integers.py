"""Gives UHUGEINT and BIGNUM values as Arrow decimals, at any depth.

DuckDB hands over the first as a signed number, so that its upper half is negative, and the second
as its own bytes.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from stepwatch.errors import BadInputError

_WIDE = re.compile(r"\b(UHUGEINT|BIGNUM)\b")
_MOST_DIGITS = 76


def widen_integers(
    reader: pa.RecordBatchReader, kinds: Sequence[Any]
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """`kinds` are DuckDB's types of the columns."""
    if not any(_WIDE.search(str(kind)) for kind in kinds):
        return reader.schema, iter(reader)

    def widen(columns: Sequence[pa.Array]) -> pa.RecordBatch:
        return pa.record_batch(list(map(_widen, columns, kinds)), names=reader.schema.names)

    schema = widen([pa.nulls(1, kind) for kind in reader.schema.types]).schema
    return schema, (widen(batch.columns) for batch in reader)


def _widen(array: pa.Array, kind: Any) -> pa.Array:
    if not _WIDE.search(str(kind)):
        return array
    match kind.id:
        case "uhugeint":
            numbers = [None if n is None else int(n) % 2**128 for n in array.to_pylist()]
            return pa.array(numbers, pa.decimal256(39))
        case "bignum":
            numbers = [None if n is None else _read_bignum(n) for n in array.to_pylist()]
            return pa.array(numbers, pa.decimal256(_MOST_DIGITS))
        case "list" | "array" | "map" | "struct" | "union":
            return _widen_inside(array, kind.id, [child for _, child in kind.children])
    return array


def _widen_inside(array: pa.Array, shape: str, kinds: list[Any]) -> pa.Array:
    mask = array.is_null()
    if shape == "list":
        return pa.ListArray.from_arrays(array.offsets, _widen(array.values, kinds[0]), mask=mask)
    if shape == "array":
        values = _widen(array.values, kinds[0])
        return pa.FixedSizeListArray.from_arrays(values, array.type.list_size, mask=mask)
    if shape == "map":
        keys, items = _widen(array.keys, kinds[0]), _widen(array.items, kinds[1])
        return pa.MapArray.from_arrays(array.offsets, keys, items, mask=mask)
    names = [field.name for field in array.type]
    # A union's first child is its tag.
    fields = [_widen(array.field(n), kind) for n, kind in enumerate(kinds[-len(names) :])]
    if shape == "union":
        return pa.UnionArray.from_sparse(array.type_codes, fields, names)
    return pa.StructArray.from_arrays(fields, names, mask=mask)


def _read_bignum(data: bytes) -> int:
    """Three bytes hold the sign and the length. A negative number has all its bits flipped."""
    number = int.from_bytes(data[3:])
    if data[0] < 0x80:
        number -= 256 ** len(data[3:]) - 1
    if abs(number) >= 10**_MOST_DIGITS:
        raise BadInputError(f"a BIGNUM has more than {_MOST_DIGITS} digits: cast it to text")
    return number
