"""A streamed result as the bytes of an Arrow IPC stream, which any Arrow library reads.

Arrow takes the end of its input for the end of the result. So the last batch is an empty one whose
metadata says how the query ended, and a stream without it is an error.
"""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pyarrow as pa

from stepwatch.errors import BadInputError, StepwatchError, UnavailableError
from stepwatch.wire.params import encode_params

_HEADERS = {"Content-Type": "application/json", "Accept": "application/vnd.apache.arrow.stream"}
_END, _DETAIL = "stepwatch-end", "stepwatch-detail"
# Promises a message that never comes, so that a reader that ignores metadata fails too.
_BROKEN_OFF = b"\xff\xff\xff\xff\x08\x00\x00\x00"


def write_stream(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], *, report_end: bool = True
) -> Iterator[bytes]:
    """One piece a batch. Without `report_end`, there is no last batch and errors are raised."""
    sink = io.BytesIO()
    writer = pa.ipc.new_stream(sink, schema)
    nothing = pa.RecordBatch.from_pylist([], schema)

    def written() -> bytes:
        piece = sink.getvalue()
        sink.seek(0)
        sink.truncate()
        return piece

    try:
        for batch in batches:
            writer.write_batch(batch)
            yield written()
    except StepwatchError as error:
        if not report_end:
            raise
        end = "refused" if isinstance(error, BadInputError) else "unavailable"
        writer.write_batch(nothing, {_END: end, _DETAIL: str(error)})
        yield written() + _BROKEN_OFF
    else:
        if report_end:
            writer.write_batch(nothing, {_END: "complete"})
        writer.close()
        yield written()


def read_stream(body: io.BufferedIOBase) -> pa.RecordBatchReader:
    """Reading raises `StepwatchError` unless the whole result arrives."""
    broken = "the server's answer broke off before the end of the result"
    try:
        reader = pa.ipc.open_stream(body)
    except (pa.ArrowException, OSError) as error:
        raise UnavailableError(broken) from error

    def batches() -> Iterator[pa.RecordBatch]:
        while True:
            try:
                batch, metadata = reader.read_next_batch_with_custom_metadata()
            except (StopIteration, pa.ArrowException, OSError) as error:
                raise UnavailableError(broken) from error
            if not metadata or _END not in metadata:
                yield batch
            elif metadata[_END] == b"complete":
                return
            else:
                kind = BadInputError if metadata[_END] == b"refused" else UnavailableError
                raise kind(metadata[_DETAIL].decode())

    return pa.RecordBatchReader.from_batches(reader.schema, batches())


@contextmanager
def stream_query(
    request: Callable[[str, str, bytes, dict[str, str]], AbstractContextManager[io.BufferedIOBase]],
    sql: str,
    params: Mapping[str, Any],
) -> Iterator[pa.RecordBatchReader]:
    """Asks a server. `request` takes the method, the path, the body and the headers."""
    query = json.dumps({"sql": sql, "typed_params": encode_params(params)}).encode()
    with request("POST", "/v1/query/stream", query, _HEADERS) as body:
        yield read_stream(body)


class OwningReader(pa.ipc.RecordBatchStreamReader):  # type: ignore[misc]
    """Calls `release` when the result ends or fails, or the reader is closed or dropped.

    A reader made by `from_batches` never hears that it was closed. Only this kind can be
    subclassed, at the price of copying each batch.
    """

    def __init__(self, reader: pa.RecordBatchReader, release: Callable[[], object]) -> None:
        def batches() -> Iterator[pa.RecordBatch]:
            yield from reader
            release()

        self._source = _Pieces(write_stream(reader.schema, batches(), report_end=False), release)
        super().__init__(self._source, options=pa.ipc.IpcReadOptions(use_threads=False))

    def close(self) -> None:
        self._source.close()


class _Pieces:
    """As much of a file as Arrow needs."""

    closed = False

    def __init__(self, pieces: Iterator[bytes], release: Callable[[], object]) -> None:
        self._pieces = pieces
        self._release = release
        self._piece = pa.BufferReader(b"")
        self._error: BaseException | None = None

    def read(self, size: int) -> pa.Buffer:
        if self._error is not None:
            raise self._error
        if size and self._piece.tell() == self._piece.size():
            try:
                self._piece = pa.BufferReader(next(self._pieces, b""))
            except BaseException as error:
                self._error = error
                self._release()
                raise
        return self._piece.read_buffer(size)

    def close(self) -> None:
        self._error = self._error or BadInputError("the stream is closed")
        self._release()

    def __del__(self) -> None:
        self._release()
