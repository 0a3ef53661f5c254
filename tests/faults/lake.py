"""The lake as an outside reader sees it, and its comparison with the stores.

Both sides are copied into one DuckDB: the lake under the tables' own names, so that the ledger
can check it like a store, and the stores under the schema `stores`.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, QueryBuilder
from deltalake.exceptions import TableNotFoundError

from stepwatch.alert_settings import OWN_JOB
from stepwatch.wire.shards import find_shard
from tests.faults.ledger import MismatchError, compare

BUCKET = "lakes"
# A silence is a pattern, and is on every shard.
_NOT_OF_A_JOB = {"silences", "dead_letters", "gaps"}


class Lake:
    """Reads past the proxy, and with none of Stepwatch's code."""

    def __init__(self, s3):
        self.url, self._s3 = s3.new_lake(), s3
        self.options = s3.environment

    def read_object(self, key):
        try:
            return self._s3.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()
        except self._s3.client.exceptions.NoSuchKey:
            return None

    def list_jobs(self, files):
        tables = (pq.read_table(pa.py_buffer(self.read_object(file))) for file in files)
        return {job for table in tables for job in table["job"].to_pylist()}

    def is_published(self, shard, moment):
        """Whether the shard claims that all it held at that moment is here."""
        folder = self.url.removeprefix(f"s3://{BUCKET}/")
        status = self.read_object(f"{folder}/status/shard-{shard}.json")
        claim = status and json.loads(status)["published_at"]
        return bool(claim) and datetime.fromisoformat(claim) > moment

    def open(self, table):
        return DeltaTable(f"{self.url}/{table}", storage_options=self.options)

    def read_tables(self, tables):
        with ThreadPoolExecutor(4) as pool:
            return dict(zip(tables, pool.map(self.read, tables), strict=True))

    def read(self, table):
        """None if it is missing, as a table with no rows may be."""
        try:
            query = QueryBuilder().register("t", self.open(table))
        except TableNotFoundError:
            return None
        return pa.table(query.execute("SELECT * FROM t").read_all())


class Copies:
    def __init__(self, tables):
        self.tables = tables
        self._db = duckdb.connect()
        self._db.execute("CREATE SCHEMA stores; SET TimeZone = 'UTC'")

    def query(self, sql):
        return self._db.execute(sql).fetchall()

    def copy_stores(self, read, shards):
        """`read` gives one shard's table. Returns whether a row has changed since the last copy."""
        before = self._sum_up_stores()

        def read_all(shard):
            return {table: read(shard, table) for table in self.tables}

        with ThreadPoolExecutor(shards) as pool:
            stores = list(pool.map(read_all, range(shards)))
        for table in self.tables:
            parts = [
                store[table].append_column("shard", pa.repeat(shard, len(store[table])))
                for shard, store in enumerate(stores)
            ]
            self._put(f"stores.{table}", pa.concat_tables(parts))
        return self._sum_up_stores() != before

    def _sum_up_stores(self):
        copied = self.query("SELECT table_name FROM duckdb_tables() WHERE schema_name = 'stores'")
        return {t: self.query(f"SELECT sum(hash(t)) FROM stores.{t} AS t") for (t,) in copied}

    def copy_lake(self, tables):
        for table, rows in tables.items():
            if rows is None:
                self.query(f"CREATE OR REPLACE TABLE {table} AS FROM stores.{table} LIMIT 0")
            else:
                kept = [name for name in rows.column_names if not name.startswith("lake_")]
                self._put(table, rows.select(kept))

    def _put(self, table, rows):
        self._db.register("incoming", rows)
        self.query(f"CREATE OR REPLACE TABLE {table} AS FROM incoming")
        self._db.unregister("incoming")

    def check_equal(self):
        """Every column of every row, as often as the stores have it, and under its own shard."""
        for table in self.tables:
            names = self._db.table(f"stores.{table}").columns
            compare(f"columns of the lake's {table}", self._db.table(table).columns, names)
            columns = ", ".join(f'"{name}"' for name in names)
            stored, published = (f"SELECT {columns} FROM {s}.{table}" for s in ("stores", "main"))
            for verdict, rows in (
                ("lost", f"{stored} EXCEPT ALL {published}"),
                ("extra", f"{published} EXCEPT ALL {stored}"),
            ):
                if found := self.query(f"SELECT left(t::VARCHAR, 600) FROM ({rows}) AS t"):
                    raise MismatchError(
                        f"the lake's {table}: {len(found)} {verdict}, such as {found[:3]}"
                    )

    def check_placement(self, shards):
        for table in set(self.tables) - _NOT_OF_A_JOB:
            # Each shard has its own alerts about itself.
            of_users = f"job NOT IN ('', '{OWN_JOB}')"
            places = self.query(f"SELECT DISTINCT job, shard FROM stores.{table} WHERE {of_users}")
            right = {(job, find_shard(job, shards)) for job, _ in places}
            compare(f"shards of the jobs in {table}", places, right)

    def count_rows(self):
        return {table: self.query(f"SELECT count(*) FROM {table}")[0][0] for table in self.tables}

    def close(self):
        self._db.close()
