"""The store's side of a query: one transaction, in which it answers the query's plain scans."""

import time
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.queries.messages import Definitions, Scan
from stepwatch.queries.reader import open_reader
from stepwatch.store.archive import catalog
from stepwatch.store.database import Store
from stepwatch.wire.scope import OneShard

_SIZES_SECONDS = 2
_OURS = "database_name = current_database() AND NOT internal"
_COLUMNS = f"""
    SELECT schema_name || '.' || table_name,
           'STRUCT(' || string_agg(format('"{{}}" {{}}', column_name, data_type), ', '
                                   ORDER BY column_index) || ')'
    FROM duckdb_columns() WHERE {_OURS} GROUP BY ALL"""
_CREATE_TABLES = f"""
    SELECT format('CREATE SEQUENCE {{}}.{{}}', schema_name, sequence_name) FROM duckdb_sequences()
    UNION ALL SELECT sql FROM duckdb_tables() WHERE {_OURS}"""
_CREATE_MACROS = f"""
    SELECT format('CREATE MACRO {{}}.{{}}("{{}}") AS {{}}', schema_name, function_name,
                  array_to_string(parameters, '", "'), macro_definition)
    FROM duckdb_functions() WHERE {_OURS} ORDER BY function_oid"""
_CREATE_VIEWS = f"SELECT sql FROM duckdb_views() WHERE {_OURS} AND (schema_name = 'archive') = ?"
_SIZES = "SELECT schema_name || '.' || table_name, estimated_size FROM duckdb_tables()"
# No file's name is used twice, so this changes whenever the archive's views do.
_BEGIN = """
    BEGIN TRANSACTION READ ONLY;
    SELECT bit_xor(hash(path)), (SELECT max([shard, shards]) FROM internal.shard WHERE shards > 1)
    FROM internal.archive_files"""


@dataclass(frozen=True)
class Catalog:
    """What a query process needs to know of a snapshot. It is read again only when it changes."""

    definitions: Definitions
    archive_folder: str
    archive_digest: int | None = -1
    archive_views: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    sized_at: float = 0


_latest: WeakKeyDictionary[Store, Catalog] = WeakKeyDictionary()


class Snapshot:
    """While its cursor is open, the archive's files of this snapshot stay on the disk."""

    def __init__(self, store: Store, db: DuckDBPyConnection) -> None:
        self._db = db
        [(digest, shard)] = db.execute(_BEGIN).fetchall()
        self.shard = OneShard(*shard) if shard else None
        known = _latest.get(store) or Catalog(_read_definitions(db), str(catalog.find_folder(db)))
        if digest != known.archive_digest:
            views = _list(db, _CREATE_VIEWS, True)
            known = replace(known, archive_digest=digest, archive_views=views, sized_at=0)
        if time.monotonic() - known.sized_at > _SIZES_SECONDS:
            sizes = dict(db.execute(_SIZES).fetchall())
            sizes |= {part.source: sizes[f"internal.{part.name}"] for part in catalog.TRACE_PARTS}
            known = replace(known, sizes=sizes, sized_at=time.monotonic())
        self.catalog = _latest[store] = known
        self._reader: pa.RecordBatchReader | None = None
        self._next_scan: Scan | None = None
        self._next_batch: pa.RecordBatch | None = None

    def read(self, scan: Scan) -> tuple[pa.RecordBatch | None, bool]:
        """The batch, and whether it is known to be the last.

        A transaction has one open result at most. So a scan that another interrupted starts again,
        and skips what it has sent. Row ids could not mark its place: a checkpoint renumbers them,
        even under an open snapshot, but it keeps the rows in their order.
        """
        if scan != self._next_scan:
            self.close()
            sql = f"{scan.sql} OFFSET {scan.offset}" if scan.offset else scan.sql
            self._reader = open_reader(self._db, sql, {}, scan.batch_rows)
        self.read_ahead()
        batch, self._next_batch = self._next_batch, None
        if batch is not None:
            self._next_scan = replace(scan, offset=scan.offset + batch.num_rows)
            if batch.num_rows < scan.batch_rows:
                self.read_ahead()
        return batch, self._reader is None

    def read_ahead(self) -> None:
        """Prepares the open scan's next batch, while the query process works on the last."""
        if self._reader is not None and self._next_batch is None:
            self._next_batch = next(self._reader, None)
            if self._next_batch is None:
                self._reader.close()
                self._reader = None

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = self._next_scan = self._next_batch = None


def _read_definitions(db: DuckDBPyConnection) -> Definitions:
    columns = dict(db.execute(_COLUMNS).fetchall())
    return Definitions(
        database=_list(db, "SELECT current_database()")[0],
        tables={name: columns[name] for name, _ in db.execute(_SIZES).fetchall()},
        joins={part.source: columns[part.source] for part in catalog.TRACE_PARTS},
        create_tables=_list(db, _CREATE_TABLES),
        create_macros=_list(db, _CREATE_MACROS),
        create_views=_list(db, _CREATE_VIEWS, False),
    )


def _list(db: DuckDBPyConnection, sql: str, *params: object) -> list[str]:
    return [text for (text,) in db.execute(sql, params).fetchall()]
