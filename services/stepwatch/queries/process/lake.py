"""A DuckDB without a file, in which the store's names stand for the lake's tables.

It is an empty store, so DESCRIBE and SHOW answer as a store does. For the length of one query, a
temporary view of the lake hides each table that the query names.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from duckdb import DuckDBPyConnection

from stepwatch.errors import BadInputError
from stepwatch.queries.messages import LakeSetup
from stepwatch.queries.process.check import Checked
from stepwatch.queries.process.lake_scans import LakeTable
from stepwatch.queries.process.mirror import connect
from stepwatch.queries.process.scans import register
from stepwatch.store.comments import apply_comments
from stepwatch.store.lake.place import Place
from stepwatch.store.migrate import migrate, read_migrations
from stepwatch.store.selection import PUBLIC_COLUMNS

# What deltalake and the Parquet reader take in each process, which DuckDB does not count.
_READER_MB = 128
# After the last, nothing can be set. With `common_subplan`, a query that reads a table twice would
# first copy all its rows into memory.
_LOCK_DOWN = """
    SET GLOBAL disabled_optimizers = 'common_subplan';
    SET GLOBAL TimeZone = 'UTC';
    SET GLOBAL python_enable_replacements = false;
    SET GLOBAL enable_external_access = false;
    SET GLOBAL lock_configuration = true"""
# Every shard holds a copy of each silence.
_ONE_COPY = {
    "silences": "QUALIFY row_number() OVER (PARTITION BY id ORDER BY created_at DESC, ends_at) = 1"
}


class LakeViews:
    def __init__(self, setup: LakeSetup) -> None:
        self._own_environment, self._location = dict(os.environ), setup.location
        capacity = setup.capacity
        left_mb = max(capacity.memory_mb - _READER_MB * capacity.processes, capacity.memory_mb // 2)
        self.db = connect(replace(capacity, memory_mb=left_mb), setup.spill_folder)
        migrate(self.db, read_migrations())
        apply_comments(self.db)
        self.db.execute(_LOCK_DOWN)
        self._columns: dict[str, dict[str, str]] = {}
        for table, column, kind in self.db.execute(PUBLIC_COLUMNS).fetchall():
            self._columns.setdefault(table, {})[column] = kind

    def update(self, setup: LakeSetup) -> None:
        """Before each query, since credentials are renewed."""
        if (environment := setup.environment | self._own_environment) != dict(os.environ):
            os.environ.clear()
            os.environ.update(environment)
        self._location = setup.location

    @contextmanager
    def open(self, query: Checked) -> Iterator[DuckDBPyConnection]:
        """Each table is read at the version that it has now."""
        for schema, name in query.tables:
            if schema == "internal":
                raise BadInputError(f"internal.{name} is not in the lake, which has public tables")
        names = [name for name in self._columns if ("main", name) in query.tables]
        place = Place(self._location)
        with ExitStack() as views:
            tables = []
            for name in [] if query.only_describes else names:
                with place.explained(f"read {name} in"):
                    delta = place.open_table(name)
                    if delta is None:
                        continue
                    tables.append(LakeTable(delta.to_pyarrow_dataset(), delta.count()))
                self._add_view(name, tables[-1], views)
            try:
                yield self.db
            except Exception:
                for failure in filter(None, (table.failure for table in tables)):
                    with place.explained("read"):
                        raise failure from None
                raise

    def _add_view(self, name: str, table: LakeTable, views: ExitStack) -> None:
        source = f"lake's {name}"
        register(self.db, source, table)
        views.callback(self.db.unregister, source)
        # An older release may have published fewer columns.
        values = ", ".join(
            f'"{column}"::{kind} AS "{column}"'
            if column in table.schema.names
            else f'NULL::{kind} AS "{column}"'
            for column, kind in self._columns[name].items()
        )
        rows = f'SELECT {values} FROM temp."{source}" {_ONE_COPY.get(name, "")}'
        self.db.execute(f'CREATE TEMP VIEW "{name}" AS {rows}')
        views.callback(self.db.execute, f'DROP VIEW temp.main."{name}"')
