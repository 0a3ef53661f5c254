"""Runs one user's query, and sends its rows in pieces that the store's process can afford."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Protocol

import duckdb
import pyarrow as pa

from stepwatch.errors import StepwatchError
from stepwatch.queries.limits import explain, too_large, too_much_disk, too_much_memory
from stepwatch.queries.messages import Channel, Ended, Request, Rows
from stepwatch.queries.process.check import Checked, check
from stepwatch.queries.process.integers import widen_integers
from stepwatch.queries.process.rewind import rewind
from stepwatch.queries.reader import open_typed_reader

_PIECE_BYTES = 8 << 20
# An item of a list may be one bit in Arrow, and becomes an object when it is shown.
_ITEM_BYTES = 16
_OUT_OF_MEMORY = ("Out of Memory Error", "std::bad_alloc", "MemoryError")


class Tables(Protocol):
    """A store's, or the lake's."""

    db: duckdb.DuckDBPyConnection

    def open(self, query: Checked) -> AbstractContextManager[duckdb.DuckDBPyConnection]: ...


def answer(tables: Tables, request: Request, channel: Channel) -> Ended:
    """When it returns, no scan of the query is left running."""
    try:
        _run(tables, request, channel)
    except StepwatchError as error:
        return Ended(error)
    except MemoryError:
        return Ended(too_much_memory(), can_go_on=False)
    # An error that comes up while fetching arrives through Arrow, as one of its own.
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        text = str(error)
        if any(sign in text.partition("\n")[0] for sign in _OUT_OF_MEMORY):
            is_disk = "max_temp_directory_size" in text
            return Ended(too_much_disk() if is_disk else too_much_memory(), can_go_on=False)
        is_broken = isinstance(error, duckdb.FatalException) or "INTERNAL Error" in text
        return Ended(explain(error), can_go_on=not is_broken)
    return Ended()


def _run(tables: Tables, request: Request, channel: Channel) -> None:
    checked = check(tables.db, request.sql)
    params = {name: v for name, v in request.optional_params.items() if name in checked.params}
    params.update(request.params)
    with tables.open(checked) as db:
        db.execute("BEGIN TRANSACTION READ ONLY")
        try:
            if request.as_of is not None:
                rewind(db, request.as_of)
            reader, kinds = open_typed_reader(db, request.sql, params, request.batch_rows)
            with reader:
                _send(*widen_integers(reader, kinds), request, channel)
        finally:
            db.execute("ROLLBACK")


def _send(
    schema: pa.Schema, batches: Iterator[pa.RecordBatch], request: Request, channel: Channel
) -> None:
    sent_rows = sent_bytes = 0
    for batch in batches:
        if request.most_rows is not None:
            batch = batch.slice(0, request.most_rows - sent_rows)
        for piece, size in _split(batch):
            sent_rows, sent_bytes = sent_rows + piece.num_rows, sent_bytes + size
            if size > request.result_mb << 20:
                raise too_large("a row of the result", request.result_mb)
            if request.most_rows is not None and sent_bytes > request.result_mb << 20:
                raise too_large("the result", request.result_mb)
            channel.send(Rows(batch.num_rows < request.batch_rows), _pack(schema, [piece]))
        if sent_rows == request.most_rows:
            break
    if not sent_rows:
        channel.send(Rows(may_be_last=True), _pack(schema, []))


def _split(batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, int]]:
    size = batch.nbytes + _ITEM_BYTES * sum(map(_count_items, batch.columns))
    if size <= _PIECE_BYTES or batch.num_rows <= 1:
        yield batch, size
    else:
        yield from _split(batch.slice(0, batch.num_rows // 2))
        yield from _split(batch.slice(batch.num_rows // 2))


def _count_items(array: pa.Array) -> int:
    """Of its lists and maps, at any depth."""
    if isinstance(array, pa.ListArray):
        first, last = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return int(last - first + _count_items(array.values.slice(first, last - first)))
    if isinstance(array, pa.StructArray):
        return sum(_count_items(array.field(n)) for n in range(array.type.num_fields))
    return 0


def _pack(schema: pa.Schema, batches: list[pa.RecordBatch]) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as stream:
        for batch in batches:
            stream.write_batch(batch)
    return sink.getvalue()
