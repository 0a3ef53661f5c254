"""The tables that hold, once, what the rows of every trace repeat."""

from typing import NamedTuple

from duckdb import DuckDBPyConnection


class Kinds(NamedTuple):
    """`table` has the values, and `column` of the table `rows` has their `kind`."""

    table: str
    rows: str
    column: str = "kind"


KINDS = (
    Kinds("internal.name_kinds", "internal.nodes", "name_kind"),
    Kinds("internal.size_kinds", "internal.nodes", "size_kind"),
    Kinds("internal.memory_kinds", "internal.node_memory"),
    Kinds("internal.allocation_kinds", "internal.node_allocations"),
    Kinds("internal.output_kinds", "internal.node_outputs"),
)


def forget_unused(db: DuckDBPyConnection) -> None:
    """The caller took `Store.kinds_lock` before its transaction. The archive needs no kinds."""
    for table, rows, column in KINDS:
        db.execute(f"DELETE FROM {table} WHERE kind NOT IN (SELECT DISTINCT {column} FROM {rows})")
