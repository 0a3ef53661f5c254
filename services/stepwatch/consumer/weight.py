"""How much memory a payload takes to flatten, found before it is decoded.

An empty nested message is two bytes on the wire and a whole row in Arrow, so a payload's size says
little. Its number of nested messages says more.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stepwatch.consumer.flatten.nested import Ints
from stepwatch.errors import BadInputError
from stepwatch.wire.v1.payload_pb2 import Payload

MOST_ITEMS = 5_000_000
# An item's row repeats the envelope's names. At this length they double its cost.
_ITEM_BYTES = 256
_SMALL_BYTES = 1024
_MOST_NESTING = 32
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5


@cache
def _find_nested(message: Any) -> Mapping[int, Any]:
    return {field.number: field.message_type for field in message.fields if field.message_type}


@cache
def _list_tag_bits() -> set[int]:
    """The low seven bits of the first byte of any list's item, however its tag is spelled."""
    seen: set[Any] = set()
    pending: list[Any] = [Payload.DESCRIPTOR]
    found: set[int] = set()
    while pending:
        if (message := pending.pop()) not in seen:
            seen.add(message)
            nested = [field for field in message.fields if field.message_type]
            pending += [field.message_type for field in nested]
            found |= {(f.number << 3 | _SIZED) & 0x7F for f in nested if _is_repeated(f)}
    return found


def _is_repeated(field: Any) -> bool:
    # Protobuf 7 has only the first, and protobuf 4 only the second.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == 3)


def count_name_costs(origins: pa.Table) -> Ints:
    """What an item of each envelope counts for."""
    name_bytes = sum(pc.binary_length(column).to_numpy() for column in origins.columns)
    return np.asarray(1 + name_bytes // _ITEM_BYTES, np.int64)


def weigh(payload: bytes, cost: int) -> int:
    """At least the cost of its items, and at most `MOST_ITEMS`, or it raises `BadInputError`."""
    if len(payload) <= _SMALL_BYTES:
        return len(payload) // 2 * cost
    bound = _count_tag_bytes(payload)
    if bound * cost <= MOST_ITEMS:
        return bound * cost
    most = MOST_ITEMS // cost
    try:
        count = _count(payload, 0, len(payload), Payload.DESCRIPTOR, most, 0)
    except IndexError:
        raise BadInputError("the payload is not a valid Payload") from None
    if count > most:
        raise BadInputError(f"the payload has over {most:,} nodes, steps and other items")
    return count * cost


def _count_tag_bytes(payload: bytes) -> int:
    """The bytes that could begin a list's item. One mask finds those of fields 1 to 7."""
    data = np.frombuffer(payload, np.uint8)
    patterns = [(0x47, _SIZED), *((0x7F, tag) for tag in _list_tag_bits() if tag & 0x40)]
    return sum(int(np.count_nonzero(data & mask == bits)) for mask, bits in patterns)


def _count(data: bytes, at: int, end: int, message: Any, most: int, depth: int) -> int:
    """Slow, so it is for payloads that the bound does not clear, and it stops past `most`."""
    nested, count = _find_nested(message), 0
    while at < end and count <= most:
        tag, at = _read_varint(data, at)
        kind = tag & 7
        if kind in (_FIXED_64, _FIXED_32):
            at += 8 if kind == _FIXED_64 else 4
            continue
        if kind not in (_VARINT, _SIZED) or depth > _MOST_NESTING:
            raise IndexError
        size, at = _read_varint(data, at)
        if kind == _SIZED:
            if inner := nested.get(tag >> 3):
                count += 1 + (size and _count(data, at, at + size, inner, most - count, depth + 1))
            at += size
    return count


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise IndexError
