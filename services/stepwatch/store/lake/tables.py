"""How the changes of each public table are found, and which columns place one of its rows."""

from dataclasses import dataclass

from duckdb import DuckDBPyConnection

from stepwatch.store.selection import PUBLIC_COLUMNS, Selection, table_queries

DELETED_RUN = "deleted run"
"""A source of every table that has runs."""

OF_TRACES = (
    *("node_stats", "node_memory", "node_allocations", "node_outputs", "node_references"),
    *("ops", "trace_devices"),
)
_OF_STEPS = ("steps", "step_memory", "metrics", "utilization", "operations", "debug_tensors")
_ROLLUPS = ("latency", "memory", "jobs", "metrics", "ops", "operations")

# The large tables, whose writers mark what they change: the marks' sources, and the time column.
# Any other table is compared with its digests at every pass, so a new one needs no entry.
_MARKED: dict[str, tuple[tuple[str, ...], str | None]] = {
    **{name: ((name,), "started_at") for name in _OF_STEPS},
    **dict.fromkeys(OF_TRACES, (("traces",), "started_at")),
    **{f"rollup_{name}": ((f"rollup_{name}",), "window_end") for name in _ROLLUPS},
    "memory_sites": (("memory_sites",), "reported_at"),
    "graph_nodes": (("graph_nodes",), None),
    "tracebacks": (("internal.calls",), None),
    "source_files": (("internal.files",), None),
    "op_sources": (("internal.op_stacks", "internal.files"), None),
}
_COMPARED_BY_TIME = {"dead_letters": "received_at"}


@dataclass(frozen=True)
class Table:
    """The rows that agree in `owner` and `time` are always replaced together."""

    name: str
    columns: dict[str, str]
    query: str
    """Its rows, in the lake's types. It ends with a WHERE clause."""
    sources: tuple[str, ...]
    """Empty for a table that is compared."""
    owner: tuple[str, ...]
    time: str | None


def read_tables(db: DuckDBPyConnection) -> list[Table]:
    rows = db.sql(PUBLIC_COLUMNS).to_arrow_table().to_pylist()
    tables = []
    for name, query in table_queries(rows, Selection(), ()).items():
        columns = {r["column_name"]: r["data_type"] for r in rows if r["table_name"] == name}
        sources, time = _MARKED.get(name, ((), _COMPARED_BY_TIME.get(name)))
        if time:
            owner = tuple(column for column in ("job", "run", "worker") if column in columns)
        else:
            # A silence's job and run are globs.
            owner = ("job", "run") if {"job", "run"} <= set(columns) and name != "silences" else ()
        tables.append(Table(name, columns, query, sources, owner, time))
    return tables
