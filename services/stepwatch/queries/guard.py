"""Every query that a user writes goes through `start_query`, by `run_query` or as a stream.

It guards trusted colleagues against mistakes, and is no sandbox: one huge value can outlast the
time limit and outgrow the memory limit.
"""

import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.errors import BadInputError
from stepwatch.queries.rewind import rewind
from stepwatch.settings import Settings
from stepwatch.store.database import Store

_QUERY_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "CTE_NODE", "RECURSIVE_CTE_NODE"}
_SCHEMAS = {"main", "internal", "information_schema", "pg_catalog"}
_TABLE_FUNCTIONS = {
    *("range", "generate_series", "unnest", "repeat", "json_each", "json_tree"),
    *("duckdb_tables", "duckdb_views", "duckdb_columns", "duckdb_schemas", "duckdb_functions"),
    *("duckdb_types", "duckdb_keywords", "pragma_table_info", "pragma_database_size"),
}
_FILE_LIKE = re.compile(r"[./\\*]")
_READ_ONLY = "only one SELECT statement can be run; the store is read-only"


@dataclass(frozen=True)
class Limits:
    seconds: float
    rows: int
    # How long a stream waits for its reader. An open snapshot holds back checkpoints.
    idle_seconds: float = 300

    @classmethod
    def of(cls, settings: Settings) -> "Limits":
        return cls(settings.query_seconds, settings.query_rows)


@dataclass(frozen=True)
class Result:
    table: pa.Table
    truncated: bool


def run_query(
    store: Store, sql: str, params: Mapping[str, Any], limits: Limits, as_of: datetime | None = None
) -> Result:
    """Parameters are bound to `$name`. A refused, wrong or slow query raises `BadInputError`."""
    with (
        store.cursor() as db,
        guarded(db, limits.seconds),
        start_query(db, sql, params, min(limits.rows + 1, 65_536), as_of) as reader,
    ):
        return _fetch(reader, limits.rows)


def start_query(
    db: DuckDBPyConnection,
    sql: str,
    params: Mapping[str, Any],
    batch_rows: int,
    as_of: datetime | None = None,
) -> pa.RecordBatchReader:
    """Check the query and start it on one snapshot. Call this, and read, inside `guarded`."""
    _check(db, sql)
    if as_of is not None:
        rewind(db, as_of)
    db.execute("BEGIN TRANSACTION READ ONLY")
    return db.sql(sql, params=dict(params)).to_arrow_reader(batch_rows)


@contextmanager
def guarded(db: DuckDBPyConnection, seconds: float) -> Iterator[None]:
    """Stops the block after `seconds`, and turns the query's faults into `BadInputError`."""
    with _deadline(db, seconds) as expired:
        try:
            yield
        except (duckdb.FatalException, duckdb.ConnectionException):
            raise
        # An error that comes up while fetching arrives through Arrow, as one of its own.
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            if expired.is_set():
                raise BadInputError(
                    f"the query was stopped at the limit of {seconds:g} seconds"
                ) from error
            if isinstance(error, duckdb.InterruptException):
                raise
            raise BadInputError(" ".join(str(error).partition("\n\n")[0].split())) from error


def _fetch(reader: pa.RecordBatchReader, most: int) -> Result:
    batches = []
    count = 0
    for batch in reader:
        batches.append(batch)
        count += batch.num_rows
        if count > most:
            break
    return Result(pa.Table.from_batches(batches, reader.schema).slice(0, most), count > most)


@contextmanager
def _deadline(db: DuckDBPyConnection, seconds: float) -> Iterator[threading.Event]:
    done, expired = threading.Event(), threading.Event()

    def watch() -> None:
        # An interrupt that falls between two statements is lost, so keep sending them.
        pause = seconds
        while not done.wait(pause):
            expired.set()
            db.interrupt()
            pause = 0.05

    watcher = threading.Thread(target=watch, name="query-deadline", daemon=True)
    watcher.start()
    try:
        yield expired
    finally:
        done.set()
        watcher.join()


def _check(db: DuckDBPyConnection, sql: str) -> None:
    """A statement's type is not enough: a SELECT can hold a COPY, or call `checkpoint()`."""
    if "\0" in sql or sql.encode(errors="replace").decode() != sql:
        raise BadInputError("the query holds a NUL or a character that is not valid Unicode")
    [(serialized,)] = db.execute("SELECT json_serialize_sql(?::VARCHAR)", [sql]).fetchall()
    try:
        tree = json.loads(serialized)
    except RecursionError as error:
        raise BadInputError("the query is nested too deeply") from error
    if tree["error"] and tree["error_type"] == "parser":
        raise BadInputError(f"Parser Error: {' '.join(tree['error_message'].split())}")
    if tree["error"] or len(tree["statements"]) != 1:
        raise BadInputError(_READ_ONLY)
    for node in _objects(tree):
        kind = node.get("type")
        if isinstance(kind, str) and kind.endswith("_NODE") and kind not in _QUERY_NODES:
            raise BadInputError(_READ_ONLY)
        if kind == "TABLE_FUNCTION":
            name = node["function"].get("function_name", "")
            if name.lower() not in _TABLE_FUNCTIONS:
                raise BadInputError(f"the table function {name} is not allowed")
        if kind in ("BASE_TABLE", "SHOW_REF"):
            _check_table(node["qualified_name"].get("path", []))


def _check_table(path: list[str]) -> None:
    # DuckDB reads a table that it does not know as a file, joining the parts with dots.
    if any(_FILE_LIKE.search(part) for part in path) or any(
        part and part.lower() not in _SCHEMAS for part in path[:-1]
    ):
        raise BadInputError(f"{'.'.join(path)} is not a table of the store; files cannot be read")


def _objects(tree: Any) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)
