"""A file's text, which can be read many times and is never held whole."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from stepwatch.errors import BadInputError
from stepwatch.importers.content import HEAD_BYTES, open_content

MAX_LINE_CHARACTERS = 1 << 22
_CHUNK_BYTES = 1 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NOT_ASCII = bytes(range(128, 256))
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# A crash pads a log with NULs, joined files keep their marks, and DOS ends a file with Ctrl-Z.
_PADDING = ("\0", "\ufeff", "\x1a")


class Text:
    """`path` must be a file that can be opened again. `head` is the start of its text."""

    def __init__(self, path: Path) -> None:
        # The slim client ships this folder without it.
        from charset_normalizer import from_bytes

        self._path = path
        with open_content(path) as content:
            # ASCII reads the same in UTF-8 and Windows-1252, so only a later stretch may tell.
            stretches = iter(lambda: content.read(HEAD_BYTES), b"")
            sample = next((each for each in stretches if not each.isascii()), content.head)
        if len(sample) == HEAD_BYTES:
            # Half a character at its end would rule out UTF-8.
            sample = sample.rstrip(_NOT_ASCII)
        fits = from_bytes(
            sample, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False
        )
        # Its own ranking takes a lone € in UTF-8 for three letters of Windows-1252.
        found = max(fits, key=lambda fit: fit.multi_byte_usage, default=None)
        self._encoding = found.encoding if found else "utf_8"
        self.head = _TERMINAL_CODE.sub("", next(self.chunks(), ""))

    def chunks(self) -> Iterator[str]:
        """Every kind of line end, and so every redraw of a progress bar, becomes a line feed."""
        decoder = codecs.getincrementaldecoder(self._encoding)("replace")
        line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        with open_content(self._path) as content:
            is_last = False
            while not is_last:
                chunk = content.read(_CHUNK_BYTES)
                is_last = len(chunk) < _CHUNK_BYTES
                text = decoder.decode(chunk, is_last)
                for padding in _PADDING:
                    text = text.replace(padding, "")
                if text := line_ends.decode(text, is_last):
                    yield text

    def lines(self) -> Iterator[str]:
        """Without colour codes. Each ends in a line feed, except perhaps the last."""
        rest, count = "", 0
        for chunk in self.chunks():
            whole, end, rest = (rest + chunk).rpartition("\n")
            count += whole.count("\n") + len(end)
            if len(rest) > MAX_LINE_CHARACTERS:
                limit = f"the limit of {MAX_LINE_CHARACTERS:,} characters"
                raise BadInputError(f"line {count + 1} is longer than {limit}")
            yield from io.StringIO(_TERMINAL_CODE.sub("", whole + end))
        if rest:
            yield _TERMINAL_CODE.sub("", rest)
