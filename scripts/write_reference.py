"""Writes the references and the cookbook in docs/ from the code, or checks them."""

import sys
import tempfile
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path

import typer.main

from stepwatch.cli.app import app
from stepwatch.settings import Settings
from stepwatch.store.database import Store
from stepwatch.web.cookbook import read_cookbook, read_spark_queries

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by `make generate`. Change the code, not this file. -->\n"

COLUMNS = """
    WITH relations AS (
        SELECT table_oid, comment FROM duckdb_tables()
        UNION ALL SELECT view_oid, comment FROM duckdb_views()
    )
    SELECT table_name, relations.comment, column_name, data_type, columns.comment
    FROM duckdb_columns() AS columns JOIN relations USING (table_oid)
    WHERE schema_name = 'main' AND NOT internal
    ORDER BY table_name, column_index"""
STEP = ["job", "run", "worker", "phase", "step", "step_id", "started_at"]


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    names = list(header)
    lines = [names, ["---"] * len(names), *rows]
    cells = ([str(cell).replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def commands() -> Iterator[str]:
    yield "# Commands\n"
    yield (
        "Results go to standard output, and progress and messages to standard error. The exit\n"
        "status is 0 when done, 1 on failure, and 2 for wrong usage.\n"
    )
    for name, command in typer.main.get_command(app).commands.items():
        rows = []
        for parameter in command.params:
            is_flag = parameter.opts[0].startswith("-")
            label = parameter.opts[0] if is_flag else parameter.name.upper()
            rows.append((f"`{label}`", parameter.help))
        yield f"## stepwatch {name}\n"
        yield f"{command.help}\n"
        yield table(("argument", "meaning"), rows)


def settings() -> Iterator[str]:
    yield "# Settings\n"
    yield (
        "A flag comes first, then the variable `STEPWATCH_` plus the name in capitals, then\n"
        "`stepwatch.toml` in the current folder (or the file that `STEPWATCH_CONFIG` names).\n"
    )
    rows = []
    for name, field in Settings.model_fields.items():
        unset = field.default_factory is not None or field.default in (None, ())
        rows.append((f"`{name}`", "" if unset else f"`{field.default}`", field.description))
    yield table(("name", "default", "meaning"), rows)


def tables() -> Iterator[str]:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Store(Path(folder))) as store,
        store.cursor() as db,
    ):
        columns = db.execute(COLUMNS).fetchall()

    def described(rows: list[tuple[str, ...]]) -> str:
        short = {"TIMESTAMP WITH TIME ZONE": "TIMESTAMPTZ"}
        lines = ((f"`{name}`", short.get(kind, kind), text) for *_, name, kind, text in rows)
        return table(("column", "type", "meaning"), lines)

    yield "# Tables\n"
    yield (
        "Times are UTC, units are in the columns' names, and what is unknown is NULL. The\n"
        "`internal` schema is private. *The step's columns* are these:\n"
    )
    yield described([row for row in columns if row[0] == "steps"][: len(STEP)])
    for (name, comment), group in groupby(columns, lambda row: row[:2]):
        rows = list(group)
        has_step = [row[2] for row in rows[: len(STEP)]] == STEP
        if comment is None:
            sys.exit(f"{name} has no description in comments.toml")
        yield f"## {name}\n"
        yield comment + (" It has the step's columns, and:\n" if has_step else "\n")
        yield described(rows[len(STEP) :] if has_step else rows)


def cookbook() -> Iterator[str]:
    yield "# Cookbook\n"
    yield (
        "Each query runs as it stands, through any of the ways in [SQL](sql.md). They cover all\n"
        "jobs: on a large store, add a condition on `job` and `run`. Under each query is the same\n"
        "one in Spark SQL, for [Spark](spark.md).\n"
    )
    spark_queries = read_spark_queries()
    for recipe in read_cookbook():
        yield f"## {recipe.title}\n"
        yield textwrap.fill(recipe.note, 100) + "\n"
        yield f"```sql\n{recipe.sql}\n```\n"
        yield "<details><summary>In Spark SQL</summary>\n"
        yield f"```sql\n{spark_queries[recipe.name]}\n```\n"
        yield "</details>\n"


def main() -> None:
    for page in (commands, settings, tables, cookbook):
        path, text = DOCS / f"{page.__name__}.md", "\n".join([NOTICE, *page()])
        if "--check" not in sys.argv:
            path.write_text(text, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != text:
            sys.exit(f"docs/{path.name} is out of date: run `make generate`")


if __name__ == "__main__":
    main()
