"""The store's tables as sources that DuckDB can scan, with its columns and filters pushed down.

This uses DuckDB's private interface for sources. The public one, a PyArrow
dataset, cannot say how many rows it has, and the planner would then hash a table of 100 million
nodes to join it with a few names.
"""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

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


@dataclass(eq=False)
class _Progress:
    next: Scan
    schema: pa.Schema
    # Whether its rows come in the same order each time, as a table's do and a join's may not.
    can_restart: bool
    is_over: bool = False
    # Its remaining rows, if they had to be fetched before they were wanted.
    file: Path | None = None


class Scans:
    """Lets DuckDB's threads use the channel one at a time, and a scan finish before the next."""

    def __init__(self, channel: Channel, spill_folder: Path) -> None:
        self.sizes: Mapping[str, int] = {}
        self._channel, self._spill_folder = channel, spill_folder
        self._changed = threading.Condition()
        self._files: list[Path] = []
        self._open: _Progress | None = None
        self._kept_until = 0.0
        self._last_thread = 0

    def clear(self) -> None:
        """After each query."""
        self._open = None
        while self._files:
            self._files.pop().unlink(missing_ok=True)

    def read(self, sql: str, schema: pa.Schema, can_restart: bool) -> Iterator[pa.RecordBatch]:
        is_large = any(pa.types.is_nested(t) or pa.types.is_binary(t) for t in schema.types)
        first = Scan(sql, 0, _LARGE_BATCH_ROWS if is_large else _BATCH_ROWS)
        scan = _Progress(first, schema, can_restart)
        while True:
            with self._changed:
                if scan.is_over:
                    break
                self._wait_for_turn(scan)
                batch = self._fetch(scan)
            if batch is not None:
                yield batch
        if scan.file is not None:
            with pa.OSFile(str(scan.file)) as file:
                yield from pa.ipc.open_stream(file)

    def _wait_for_turn(self, scan: _Progress) -> None:
        # DuckDB does not say when it has had enough of a scan, as under a LIMIT. But if this very
        # thread was the one to read it, then it has left it.
        while self._open is not None and self._open is not scan:
            seconds = self._kept_until - time.monotonic()
            if seconds > 0 and self._last_thread != threading.get_ident():
                self._changed.wait(seconds)
            elif self._open.can_restart:
                return
            else:
                self._put_aside(self._open)

    def _fetch(self, scan: _Progress) -> pa.RecordBatch | None:
        self._channel.send(scan.next)
        scanned, body = self._channel.receive()
        batch = pa.ipc.read_record_batch(body, scan.schema) if body.size else None
        offset = scan.next.offset + (0 if batch is None else batch.num_rows)
        scan.next, scan.is_over = replace(scan.next, offset=offset), scanned.is_last
        self._open, self._last_thread = None if scan.is_over else scan, threading.get_ident()
        self._kept_until = time.monotonic() + _QUIET_SECONDS + offset / _SKIPPED_ROWS_A_SECOND
        if scan.is_over:
            self._changed.notify_all()
        return batch

    def _put_aside(self, scan: _Progress) -> None:
        self._spill_folder.mkdir(exist_ok=True)
        scan.file = self._spill_folder / f"scan-{len(self._files)}.arrow"
        self._files.append(scan.file)
        try:
            with (
                pa.OSFile(str(scan.file), "w") as file,
                pa.ipc.new_stream(file, scan.schema) as out,
            ):
                while not scan.is_over:
                    if (batch := self._fetch(scan)) is not None:
                        out.write_batch(batch)
        except OSError:
            # Part of its rows are lost, so whoever reads it next must fail too.
            scan.is_over, self._open = True, None
            scan.file.unlink(missing_ok=True)
            raise


class StoreTable(ArrowScanSource):
    schema_is_stable = True

    def __init__(self, name: str, schema: pa.Schema, scans: Scans, is_join: bool) -> None:
        super().__init__(name)
        self._name, self._schema, self._scans = name, schema, scans
        self._is_join = is_join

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
        sql = f"SELECT {names} FROM {self._name} WHERE {where}"
        batches = self._scans.read(sql, schema, can_restart=not self._is_join)
        reader = pa.RecordBatchReader.from_batches(schema, batches)
        return reader.__arrow_c_stream__(), columns is not None


def register(db: DuckDBPyConnection, name: str, table: ArrowScanSource) -> None:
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
