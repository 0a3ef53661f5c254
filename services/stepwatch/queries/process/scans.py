"""The store's tables as sources that DuckDB can scan, with its columns and filters pushed down.

This is the one module that uses DuckDB's private interface for sources. The public one, a PyArrow
dataset, cannot say how many rows it has, and the planner would then hash a table of 100 million
nodes to join it with a few names.
"""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
from duckdb import DuckDBPyConnection
from duckdb._sources import ArrowScanSource
from duckdb._sources.nodes import Binary, Col, In, Lit, Node, Postfix, Unary

from stepwatch.queries.messages import Channel, Scan
from stepwatch.store.archive.catalog import quote

# The store's process holds two batches of a scan. Lists and bytes can be large.
_BATCH_ROWS, _LARGE_BATCH_ROWS = 65_536, 2048
_LONGEST_FILTER = 20_000
_TEXT_TYPES = {"VARCHAR", "BOOLEAN", "DOUBLE", "INTEGER", "BIGINT", "UINTEGER", "UBIGINT"}
# A scan loses the store's one open result if it asks for nothing for this long, plus about the
# time that it would take to find its place again.
_QUIET_SECONDS, _SKIPPED_ROWS_A_SECOND = 0.02, 10_000_000


class Scans:
    """Lets DuckDB's threads use the channel one at a time, and a scan finish before the next."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._changed = threading.Condition()
        self.reset({})

    def reset(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self._open: object = None
        self._kept_until = 0.0
        self._last_thread = 0

    def read(self, sql: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        is_large = any(pa.types.is_nested(t) or pa.types.is_binary(t) for t in schema.types)
        batch_rows = _LARGE_BATCH_ROWS if is_large else _BATCH_ROWS
        scan, offset, is_last = object(), 0, False
        while not is_last:
            with self._changed:
                self._wait_for_turn(scan)
                self._channel.send(Scan(sql, offset, batch_rows))
                scanned, body = self._channel.receive()
                batch = pa.ipc.read_record_batch(body, schema) if body.size else None
                offset += 0 if batch is None else batch.num_rows
                is_last = scanned.is_last
                self._open, self._last_thread = None if is_last else scan, threading.get_ident()
                seconds = _QUIET_SECONDS + offset / _SKIPPED_ROWS_A_SECOND
                self._kept_until = time.monotonic() + seconds
                if is_last:
                    self._changed.notify_all()
            if batch is not None:
                yield batch

    def _wait_for_turn(self, scan: object) -> None:
        # DuckDB does not say when it has had enough of a scan, as under a LIMIT. But if this very
        # thread was the one to read it, then it has left it.
        while (
            self._open not in (None, scan)
            and self._last_thread != threading.get_ident()
            and (seconds := self._kept_until - time.monotonic()) > 0
        ):
            self._changed.wait(seconds)


class StoreTable(ArrowScanSource):
    schema_is_stable = True

    def __init__(self, name: str, schema: pa.Schema, scans: Scans) -> None:
        super().__init__(name)
        self._name, self._schema, self._scans = name, schema, scans

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def rows(self) -> int | None:
        return self._scans.sizes.get(self._name)

    def accepts(self, predicate: Node) -> bool:
        """A filter that is not accepted is applied by DuckDB, after the scan."""
        try:
            return len(_write_filter(predicate)) <= _LONGEST_FILTER
        except (ValueError, RecursionError):
            return False

    def stream(self, columns: Sequence[int] | None, filters: Sequence[Node]) -> tuple[object, bool]:
        schema = self._schema if columns is None else pa.schema(self._schema[n] for n in columns)
        names = ", ".join(f'"{name}"' for name in schema.names)
        where = " AND ".join(map(_write_filter, filters)) or "true"
        batches = self._scans.read(f"SELECT {names} FROM {self._name} WHERE {where}", schema)
        reader = pa.RecordBatchReader.from_batches(schema, batches)
        return reader.__arrow_c_stream__(), columns is not None


def register(db: DuckDBPyConnection, name: str, table: StoreTable) -> None:
    db._register_arrow_source(name, table)


def _write_filter(node: Node) -> str:
    """As SQL, which the store's DuckDB takes as this one would. Raises `ValueError` if unsure."""
    match node:
        case Col(parts=(name,)):
            return f'"{name}"'
        case Lit(value=int(micros), type="TIMESTAMP WITH TIME ZONE") if abs(micros) < 1 << 62:
            return f"make_timestamptz({micros}::BIGINT)"
        # From text, since a number's literal would be read as a DECIMAL first, and rounded.
        case Lit(value=str() | int() | float() as value, type=kind) if kind in _TEXT_TYPES:
            if "\0" not in str(value):
                return f"{quote(value)}::{kind}"
        case Binary(op="AND" | "OR" | "=" | "!=" | "<" | "<=" | ">" | ">="):
            return f"({_write_filter(node.left)} {node.op} {_write_filter(node.right)})"
        case Unary(op="NOT"):
            return f"(NOT {_write_filter(node.operand)})"
        case Postfix(op="IS NULL" | "IS NOT NULL"):
            return f"({_write_filter(node.operand)} {node.op})"
        case In(values=[_, *_]):
            values = ", ".join(map(_write_filter, node.values))
            return f"({_write_filter(node.operand)} IN ({values}))"
    raise ValueError(node)
