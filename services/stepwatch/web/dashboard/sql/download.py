"""A query's result as a CSV file for a spreadsheet.

The file is finished before its first byte is sent, so a query that fails late can still say why.
"""

import codecs
import io
import re
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import IO, Any

import pyarrow as pa
from fastapi import Response

from stepwatch.errors import BadInputError, explain_os_errors
from stepwatch.queries.limits import too_slow
from stepwatch.queries.pool import wait_for_turn
from stepwatch.queries.stream import Stream
from stepwatch.store.render import plain_rows, write_csv
from stepwatch.web.api.streaming import ClosingResponse
from stepwatch.web.dashboard.pages import Pages

# With the heading, all that a sheet of Excel or LibreOffice holds.
MOST_ROWS = 1_048_575
MOST_MB = 256
_CHUNK_BYTES = 256 << 10
_ELSEWHERE = (
    "Filter it, look for a missing join condition, or use stepwatch sql --format csv, "
    "which has no such limit"
)
# Bounds the temporary files, and the time that is taken from ingest.
_TURNS = threading.Semaphore(2)

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_WORD = re.compile(r"[^\W\d]+")
# The words that may be part of a number, a date or a time.
_VALUE_WORD = re.compile(
    "[etz]|[ap]m?|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    "|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?",
    re.IGNORECASE,
)


def download_csv(pages: Pages, sql: str) -> Response:
    folder = pages.store.folder / "staging"
    with (
        wait_for_turn(_TURNS, pages.limits),
        explain_os_errors("write the download's temporary file"),
        ExitStack() as unfinished,
    ):
        folder.mkdir(exist_ok=True)
        file = unfinished.enter_context(tempfile.TemporaryFile(dir=folder))
        # Arrow is far quicker to write than text, so too large a result is refused at once.
        with tempfile.TemporaryFile(dir=folder) as result:
            _save_result(pages, sql, result)
            result.seek(0)
            _write_sheet(pa.ipc.open_stream(result), file)
        size = file.tell()
        file.seek(0)
        close = unfinished.pop_all().close
    response = ClosingResponse(iter(partial(file.read, _CHUNK_BYTES), b""), "text/csv", close)
    response.headers["Content-Length"] = str(size)
    response.headers["Content-Disposition"] = 'attachment; filename="stepwatch.csv"'
    response.headers["X-Content-Type-Options"] = "nosniff"
    return response


def _save_result(pages: Pages, sql: str, file: IO[bytes]) -> None:
    with (
        closing(Stream(pages.store, sql, {}, pages.limits)) as stream,
        pa.ipc.new_stream(file, stream.schema) as writer,
    ):
        rows, deadline = 0, time.monotonic() + pages.limits.seconds
        for batch in stream:
            if (rows := rows + batch.num_rows) > MOST_ROWS:
                raise BadInputError(
                    f"the result has more than the {MOST_ROWS:,} rows that a download and a "
                    f"spreadsheet hold. {_ELSEWHERE}"
                )
            if time.monotonic() > deadline:
                raise too_slow(pages.limits.seconds)
            writer.write_batch(batch)
            _check_size(file)


def _check_size(file: IO[bytes]) -> None:
    if file.tell() > MOST_MB << 20:
        raise BadInputError(f"the result is over a download's limit of {MOST_MB} MiB. {_ELSEWHERE}")


def _write_sheet(result: pa.RecordBatchReader, file: IO[bytes]) -> None:
    # Without the mark, Excel reads the file in the system's old code page.
    file.write(codecs.BOM_UTF8 + _encode([map(_keep_as_text, result.schema.names)]))
    # Dates and times are text by now too, but a spreadsheet should read those as what they are.
    texts = [n for n, kind in enumerate(result.schema.types) if not pa.types.is_temporal(kind)]
    for batch in result:
        # Names repeat from row to row.
        rows, keep_as_text = plain_rows(batch), cache(_keep_as_text)
        for row in rows:
            for n in texts:
                if isinstance(row[n], str):
                    row[n] = keep_as_text(row[n])
        file.write(_encode(rows))
        _check_size(file)


def _encode(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    write_csv(text, rows)
    return text.getvalue().encode()


def _keep_as_text(text: str) -> str:
    """Quotes what a spreadsheet would turn into another value, as it turns 007 into 7."""
    if text.strip().lower() in ("true", "false"):
        return f"'{text}"
    is_like_a_value = (
        all(_VALUE_WORD.fullmatch(word[0]) for word in _WORD.finditer(text))
        and any(map(str.isdigit, text))
        and not _PLAIN_INTEGER.fullmatch(text)
        and not text.startswith(("[", "{"))
    )
    return f"'{text}" if is_like_a_value else text
