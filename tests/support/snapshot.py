"""What a store says, in a form that compares equal when its contents do."""

import json

from stepwatch.queries.guard import Limits, run_query
from stepwatch.store.render import plain_rows
from stepwatch.web.cookbook import read_cookbook

_PUBLIC = """
    SELECT DISTINCT table_name FROM duckdb_columns()
    WHERE schema_name = 'main' AND database_name = current_database() AND NOT internal"""


def _ask(store, sql):
    table = run_query(store, sql, {}, Limits(60, 10**7)).table
    return str(table.schema), [_steady(row) for row in table.to_pylist()]


def _steady(row):
    """A sum of floats depends on their order in the last digits, and NaN equals nothing."""
    return repr([f"{v:.11g}" if isinstance(v, float) else v for v in row.values()])


def read_everything(store):
    with store.cursor() as db:
        names = [name for (name,) in db.execute(_PUBLIC).fetchall()]
    answers = {name: _ask(store, f"FROM {name}") for name in names}
    return {name: (schema, sorted(rows)) for name, (schema, rows) in answers.items()}


def read_as_text(store, like=None):
    """Every public table's column names and rows, or only the columns that `like` has."""
    with store.cursor() as db:
        names = like or [name for (name,) in db.execute(_PUBLIC).fetchall()]
    tables = {}
    for name in names:
        table = run_query(store, f"FROM {name}", {}, Limits(60, 10**7)).table
        table = table.select(like[name]["columns"]) if like else table
        rows = sorted(map(json.dumps, plain_rows(table)))
        tables[name] = {"columns": table.column_names, "rows": rows}
    return tables


def answer_cookbook(store):
    return [_ask(store, recipe.sql) for recipe in read_cookbook()]
