"""Chrome's trace JSON, read one event at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from decimal import Context, Decimal
from typing import Any

from stepwatch.errors import BadInputError
from stepwatch.importers.content import Readable

MAX_VALUE_CHARS = 1 << 26
_CHUNK_BYTES = 1 << 16
# More than any number or word, so a value that ends this far from the buffer's end is whole.
_MARGIN_CHARS = 64
_MAX_REPAIRS = 64
_MAX_MICROS = 9 * 10**15
# The program that we run in may have lowered the precision of the shared context.
_EXACT = Context(prec=40)
_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_STRING_START = re.compile(r'"\s*:\s*"')
_STRING_END = re.compile(r'"(?=\s*(?:,\s*"[^"\\\n]*"\s*:|\}\s*(?:[,\]}]|\Z)))')
_PAST_THE_STRING = re.compile(r'\n|"(?:ph|cat|name|pid|tid|ts|dur|args)"\s*:')
_CUT_TOKEN = re.compile(r"[\w.+\\-]*\s*")
_TRACE_END = re.compile(r"\}\s*\]\s*(?:\}\s*)?\Z")
_OBJECT_START = re.compile(r'\s*\{.*?"traceEvents"\s*:', re.DOTALL)
_LIST_START = re.compile(r'\s*\[\s*\{.{0,65536}?"ph"\s*:\s*"[A-Za-z]"', re.DOTALL)
_WRONG_KIND = "it is not a Chrome trace: a list of events, or an object with traceEvents"


def is_chrome_trace(head: bytes) -> bool:
    text = head.decode(json.detect_encoding(head), "replace")
    return bool(_OBJECT_START.match(text) or _LIST_START.match(text))


def event_args(event: dict[str, Any]) -> dict[str, Any]:
    args = event.get("args")
    return args if isinstance(args, dict) else {}


def event_nanos(event: dict[str, Any], key: str) -> int:
    nanos = to_nanos(event.get(key))
    if nanos is None:
        name = str(event.get("name"))[:80]
        raise BadInputError(f"the {key} of the event {name!r} is missing or is not a time")
    return nanos


def to_nanos(micros: object) -> int | None:
    """An event's `ts` or `dur`, exactly. None if it is not a number or is out of range."""
    if type(micros) is int:
        return micros * 1000 if abs(micros) < _MAX_MICROS else None
    if isinstance(micros, str) and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", micros):
        micros = Decimal(micros)
    if isinstance(micros, Decimal) and -_MAX_MICROS < micros < _MAX_MICROS:
        return round(micros.scaleb(3, _EXACT))
    return None


class ChromeTrace:
    """Numbers with a fraction come as `Decimal`. `header` is whole once `events()` has ended."""

    def __init__(self, file: Readable) -> None:
        self.header: dict[str, Any] = {}
        self._file = file
        self._decoder: codecs.IncrementalDecoder | None = None
        self._text, self._at, self._ended = "", 0, False
        self._lines_before = 0

    def events(self) -> Iterator[dict[str, Any]]:
        """Call it once. It can raise `BadInputError` after it has given some events."""
        if not self._peek():
            raise BadInputError("the file is empty")
        if self._take("["):
            yield from self._list(may_stay_open=True)
        elif self._take("{"):
            yield from self._object()
        else:
            raise BadInputError(_WRONG_KIND)
        if self._peek():
            raise self._wrong("more follows the end of the trace", self._at)

    def _object(self) -> Iterator[dict[str, Any]]:
        has_events = False
        while not self._take("}"):
            if self._peek() != '"':
                raise self._expected("a key")
            key = self._value("a key")
            if not self._take(":"):
                raise self._expected("a colon")
            if key == "traceEvents" and self._take("["):
                has_events = True
                yield from self._list(may_stay_open=False)
            else:
                self.header[key] = self._value(f"the value of {key[:40]!r}")
            if not self._take(",") and self._peek() != "}":
                raise self._expected("a comma")
        if not has_events:
            raise BadInputError(_WRONG_KIND)

    def _list(self, may_stay_open: bool) -> Iterator[dict[str, Any]]:
        while (first := self._peek()) == "{":
            yield self._value("an event")
            if not self._take(",") and self._peek() not in ("]", ""):
                raise self._expected("a comma")
        if not self._take("]") and (first or not may_stay_open):
            raise self._expected("an event")

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if self._ended:
                return ""
            self._read()
        self._at = found.start()
        return found[0]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _value(self, what: str) -> Any:
        self._peek()
        repairs = 0
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                # A repair needs to see the rest of the string.
                if not self._ended and (is_open or len(self._text) - error.pos < _CHUNK_BYTES):
                    self._read()
                elif self._is_cut(error.pos, is_open):
                    # Repairing a string that was only cut would pass off half an event as whole.
                    raise BadInputError(f"it is cut short in the middle of {what}") from error
                elif repairs < _MAX_REPAIRS and self._repair(error.pos):
                    repairs += 1
                else:
                    raise self._wrong(error.msg.removesuffix(" at"), error.pos) from error
            except RecursionError as error:
                raise self._wrong(f"{what} is nested too deeply", self._at) from error
            except (ValueError, ArithmeticError) as error:
                raise self._wrong(f"{what} holds a number too large to read", self._at) from error
            else:
                if self._ended or len(self._text) - end > _MARGIN_CHARS:
                    self._at = end
                    return value
                self._read()

    def _is_cut(self, fault: int, in_string: bool) -> bool:
        if in_string:
            # A last name that ends in a backslash also leaves its string open.
            return not _TRACE_END.search(self._text, fault)
        return _CUT_TOKEN.fullmatch(self._text, fault) is not None

    def _repair(self, fault: int) -> bool:
        """Escape the string at the fault, which Kineto may have written just as it was given."""
        text = self._text
        starts = [found.end() for found in _STRING_START.finditer(text, self._at, fault + 1)]
        if not starts and text[self._at : self._at + 1] != '"':
            return False
        start = starts[-1] if starts else self._at + 1
        end = _STRING_END.search(text, start)
        if end is None or _PAST_THE_STRING.search(raw := text[start : end.start()]):
            return False
        try:
            _DECODER.decode(f'"{raw}"')
        except json.JSONDecodeError:
            self._text = text[: start - 1] + json.dumps(raw) + text[end.end() :]
            return True
        return False

    def _read(self) -> None:
        kept = self._text[self._at :]
        if len(kept) > MAX_VALUE_CHARS:
            raise self._wrong(f"one value is over {MAX_VALUE_CHARS >> 20} MiB long", self._at)
        # Doubling keeps a long value from being parsed once for every chunk.
        chunk = self._file.read(max(_CHUNK_BYTES, len(kept)))
        if self._decoder is None:
            while len(chunk) < 4 and (more := self._file.read(4)):
                chunk += more
            self._decoder = codecs.getincrementaldecoder(json.detect_encoding(chunk))("replace")
        self._lines_before += self._text.count("\n", 0, self._at)
        self._ended = not chunk
        self._text, self._at = kept + self._decoder.decode(chunk, self._ended), 0

    def _expected(self, what: str) -> BadInputError:
        if not self._peek():
            return BadInputError("it is cut short before the end of the trace")
        return self._wrong(f"expected {what}", self._at)

    def _wrong(self, cause: str, place: int) -> BadInputError:
        line = self._lines_before + self._text.count("\n", 0, place) + 1
        return BadInputError(f"its trace JSON is wrong on line {line}: {cause}")
