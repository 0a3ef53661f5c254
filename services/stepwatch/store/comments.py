"""Puts the descriptions in comments.toml on the public tables and their columns.

They are not in the migrations, so that a column that many tables share is described once, and so
that better wording needs no migration.
"""

import tomllib
from importlib import resources

from duckdb import DuckDBPyConnection

from stepwatch.store.archive.catalog import quote

_CURRENT = """
    SELECT 'TABLE', table_name, NULL, comment FROM duckdb_tables()
    WHERE schema_name = 'main' AND NOT internal AND NOT temporary
    UNION ALL
    SELECT 'VIEW', view_name, NULL, comment FROM duckdb_views()
    WHERE schema_name = 'main' AND NOT internal AND NOT temporary
    UNION ALL
    SELECT 'COLUMN', table_name, column_name, comment FROM duckdb_columns()
    WHERE schema_name = 'main' AND database_name = current_database() AND NOT internal"""


def apply_comments(db: DuckDBPyConnection) -> None:
    texts = tomllib.loads(resources.files(__package__).joinpath("comments.toml").read_text("utf-8"))
    statements = []
    for kind, table, column, current in db.execute(_CURRENT).fetchall():
        if column is None:
            target, wanted = f'"{table}"', texts["tables"].get(table)
        else:
            target = f'"{table}"."{column}"'
            wanted = texts.get(table, {}).get(column) or texts["shared"].get(column)
        if wanted is not None and wanted != current:
            statements.append(f"COMMENT ON {kind} {target} IS {quote(wanted)}")
    if statements:
        with db.cursor() as cursor:
            cursor.execute(";".join(["BEGIN", *statements, "COMMIT"]))
