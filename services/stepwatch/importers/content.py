"""A file's content, however it was saved."""

import codecs
import gzip
import zlib
from pathlib import Path

from stepwatch.errors import BadInputError

MAX_FILE_BYTES = 1 << 30
_GZIP = b"\x1f\x8b"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_content(path: Path) -> bytes:
    """The bytes, unzipped if they are gzip."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            chunks, size = [], 0
            while size <= MAX_FILE_BYTES and (chunk := stream.read(1 << 22)):
                chunks.append(chunk)
                size += len(chunk)
    except EOFError as error:
        raise BadInputError("the gzip data is cut short") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadInputError(f"the gzip data is damaged: {error}") from error
    except OSError as error:
        raise BadInputError(error.strerror or str(error)) from error
    if size > MAX_FILE_BYTES:
        raise BadInputError(f"it holds more than the limit of {MAX_FILE_BYTES >> 30} GiB")
    if size == 0:
        raise BadInputError("the file is empty")
    return b"".join(chunks)


def as_text(content: bytes) -> str | None:
    """None if it is not text. Windows tools write byte-order marks, and PowerShell UTF-16."""
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")
