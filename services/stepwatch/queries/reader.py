"""Starts a query whose rows are read as Arrow."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection


def open_reader(
    db: DuckDBPyConnection, sql: str, params: Mapping[str, Any], batch_rows: int
) -> pa.RecordBatchReader:
    """As `db.sql(...).to_arrow_reader(...)`, by the private call that this comes down to.

    The public way binds the query twice, which is a third of the time of a small one.
    """
    return _submit(db, sql, params, batch_rows).arrow_reader()


def open_typed_reader(
    db: DuckDBPyConnection, sql: str, params: Mapping[str, Any], batch_rows: int
) -> tuple[pa.RecordBatchReader, list[Any]]:
    """With DuckDB's types of the columns, some of which Arrow does not tell apart."""
    result = _submit(db, sql, params, batch_rows)
    kinds = [kind for _, kind, *_ in result.description]
    return result.arrow_reader(), kinds


def _submit(db: DuckDBPyConnection, sql: str, params: Mapping[str, Any], batch_rows: int) -> Any:
    return db._submit(sql, dict(params) or None, "stream", batch_rows)
