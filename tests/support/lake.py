"""A lake as an outside reader sees it, through deltalake's own engine."""

from collections import Counter
from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder


def read_lake(lake, table, shard=None):
    """Its rows without our own columns, each as the text of its values."""
    if not DeltaTable.is_deltatable(f"{lake}/{table}"):
        return Counter()
    query = QueryBuilder().register("t", DeltaTable(f"{lake}/{table}"))
    where = "" if shard is None else f"WHERE shard = {shard}"
    rows = pa.table(query.execute(f"SELECT * FROM t {where}").read_all())
    own = [name for name in rows.column_names if name != "shard" and not name.startswith("lake_")]
    return _count(rows.select(own))


def read_store(store, table):
    with store.cursor() as db:
        return _count(db.sql(f'FROM "{table}"').to_arrow_table())


def _count(rows):
    signed = [
        field.with_type(pa.decimal128(20, 0)) if field.type == pa.uint64() else field
        for field in rows.schema
    ]
    rows = rows.cast(pa.schema(signed)).select(sorted(rows.column_names))
    return Counter(map(repr, rows.to_pylist()))


def list_tables(store):
    with store.cursor() as db:
        return [name for (name,) in db.execute("SHOW TABLES").fetchall()]


def assert_equal(lake, store, shard=None):
    for table in list_tables(store):
        assert read_lake(lake, table, shard) == read_store(store, table), table


def list_versions(lake):
    return {log.parts[-2]: max(log.glob("*.json")).stem for log in Path(lake).glob("*/_delta_log")}
