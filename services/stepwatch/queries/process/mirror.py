"""A DuckDB without a file, which has the store's names.

Its views are the store's, so it reads the archive's files itself. In place of each table it has a
scan that the store's process answers.
"""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.queries.limits import Capacity
from stepwatch.queries.messages import Channel, Setup
from stepwatch.queries.process.check import Checked
from stepwatch.queries.process.scans import Scans, StoreTable, register
from stepwatch.store.archive.catalog import quote

# DuckDB's own limit makes a query spill. The rest of a share is for what that limit leaves out.
_MANAGED_SHARE = 0.7
# What DuckDB needs for each of its threads. With more threads, large queries run out of memory.
_THREAD_MB = 128

# The order matters: after the last, nothing can be set. With `common_subplan`, a query that reads
# a view of traces twice would first copy all its recent rows into memory. An archived file never
# changes, so its footer can be kept.
_LOCK_DOWN = """
    SET GLOBAL allowed_directories = [{folders}];
    SET GLOBAL disabled_optimizers = 'common_subplan';
    SET GLOBAL parquet_metadata_cache = true;
    SET GLOBAL TimeZone = 'UTC';
    SET GLOBAL python_enable_replacements = false;
    SET GLOBAL enable_external_access = false;
    ATTACH ':memory:' AS "{database}";
    USE "{database}";
    DETACH memory;
    CREATE SCHEMA internal;
    CREATE SCHEMA archive;
    SET GLOBAL lock_configuration = true"""

_SOURCE = "store's {}"
# SHOW and information_schema are built on these. Scanned from the store, they describe the store.
_CATALOG_FUNCTIONS = (
    *("duckdb_tables", "duckdb_views", "duckdb_columns", "duckdb_constraints"),
    *("duckdb_sequences", "duckdb_functions", "duckdb_databases", "pragma_database_size"),
)
# SHOW TABLES picks their rows by the numbers that the schemas have here.
_SCHEMA_OIDS = """
    SELECT 'MAP {' || string_agg(format('''{}.{}'': {}', database_name, schema_name, oid), ', ')
           || '}[database_name || ''.'' || schema_name]::BIGINT'
    FROM duckdb_schemas()"""


class Mirror:
    def __init__(self, setup: Setup, channel: Channel) -> None:
        self._setup = setup
        self.scans = Scans(channel, Path(setup.spill_folder))
        self._archive_views: list[str] = []
        self._joins_in_store = False
        self._empty: DuckDBPyConnection | None = None
        self.db = self._connect()
        tables, joins = setup.definitions.tables, setup.definitions.joins
        shapes = [f'NULL::{columns} AS "{name}"' for name, columns in (tables | joins).items()]
        shapes += [f'(SELECT f FROM {f}() AS f WHERE false) AS "{f}()"' for f in _CATALOG_FUNCTIONS]
        [(oids,)] = self.db.execute(_SCHEMA_OIDS).fetchall()
        macros = []
        for field in self.db.sql(f"SELECT {', '.join(shapes)}").to_arrow_table().schema:
            name, schema = field.name, pa.schema(field.type)
            register(
                self.db, _SOURCE.format(name), StoreTable(name, schema, self.scans, name in joins)
            )
            if name.endswith("()"):
                own = f" SELECT * REPLACE ({oids} AS schema_oid)" * ("schema_oid" in schema.names)
                macros.append(f"CREATE TEMP MACRO {name} AS TABLE {_scan(name)}{own}")
        _define(self.db, (f"CREATE VIEW {name} AS {_scan(name)}" for name in tables))
        self.db.execute(";".join(macros))

    def _connect(self) -> DuckDBPyConnection:
        """With everything but the tables and the archive's views."""
        setup = self._setup
        with suppress(OSError):
            Path(setup.spill_folder).parent.mkdir(exist_ok=True)
        db = connect(setup.capacity, setup.spill_folder)
        # A scan is checked both by its pattern and by the files that this matches.
        folders = (setup.archive_folder, glob.escape(setup.archive_folder))
        db.execute(
            _LOCK_DOWN.format(
                folders=", ".join(map(quote, folders)),
                database=setup.definitions.database,
            )
        )
        db.execute(";".join(setup.definitions.create_macros))
        _define(db, setup.definitions.create_views)
        return db

    def update(self, sizes: Mapping[str, int], archive_views: list[str] | None) -> None:
        """Before each query."""
        self.scans.sizes = sizes
        if archive_views is not None:
            changed = set(archive_views).difference(self._archive_views)
            self._archive_views = archive_views
            for db in filter(None, (self.db, self._empty)):
                _define(db, changed)

    @contextmanager
    def open(self, query: Checked) -> Iterator[DuckDBPyConnection]:
        """The connection to run it on."""
        self._place_joins(in_store=query.names_a_run)
        try:
            yield self._open_empty() if query.only_describes else self.db
        finally:
            self.scans.clear()

    def _place_joins(self, in_store: bool) -> None:
        """Chooses who joins the recent rows of traces to their run. The answer is the same.

        Here, less is sent for each row. But only the store can skip the rows of other runs.
        """
        if in_store == self._joins_in_store:
            return
        self._joins_in_store, definitions = in_store, self._setup.definitions
        if in_store:
            views = [f"CREATE VIEW {name} AS {_scan(name)}" for name in definitions.joins]
        else:
            views = [sql for sql in definitions.create_views if sql.split()[2] in definitions.joins]
        _define(self.db, views)

    def _open_empty(self) -> DuckDBPyConnection:
        """With real tables and no rows, for DESCRIBE. A scan has no NOT NULL and no defaults."""
        if self._empty is None:
            self._empty = self._connect()
            self._empty.execute(";".join(self._setup.definitions.create_tables))
            _define(self._empty, self._archive_views)
        return self._empty

    def close(self) -> None:
        for db in filter(None, (self.db, self._empty)):
            db.close()


def connect(capacity: Capacity, spill_folder: str) -> DuckDBPyConnection:
    """A DuckDB without a file, within one process's share of the capacity."""
    memory_mb = int(capacity.memory_mb / capacity.processes * _MANAGED_SHARE)
    threads = min(max(memory_mb // _THREAD_MB, 1), os.cpu_count() or 1)
    return duckdb.connect(
        config={
            "memory_limit": f"{memory_mb}MiB",
            # Given here, or DuckDB would first start several for each of the machine's cores.
            "threads": threads,
            "async_threads": threads,
            "temp_directory": spill_folder,
            "max_temp_directory_size": f"{capacity.disk_mb // capacity.processes}MiB",
        }
    )


def _scan(name: str) -> str:
    return f'FROM temp."{_SOURCE.format(name)}"'


def _define(db: DuckDBPyConnection, views: Iterable[str]) -> None:
    if statements := ";".join(map(_defer, views)):
        db.execute(statements)


def _defer(create_view: str) -> str:
    """Such a view is made at once and in any order, and opens no file until it is read."""
    name, _, query = create_view.removeprefix("CREATE VIEW ").partition(" AS ")
    return f"CREATE OR REPLACE VIEW {name} WITH (defer_binding) AS {query}"
