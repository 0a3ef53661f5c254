"""Named Arrow tables: as bytes for another shard, and as a small database to query."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import duckdb
import pyarrow as pa

from stepwatch.reports.runs import Query

Tables = dict[str, pa.Table]

_SETTINGS = """
    SET TimeZone = 'UTC'; SET threads = 1; SET python_enable_replacements = false;
    SET temp_directory = ''; SET enable_external_access = false; CREATE SCHEMA internal;"""


def pack(tables: Tables) -> bytes:
    """One Arrow stream after another, each with its name in its schema."""
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd")
    for name, table in tables.items():
        named = table.replace_schema_metadata({"name": name})
        with pa.ipc.new_stream(sink, named.schema, options=options) as stream:
            stream.write_table(named)
    return bytes(sink.getvalue())


def unpack(data: bytes) -> Tables:
    """Raises `ValueError` for anything that `pack` did not write."""
    source, tables = pa.BufferReader(data), {}
    try:
        while source.tell() < len(data):
            table = pa.ipc.open_stream(source).read_all()
            tables[table.schema.metadata[b"name"].decode()] = table.replace_schema_metadata()
    except (pa.ArrowException, OSError, KeyError, TypeError) as error:
        raise ValueError("these are not a shard's tables") from error
    return tables


@contextmanager
def querying(tables: Tables, views: str = "") -> Iterator[Query]:
    """For SQL that is written in our source. `views` may define more names over the tables."""
    lock = threading.Lock()
    with duckdb.connect(":memory:") as db:
        for name, table in tables.items():
            db.register(name, table)
        db.execute(_SETTINGS + views)

        def query(sql: str, params: Mapping[str, Any]) -> pa.Table:
            with lock:
                return db.sql(sql, params=dict(params)).to_arrow_table()

        yield query
