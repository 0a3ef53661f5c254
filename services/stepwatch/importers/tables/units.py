"""Units of size and time, as headers, cells and flags spell them."""

import re
import unicodedata
from functools import lru_cache

from stepwatch.errors import BadInputError

# No library for units will do: each takes MB for 1000², which most loggers do not mean.
_POWERS = {prefix: power for power, prefix in enumerate("kmgt", start=1)}
BYTES: dict[str, int] = {
    **dict.fromkeys(["b", "byte", "bytes"], 1),
    **{p + end: 1024**power for p, power in _POWERS.items() for end in ("", "i", "ib")},
}
DECIMAL_BYTES: dict[str, int] = {f"{prefix}b": 1000**power for prefix, power in _POWERS.items()}
NANOS = {
    name: nanos
    for nanos, names in {
        1: "ns nanos nanosecond nanoseconds",
        10**3: "us \u03bcs micros microsecond microseconds",
        10**6: "ms msec millis millisecond milliseconds",
        10**9: "s sec secs second seconds",
        60 * 10**9: "min mins minute minutes",
        3600 * 10**9: "h hr hour hours",
    }.items()
    for name in names.split()
}
_LAST_WORD = re.compile(
    r"(.*?)(?:[\W_]+([^\W\d_]+|%)|(?<=[a-z])([KMGT]i?B|Bytes|Ms|Seconds))[\s)\]]*"
)


class UnitError(BadInputError):
    """The file does not say what a column counts, so the user has to."""


def is_unit(word: str) -> bool:
    word = unicodedata.normalize("NFKC", word).lower()
    return word in BYTES or word in DECIMAL_BYTES or word in NANOS or word == "%"


@lru_cache(maxsize=4096)
def split_unit(name: str) -> tuple[str, str]:
    """`memory.used [MiB]` gives `memory.used` and `MiB`. The unit is empty if there is none."""
    name = unicodedata.normalize("NFKC", name).strip()
    parts = _LAST_WORD.fullmatch(name[:200])
    unit = (parts[2] or parts[3]) if parts else ""
    # In a header, `min` is as often a minimum, and `m` or `t` could be anything.
    if parts and is_unit(unit) and unit.lower() not in ("min", *_POWERS):
        return parts[1], unit
    return name, ""


def bytes_in(unit: str, stated: str = "") -> int | None:
    """None if it is no unit of size. The unit that the user `stated` tells what `MB` means."""
    unit, stated = unit.lower(), stated.lower()
    if unit not in DECIMAL_BYTES:
        return BYTES.get(unit)
    if stated in DECIMAL_BYTES:
        return DECIMAL_BYTES[unit]
    if BYTES.get(stated, 1) > 1:
        return BYTES[unit[0]]
    binary = f"{unit[0].upper()}iB"
    raise UnitError(f"is in {unit.upper()}, which most loggers write for {binary}: say which it is")
