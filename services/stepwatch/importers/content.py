"""A file's content, however it was saved."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from stepwatch.errors import BadInputError
from stepwatch.importers.errors import UnknownFormatError

MAX_FILE_BYTES = 1 << 30
# Enough to pass the facts about a large cluster, which a trace may put before its events.
_HEAD_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 22
_GZIP = b"\x1f\x8b"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile("[\x01-\x08\x0e-\x19\x1c\x1d]")


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Content:
    """A stream whose `head` can be looked at first. Every failure is a `BadInputError`."""

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        with _explained():
            self.head = stream.read(_HEAD_BYTES)
        self._given = 0

    def read(self, size: int, /) -> bytes:
        """Fewer bytes only at the end. A size that a file claims is never allocated up front."""
        chunks = [self.head[self._given : self._given + size]]
        self._given += len(chunks[0])
        size -= len(chunks[0])
        with _explained():
            while size and (chunk := self._stream.read(min(size, _CHUNK_BYTES))):
                chunks.append(chunk)
                size -= len(chunk)
        return b"".join(chunks)

    def whole(self) -> bytes:
        content = self.read(MAX_FILE_BYTES)
        if self.read(1):
            raise BadInputError(f"it holds more than the limit of {MAX_FILE_BYTES >> 30} GiB")
        if not content:
            raise UnknownFormatError("the file is empty")
        return content


@contextmanager
def open_content(path: Path) -> Iterator[Content]:
    """Unzipped if it is gzip. It is read once and in order, so a pipe will do."""
    with ExitStack() as stack:
        with _explained():
            file = stack.enter_context(path.open("rb"))
            is_zipped = file.peek(2).startswith(_GZIP)
        yield Content(gzip.GzipFile(fileobj=file) if is_zipped else file)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        raise BadInputError("the gzip data is cut short") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadInputError(f"the gzip data is damaged: {error}") from error
    except OSError as error:
        raise BadInputError(error.strerror or str(error)) from error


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
