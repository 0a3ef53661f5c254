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
    return db._submit(sql, dict(params) or None, "stream", batch_rows).arrow_reader()
