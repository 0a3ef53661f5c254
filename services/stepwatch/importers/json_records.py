"""Records from JSON Lines, a JSON list, or objects that follow one another."""

import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import Any

from stepwatch.errors import BadInputError

# Comments and code fences come along when records are pasted from a page.
_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1e]+|(?://|#|```)[^\n]*)*")
_NOT_PLAIN = re.compile(r"[\W_]+")
_HEAD_CHARACTERS = 1 << 20


def plain_name(name: str) -> str:
    """`Peak Bytes`, `peakBytes` and `peak_bytes` are one name."""
    return _NOT_PLAIN.sub("", name).lower()


def keyword(value: str) -> str:
    """A value from a fixed set, such as a phase, however it was typed."""
    return unicodedata.normalize("NFKC", value).strip().rstrip(".").lower()


def read_records(text: str) -> Iterator[tuple[int, Any]]:
    """Each value, with the line on which it starts. Raises `BadInputError` at broken JSON."""
    decoder = json.JSONDecoder()
    place, counted, line, in_list = 0, 0, 1, False
    while (place := _skip(text, place)) < len(text):
        if text[place] == ("]" if in_list else "["):
            in_list, place = not in_list, place + 1
            continue
        line, counted = line + text.count("\n", counted, place), place
        try:
            value, place = decoder.raw_decode(text, place)
        except (ValueError, RecursionError) as error:
            raise BadInputError(f"the JSON is cut short or wrong: {error}") from error
        yield line, value
    if in_list:
        raise BadInputError(f"the JSON is cut short or wrong: its list stops after line {line}")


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
