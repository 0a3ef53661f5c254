"""The SQL editor, and its results as a table or as CSV."""

import codecs
import io
import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.queries.guard import run_query
from stepwatch.queries.stream import Stream
from stepwatch.store.render import plain_rows, write_csv
from stepwatch.web.api.streaming import ClosingResponse, make_query_threads
from stepwatch.web.cookbook import read_cookbook
from stepwatch.web.dashboard.forms import Form
from stepwatch.web.dashboard.pages import Pages, link

MOST_ROWS = 500
MOST_CELLS = 20_000
MOST_CHARACTERS = 300
# Proxies commonly refuse a request line of 8 KiB, and the next request repeats it as its referrer.
LONGEST_LINK = 4000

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


@dataclass(frozen=True)
class Shown:
    """As much of a result as a page holds. A cell is None for NULL."""

    names: list[str]
    numeric: list[bool]
    rows: list[list[str | None]]
    has_more_rows: bool
    has_cut_cells: bool
    elapsed_ms: float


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
            shown=shown,
            error=error,
            is_shareable=_fits_a_link(sql),
            most_characters=MOST_CHARACTERS,
            tables=tables,
            recipes=read_cookbook(),
        )

    @router.get("/sql")
    async def follow_link(request: Request, q: str = "") -> Response:
        """Another site's page may fill in a query, but only the user may run it."""
        return await in_thread(lambda: editor(q) if request.state.is_foreign else show_result(q))

    def show_result(q: str) -> Response:
        try:
            shown = _run(pages, q) if q.strip() else None
        except (BadInputError, UnavailableError) as error:
            return editor(q, error=error)
        return editor(q, shown)

    @router.post("/sql")
    async def submit(form: Form) -> Response:
        """The editor always posts, since only here is it known whether the query fits a URL."""
        sql = _typed_query(form)
        if _fits_a_link(sql):
            return RedirectResponse(link("sql", q=sql), 303)
        return await in_thread(lambda: show_result(sql))

    @router.get("/sql.csv")
    async def download(q: str = "") -> Response:
        return await in_thread(lambda: start_download(q))

    def start_download(q: str) -> Response:
        try:
            return _stream_csv(pages, q)
        except (BadInputError, UnavailableError) as error:
            return editor(q, error=error)

    @router.post("/sql.csv")
    async def download_posted(form: Form) -> Response:
        return await download(_typed_query(form))


def _typed_query(form: dict[str, str]) -> str:
    # A browser sends each line break as CRLF, also inside a string literal.
    return form.get("q", "").replace("\r\n", "\n")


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
    return json.dumps(value, ensure_ascii=False)


def _cut(text: str) -> str:
    return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}…"


def _stream_csv(pages: Pages, sql: str) -> Response:
    """An early failure raises. A later one breaks the connection, so no cut file looks whole."""
    stream = Stream(pages.store, sql, {}, pages.limits)
    try:
        chunks = _encode(chain([[stream.schema.names]], map(plain_rows, stream)))
        # Without the mark, Excel reads the file in the system's old code page.
        first = codecs.BOM_UTF8 + b"".join(islice(chunks, 2))
    except BaseException:
        stream.close()
        raise
    response = ClosingResponse(chain([first], chunks), "text/csv", stream.close)
    response.headers["Content-Disposition"] = 'attachment; filename="stepwatch.csv"'
    response.headers["X-Content-Type-Options"] = "nosniff"
    return response


def _encode(batches: Iterable[list[list[Any]]]) -> Iterator[bytes]:
    for rows in batches:
        text = io.StringIO()
        write_csv(text, rows)
        yield text.getvalue().encode()
