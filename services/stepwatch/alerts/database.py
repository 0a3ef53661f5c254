"""The store as the rules see it: look-ups during a pass, and writes that wait for its end."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import pyarrow as pa


class Rows(Protocol):
    def fetchall(self) -> list[tuple[Any, ...]]: ...


class Relation(Protocol):
    def to_arrow_table(self) -> pa.Table: ...


class Database(Protocol):
    """One snapshot of the store. It is a DuckDB connection, or stands for one in another process.

    Read through it, and change only temporary tables. Any other change is a `Write`.
    """

    def execute(self, query: str, parameters: Any = None, /) -> Rows: ...

    def sql(self, query: str, /, *, params: Any = None) -> Relation: ...

    def register(self, name: str, table: pa.Table, /) -> object:
        """Lets later queries read the table under that name."""


class Write(NamedTuple):
    """Statements, and the tables that they read by name. A pass's writes commit together.

    They run on the pass's snapshot, so a DELETE spares the rows that were stored meanwhile.
    """

    sql: str
    tables: Mapping[str, pa.Table]
