"""The SQL editor, and its results as a table or as CSV."""

import re
import time
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.queries.guard import run_query
from stepwatch.store.render import plain_rows, to_json
from stepwatch.web.api.streaming import make_query_threads
from stepwatch.web.cookbook import read_cookbook
from stepwatch.web.dashboard.forms import Form
from stepwatch.web.dashboard.pages import Pages, link
from stepwatch.web.dashboard.sql import download
from stepwatch.wire.scope import OneShard

MOST_ROWS = 500
MOST_CELLS = 20_000
MOST_CHARACTERS = 300
# By default, nginx refuses an answer whose headers are over 4 KiB, and a redirect holds the link.
LONGEST_LINK = 3500
_PLACE = re.compile(r"^Parser Error: .*\(line (\d+), column (\d+)\)$")
_NEAR_CHARACTERS = 40

_SCHEMA = """
    WITH relations AS (
        SELECT database_name, schema_name, table_name, comment FROM duckdb_tables()
        UNION ALL
        SELECT database_name, schema_name, view_name, comment FROM duckdb_views() WHERE NOT internal
    )
    SELECT table_name AS name, relations.comment,
           list({'name': column_name, 'type': replace(data_type, 'TIMESTAMP WITH TIME ZONE',
                 'TIMESTAMPTZ'), 'comment': c.comment} ORDER BY column_index) AS columns
    FROM relations JOIN duckdb_columns() c USING (database_name, schema_name, table_name)
    WHERE database_name = current_database() AND schema_name = 'main'
    GROUP BY ALL ORDER BY name"""
_SHARD = "SELECT shard, shards FROM internal.shard WHERE shards > 1"


@dataclass(frozen=True)
class Shown:
    """As much of a result as a page holds. A cell is None for NULL."""

    names: list[str]
    numeric: list[bool]
    rows: list[list[str | None]]
    has_more_rows: bool
    has_cut_cells: bool
    elapsed_ms: float


@dataclass(frozen=True)
class Place:
    """Where a syntax error is, with the text on either side of it in its line."""

    line: int
    column: int
    before: str
    after: str


def add_routes(router: APIRouter, pages: Pages) -> None:
    # Only a migration changes the tables, and none runs while pages are served.
    tables: list[dict[str, Any]] = []
    in_thread = make_query_threads()

    def editor(sql: str, shown: Shown | None = None, error: Exception | None = None) -> Response:
        if not tables:
            tables[:] = pages.rows(_SCHEMA)
        return pages.render(
            "sql.html",
            200 if error is None else 400 if isinstance(error, BadInputError) else 503,
            q=sql,
            one_shard=next((OneShard(**row) for row in pages.rows(_SHARD)), None),
            shown=shown,
            error=error,
            place=error and _find_place(sql, error),
            most_csv_rows=download.MOST_ROWS,
            is_shareable=_fits_a_link(sql),
            most_characters=MOST_CHARACTERS,
            tables=tables,
            recipes=read_cookbook(),
        )

    @router.get("/sql")
    async def follow_link(request: Request, q: str = "", draft: str = "") -> Response:
        """Another site's page may fill in a query, but only the user may run it."""
        if draft and not (q := pages.drafts.find(draft) or ""):
            raise BadInputError("that query was too long for a link, and is no longer kept")
        if not q.strip():
            return await in_thread(lambda: editor(q))
        return await in_thread(lambda: editor(q) if request.state.is_foreign else show_result(q))

    def show_result(q: str) -> Response:
        try:
            shown = _run(pages, q)
        except (BadInputError, UnavailableError) as error:
            return editor(q, error=error)
        return editor(q, shown)

    @router.post("/sql")
    async def submit(form: Form) -> Response:
        """The editor always posts, since only here is it known whether the query fits a URL."""
        sql = typed_query(form)
        if sql.strip() and _fits_a_link(sql):
            return RedirectResponse(link("sql", q=sql), 303)
        return await in_thread(lambda: show_result(sql))

    @router.get("/sql.csv")
    async def download_linked(q: str = "") -> Response:
        return await in_thread(lambda: start_download(q))

    def start_download(q: str) -> Response:
        try:
            return download.download_csv(pages, q)
        except (BadInputError, UnavailableError) as error:
            return editor(q, error=error)

    @router.post("/sql.csv")
    async def download_posted(form: Form) -> Response:
        return await download_linked(typed_query(form))


def typed_query(form: dict[str, str]) -> str:
    # A browser sends each line break as CRLF, also inside a string literal.
    return form.get("q", "").replace("\r\n", "\n")


def link_to_query(pages: Pages, sql: str) -> str:
    return link("sql", q=sql) if _fits_a_link(sql) else link("sql", draft=pages.drafts.keep(sql))


def _find_place(sql: str, error: Exception) -> Place | None:
    if not (found := _PLACE.search(str(error))):
        return None
    line, column = int(found[1]), int(found[2])
    text = sql.split("\n")[line - 1]
    before, after = text[: column - 1], text[column - 1 :]
    return Place(line, column, before[-_NEAR_CHARACTERS:], after[:_NEAR_CHARACTERS])


def _fits_a_link(sql: str) -> bool:
    return len(link("sql", q=sql)) <= LONGEST_LINK


def _run(pages: Pages, sql: str) -> Shown:
    began = time.perf_counter()
    limits = replace(pages.limits, rows=min(pages.limits.rows, MOST_ROWS))
    result = run_query(pages.store, sql, {}, limits)
    elapsed_ms = (time.perf_counter() - began) * 1000
    table = result.table.slice(0, max(MOST_CELLS // result.table.num_columns, 1))
    texts = [[_as_text(value) for value in row] for row in plain_rows(table)]
    rows = [[text and _cut(text) for text in row] for row in texts]
    return Shown(
        names=[_cut(name) for name in table.column_names],
        numeric=[_is_numeric(kind) for kind in table.schema.types],
        rows=rows,
        has_more_rows=result.truncated or len(table) < len(result.table),
        has_cut_cells=rows != texts,
        elapsed_ms=elapsed_ms,
    )


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return to_json(value, ensure_ascii=False)


def _cut(text: str) -> str:
    return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}…"
