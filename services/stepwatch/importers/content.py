"""A file's content, however it was saved."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from stepwatch.errors import BadInputError, explain_os_errors
from stepwatch.importers.errors import UnknownFormatError

MAX_FILE_BYTES = 1 << 30
# Enough to pass the facts about a large cluster, which a trace may put before its events.
HEAD_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 22
_GZIP = b"\x1f\x8b"


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Content:
    """A stream whose `head` can be looked at first. Every failure is a `BadInputError`."""

    def __init__(self, stream: Readable, path: Path) -> None:
        self._stream, self._path = stream, path
        with _explained():
            self.head = stream.read(HEAD_BYTES)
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
        with self.saved() as path:
            return read_whole(path)

    @contextmanager
    def saved(self) -> Iterator[Path]:
        """A file with this content, which can be read again. A pipe is copied to a temporary one.

        It reads to the end first, so content past the limit is refused before any is parsed.
        """
        if not self.head:
            raise UnknownFormatError("the file is empty")
        if self._path.is_file():
            for _ in self._chunks_to_limit():
                pass
            yield self._path
            return
        with ExitStack() as stack:
            with explain_os_errors("copy a pipe to a temporary file"):
                folder = stack.enter_context(TemporaryDirectory(prefix="stepwatch-"))
                with (path := Path(folder, "pipe")).open("wb") as copy:
                    copy.writelines(self._chunks_to_limit())
            yield path

    def _chunks_to_limit(self) -> Iterator[bytes]:
        size = 0
        while chunk := self.read(_CHUNK_BYTES):
            size += len(chunk)
            if size > MAX_FILE_BYTES:
                raise BadInputError(f"it holds more than the limit of {MAX_FILE_BYTES >> 30} GiB")
            yield chunk


def read_whole(saved: Path) -> bytes:
    """The content of a file that `Content.saved` gave."""
    with open_content(saved) as content:
        return content.read(MAX_FILE_BYTES)


@contextmanager
def open_content(path: Path) -> Iterator[Content]:
    """Unzipped if it is gzip. It is read once and in order, so a pipe will do."""
    with ExitStack() as stack:
        with _explained():
            file = stack.enter_context(path.open("rb"))
            is_zipped = file.peek(2).startswith(_GZIP)
        yield Content(gzip.GzipFile(fileobj=file) if is_zipped else file, path)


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
    """None if it is not text in UTF-8, 16 or 32. Windows tools write all three."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")
