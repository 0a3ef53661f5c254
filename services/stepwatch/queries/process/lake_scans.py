"""A Delta table as a source that DuckDB can scan, with its columns and filters pushed down.

PyArrow's own scanner is not used. It reads a gigabyte ahead of a slow query, and it takes a file's
statistics as proof that every row passes a filter, which lets NaN through `value < 10`.
"""

import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from duckdb._sources import ArrowScanSource
from duckdb._sources.nodes import Binary, Col, In, Node, Postfix, Unary, Untranslatable
from duckdb._sources.to_arrow import to_arrow

_BATCH_ROWS, _LARGE_BATCH_ROWS = 32_768, 512
# Besides lists and bytes, these can hold many kilobytes in each row.
_LARGE_COLUMNS = {"text", "traceback"}
# A request to an object store is slow to start. So several files are opened at once, and a small
# one is fetched whole. A large one is read a piece of each column at a time.
_FILES_AHEAD = 8
_SMALL_FILE_BYTES = _PIECE_BYTES = 1 << 20


class LakeTable(ArrowScanSource):
    """One version of the table. Whatever fails while it is read is kept in `failure`."""

    schema_is_stable = True

    def __init__(self, files: ds.FileSystemDataset, rows: int) -> None:
        super().__init__(files)
        self._files, self._rows = files, rows
        self.schema: pa.Schema = files.schema
        self.failure: Exception | None = None

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def rows(self) -> int:
        return self._rows

    def accepts(self, predicate: Node) -> bool:
        """DuckDB applies the others. Statistics leave out NaN and infinity, and round decimals."""
        try:
            to_arrow(predicate, self.schema)
        except Untranslatable:
            return False
        kinds = (self.schema.field(name).type for name in _find_columns(predicate))
        return not any(
            pa.types.is_floating(kind) or pa.types.is_decimal(kind) or pa.types.is_nested(kind)
            for kind in kinds
        )

    def stream(self, columns: Sequence[int] | None, filters: Sequence[Node]) -> tuple[object, bool]:
        schema = self.schema if columns is None else pa.schema(self.schema[n] for n in columns)
        reader = pa.RecordBatchReader.from_batches(schema, self._read(schema.names, filters))
        return reader.__arrow_c_stream__(), columns is not None

    def _read(self, names: list[str], filters: Sequence[Node]) -> Iterator[pa.RecordBatch]:
        needed = dict.fromkeys([*names, *(name for f in filters for name in _find_columns(f))])
        schema = pa.schema(map(self.schema.field, needed))
        terms = [to_arrow(predicate, self.schema) for predicate in filters]
        condition = reduce(operator.and_, terms) if terms else None
        batch_rows = _LARGE_BATCH_ROWS if any(map(_is_large, schema)) else _BATCH_ROWS
        try:
            for file, groups in self._open_ahead(self._files.get_fragments(condition), condition):
                for batch in file.iter_batches(batch_rows, groups, schema.names):
                    rows = pa.Table.from_batches([_conform(batch, schema)])
                    if condition is not None:
                        rows = rows.filter(condition)
                    yield from rows.select(names).to_batches()
        except Exception as error:
            # DuckDB would report it as a fault of the query.
            self.failure = error
            raise

    def _open_ahead(
        self, fragments: Iterable[ds.Fragment], condition: ds.Expression | None
    ) -> Iterator[tuple[pq.ParquetFile, list[int]]]:
        opening: deque[Future[tuple[pq.ParquetFile, list[int]]]] = deque()
        threads = ThreadPoolExecutor(_FILES_AHEAD)
        try:
            for fragment in fragments:
                opening.append(threads.submit(self._open, fragment.path, condition))
                if len(opening) == _FILES_AHEAD:
                    yield opening.popleft().result()
            while opening:
                yield opening.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _open(self, path: str, condition: ds.Expression | None) -> tuple[pq.ParquetFile, list[int]]:
        """With the row groups that may hold a row that passes."""
        source = self._files.filesystem.open_input_file(path)
        if source.size() <= _SMALL_FILE_BYTES:
            source = pa.BufferReader(source.read())
        fragment = self._files.format.make_fragment(source)
        metadata = fragment.metadata
        if condition is not None:
            fragment = fragment.subset(condition, self.schema)
        file = pq.ParquetFile(source, metadata=metadata, buffer_size=_PIECE_BYTES, pre_buffer=False)
        return file, [group.id for group in fragment.row_groups]


def _conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """A file lacks the columns that were added after it was written."""
    columns = [
        batch[field.name].cast(field.type)
        if field.name in batch.schema.names
        else pa.nulls(batch.num_rows, field.type)
        for field in schema
    ]
    return pa.record_batch(columns, schema=schema)


def _is_large(field: pa.Field) -> bool:
    kind = field.type
    return bool(
        pa.types.is_nested(kind) or pa.types.is_binary(kind) or field.name in _LARGE_COLUMNS
    )


def _find_columns(node: Node) -> list[str]:
    match node:
        case Col():
            return [node.parts[0]]
        case Binary():
            return _find_columns(node.left) + _find_columns(node.right)
        case Unary() | Postfix() | In():
            return _find_columns(node.operand)
    return []
