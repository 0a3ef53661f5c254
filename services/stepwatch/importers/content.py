"""A file's content, however it was saved."""

import codecs
import gzip
import re
import zlib
from contextlib import suppress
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
_CONTROL = re.compile("[\x01-\x08\x0e-\x19\x1c\x1d]")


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
    text = _decode(content, ["utf-8-sig"])
    return None if text is None or "\0" in text else text


def as_exported_text(content: bytes) -> str | None:
    """Also takes what spreadsheets and databases save: Windows-1252, bare UTF-16, NUL padding."""
    halves = (("utf-16-be", content[:16:2]), ("utf-16-le", content[1:16:2]))
    bare = [name for name, high_bytes in halves if not any(high_bytes)]
    text = _decode(content, [*bare, "utf-8-sig", "cp1252"])
    if text is None or _CONTROL.search(text, 0, 4096):
        return None
    # DOS tools end a file with Ctrl-Z, and joined files keep their marks.
    return text.replace("\0", "").replace("\ufeff", "").rstrip("\x1a")


def _decode(content: bytes, guesses: list[str]) -> str | None:
    """By its byte-order mark, or else by the first guess that fits. Lines end in a line feed."""
    marked = [name for mark, name in _MARKS if content.startswith(mark)]
    for encoding in marked[:1] or guesses:
        with suppress(UnicodeDecodeError):
            return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    return None
