"""Records from JSON Lines, a JSON list, or objects that follow one another."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from stepwatch.errors import BadInputError

# Comments and code fences come along when records are pasted from a page.
_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1e]+|(?://|#|```)[^\n]*)*")
_LINE_OF_TEXT = re.compile(r"^\[?\w", re.MULTILINE)
_NOT_PLAIN = re.compile(r"[\W_]+")
_HEAD_CHARACTERS = 1 << 20
MAX_RECORD_CHARACTERS = 1 << 24


def plain_name(name: str) -> str:
    """`Peak Bytes`, `peakBytes` and `peak_bytes` are one name."""
    return _NOT_PLAIN.sub("", name).lower()


def keyword(value: str) -> str:
    """A value from a fixed set, such as a phase, however it was typed."""
    return unicodedata.normalize("NFKC", value).strip().rstrip(".").lower()


def read_records(text: str | Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Each value, with the line on which it starts. Raises `BadInputError` at broken JSON.

    The text may come in chunks, of which only those with the current record are held.
    """
    chunks = iter([text] if isinstance(text, str) else text)
    decoder, buffer, is_whole = json.JSONDecoder(), "", False
    place, counted, line, in_list = 0, 0, 1, False
    while True:
        start, fault = _skip(buffer, place), None
        if start < len(buffer):
            if buffer[start] == ("]" if in_list else "["):
                in_list, place = not in_list, start + 1
                continue
            try:
                value, end = decoder.raw_decode(buffer, start)
            except (ValueError, RecursionError) as error:
                fault = error
            else:
                line, counted, place = line + buffer.count("\n", counted, start), start, end
                yield line, value
                continue
        line += buffer.count("\n", counted, place)
        buffer, place, counted = buffer[place:], 0, 0
        if is_whole or len(buffer) > MAX_RECORD_CHARACTERS:
            break
        chunk = next(chunks, None)
        buffer, is_whole = buffer + (chunk or ""), chunk is None
    if not is_whole and next(chunks, None) is not None:
        limit = f"the limit of {MAX_RECORD_CHARACTERS:,} characters"
        raise BadInputError(f"the JSON after line {line} is wrong, or has a record over {limit}")
    if isinstance(fault, json.JSONDecodeError):
        line += fault.doc.count("\n", len(fault.doc) - len(buffer), fault.pos)
        raise BadInputError(f"the JSON is cut short or wrong: {fault.msg}: line {line}") from fault
    if fault:
        raise BadInputError(f"the JSON is cut short or wrong: {fault}") from fault
    if in_list:
        raise BadInputError(f"the JSON is cut short or wrong: its list stops after line {line}")


def is_json(head: str) -> bool:
    """Whether it starts with objects. A log may open with a bracket, or with a few objects."""
    if _LINE_OF_TEXT.search(head):
        return False
    count = 0
    try:
        for _, record in islice(read_records(head), 2):
            if not isinstance(record, dict):
                return False
            count += 1
    except BadInputError:
        return False
    return count > 0


def first_names(text: str) -> set[str]:
    """The plain names in the first records, which tell one format from another. Never raises."""
    head = text[:_HEAD_CHARACTERS]
    names: set[str] = set()
    try:
        for _, record in islice(read_records(head), 1000):
            if isinstance(record, dict):
                names.update(record)
    except BadInputError:
        if not names:
            # A broken first record still shows its format, whose reader explains the fault.
            flat = re.match(r"\[?\s*\{[^{}\[\]]*", head[_skip(head, 0) :])
            names.update(re.findall(r"""["']([\w ]+)["']\s*:""", flat[0] if flat else ""))
    return set(map(plain_name, names))


def _skip(text: str, place: int) -> int:
    between = _BETWEEN.match(text, place)
    return between.end() if between else place
