"""Decoding protobuf into nested Arrow arrays, and stepping down through their lists."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import ptars
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from stepwatch.errors import BadInputError
from stepwatch.wire.v1.payload_pb2 import Payload

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
TIME = pa.timestamp("us", "UTC")


class BadPayloadsError(BadInputError):
    """Says which of a batch's payloads are bad, so that the rest can be flattened without them."""

    def __init__(self, reason: str, rows: Iterable[int]) -> None:
        super().__init__(reason)
        self.rows = set(rows)


@cache
def decoder_of(message: Any) -> Callable[[list[bytes]], pa.RecordBatch]:
    """It gives a row for each message, or raises `ValueError` if any is bad."""
    handler: Any = ptars.HandlerPool([message.DESCRIPTOR.file]).get_for_message(message.DESCRIPTOR)
    decoder: Callable[[list[bytes]], pa.RecordBatch] = handler.list_to_record_batch
    return decoder


def decode(payloads: Sequence[bytes]) -> pa.RecordBatch:
    """One row per payload."""
    try:
        return decoder_of(Payload)(list(payloads))
    except ValueError as error:
        # ptars does not say which one failed. Protobuf's own parser is the quicker to ask.
        rows = _failing(Payload.FromString, payloads) or _failing(
            lambda payload: decoder_of(Payload)([payload]), payloads
        )
        if not rows:
            raise
        raise BadPayloadsError("the payload is not a valid Payload", rows) from error


def _failing(parse: Callable[[bytes], object], payloads: Sequence[bytes]) -> list[int]:
    rows = []
    for row, payload in enumerate(payloads):
        try:
            parse(payload)
        except (DecodeError, ValueError):
            rows.append(row)
    return rows


@dataclass(frozen=True)
class Level:
    """The items of many lists, end to end, each with its list's row and its place in that list."""

    items: pa.StructArray
    parent: Ints
    index: Ints

    @classmethod
    def of(cls, lists: pa.ListArray) -> "Level":
        offsets = lists.offsets.to_numpy().astype(np.int64)
        parent = np.repeat(np.arange(len(lists)), np.diff(offsets))
        items = lists.values.slice(offsets[0], len(parent))
        return cls(items, parent, np.arange(len(parent)) - (offsets - offsets[0])[parent])

    def __len__(self) -> int:
        return len(self.parent)

    def __getitem__(self, path: str) -> pa.Array:
        """A field, by a dotted path. It is NULL where a message on the path is absent."""
        return pc.struct_field(self.items, path.split("."))

    def below(self, name: str) -> "Level":
        return Level.of(self.items.field(name))

    def ints(self, name: str) -> Ints:
        """A field that is never NULL."""
        return np.asarray(self.items.field(name).to_numpy(), np.int64)

    def mapping(self, name: str) -> pa.Array:
        """Protobuf keeps a repeated key's last value; ptars keeps all, which DuckDB refuses."""
        maps = self[name]
        if not len(maps.values):
            return maps
        return pa.array([dict(pairs) for pairs in maps.to_pylist()], maps.type)

    def table(self, parents: pa.Table, /, **columns: pa.Array) -> pa.Table:
        """A row per item: its parent's columns, and then these."""
        inherited = parents.take(self.parent)
        return pa.table(dict(zip(inherited.column_names, inherited.columns, strict=True)) | columns)

    def take(self, rows: Ints) -> "Level":
        return Level(self.items.take(rows), self.parent[rows], self.index[rows])

    def columns(self, *names: str, under: str = "") -> dict[str, pa.Array]:
        return {name: self[under + name] for name in names}


def copy_values(values: pa.Array) -> pa.Array:
    """For what is kept until the commit. As a view, it would keep all that was decoded with it."""
    return pa.concat_arrays([values])


def copy_rows(rows: pa.Table) -> pa.Table:
    """As `copy_values`, for a small table."""
    return rows.take(np.arange(len(rows)))


def bools(array: pa.Array) -> Bools:
    return np.asarray(array.fill_null(False).to_numpy(zero_copy_only=False), np.bool_)


def labels(names: Sequence[str | None], codes: NDArray[Any]) -> pa.Array:
    """`names[code]` for each code."""
    return pa.array(names, pa.string()).take(codes)


def require(ok: Bools, payload_rows: Ints, reason: str) -> None:
    if not ok.all():
        raise BadPayloadsError(reason, payload_rows[~ok].tolist())
