"""Refuses any text but one SELECT that reads the store's own tables."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from duckdb import DuckDBPyConnection

from stepwatch.errors import BadInputError

_QUERY_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "CTE_NODE", "RECURSIVE_CTE_NODE"}
_SCHEMAS = {"main", "internal", "information_schema", "pg_catalog"}
_TABLE_FUNCTIONS = {
    *("range", "generate_series", "unnest", "repeat", "json_each", "json_tree"),
    *("duckdb_tables", "duckdb_views", "duckdb_columns", "duckdb_schemas", "duckdb_functions"),
    *("duckdb_types", "duckdb_keywords", "pragma_table_info", "pragma_database_size"),
}
_PARSE = "SELECT json_serialize_sql(?::VARCHAR, skip_null := true)"
_FILE_LIKE = re.compile(r"[./\\*]")
_READ_ONLY = "only one SELECT statement can be run; the store is read-only"


@dataclass(frozen=True)
class Checked:
    params: set[str]
    # Whether it asks for columns, as DESCRIBE does, and for no table's rows.
    only_describes: bool
    # Whether it has a condition such as `run = 'a'`. This is only a hint of how to be quick.
    names_a_run: bool
    # In lower case, as its schema and its name. A schema that was not given is "main".
    tables: set[tuple[str, str]]


def check(db: DuckDBPyConnection, sql: str) -> Checked:
    """A statement's type is not enough: a SELECT can hold a COPY, or call `checkpoint()`."""
    if "\0" in sql or sql.encode(errors="replace").decode() != sql:
        raise BadInputError("the query holds a NUL or a character that is not valid Unicode")
    [(serialized,)] = db.execute(_PARSE, [sql]).fetchall()
    try:
        tree = json.loads(serialized)
    except RecursionError as error:
        raise BadInputError("the query is nested too deeply") from error
    if tree["error"] and tree["error_type"] == "parser":
        reason = " ".join(tree["error_message"].split())
        place = f" ({_name_place(sql, int(tree['position']))})" if "position" in tree else ""
        raise BadInputError(f"Parser Error: {reason}{place}")
    if not tree["error"] and not tree["statements"]:
        raise BadInputError("there is nothing to run: write a query")
    if tree["error"] or len(tree["statements"]) != 1:
        raise BadInputError(_READ_ONLY)
    tables = set()
    for node in _objects(tree):
        kind = node.get("type")
        if isinstance(kind, str) and kind.endswith("_NODE") and kind not in _QUERY_NODES:
            raise BadInputError(_READ_ONLY)
        if kind == "TABLE_FUNCTION":
            name = node["function"].get("function_name", "")
            if name.lower() not in _TABLE_FUNCTIONS:
                raise BadInputError(f"the table function {name} is not allowed")
        if kind in ("BASE_TABLE", "SHOW_REF"):
            _check_table(path := node["qualified_name"].get("path", []))
            schema, table = ["", "", *path][-2:]
            tables.add((schema.lower() or "main", table.lower()))
    [statement] = tree["statements"]
    return Checked(
        params={each["key"].lower() for each in statement["named_param_map"]},
        only_describes=_only_describes(statement),
        names_a_run=any(map(_names_a_run, _objects(statement))),
        tables=tables,
    )


def _name_place(sql: str, byte_offset: int) -> str:
    lines = sql.encode()[:byte_offset].decode(errors="ignore").split("\n")
    return f"line {len(lines)}, column {len(lines[-1]) + 1}"


def _names_a_run(node: dict[str, Any]) -> bool:
    if node.get("type") not in ("COMPARE_EQUAL", "COMPARE_IN"):
        return False
    sides = node.get("children") or [node["left"], node["right"]]
    columns = [side["column_names"][-1].lower() for side in sides if "column_names" in side]
    return columns in (["run"], ["step_id"], ["trace_id"])


def _only_describes(statement: dict[str, Any]) -> bool:
    sources = [
        node
        for node in _objects(statement, leaf=_describes)
        if node.get("type") in ("BASE_TABLE", "SHOW_REF", "TABLE_FUNCTION")
    ]
    return bool(sources) and all(map(_describes, sources))


def _describes(node: dict[str, Any]) -> bool:
    if node.get("type") == "TABLE_FUNCTION":
        return bool(node["function"]["function_name"].lower() == "pragma_table_info")
    return node.get("show_type") in ("DESCRIBE", "SHOW")


def _check_table(path: list[str]) -> None:
    # DuckDB reads a table that it does not know as a file, joining the parts with dots.
    if any(_FILE_LIKE.search(part) for part in path) or any(
        part and part.lower() not in _SCHEMAS for part in path[:-1]
    ):
        raise BadInputError(f"{'.'.join(path)} is not a table of the store; files cannot be read")


def _objects(
    tree: Any, leaf: Callable[[dict[str, Any]], bool] = lambda node: False
) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
            if not leaf(item):
                pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)
