"""The memory tags of the programs in known_tags.toml."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from stepwatch.importers.tables.options import SIZES
from stepwatch.importers.tables.units import BYTES, DECIMAL_BYTES
from stepwatch.wire.phase import parse_phase
from stepwatch.wire.v1.payload_pb2 import Phase

_UNIT_BYTES: dict[str, int] = BYTES | DECIMAL_BYTES
_BLOCK_BYTES = 2 << 20
# What a 32-bit float may be off by.
_PRECISION = 2.0**-23


class Source(NamedTuple):
    """What one tag's numbers are."""

    tag: str
    role: str
    unit_bytes: int
    allocator: str
    # None for the phase of the log's folder.
    phase: Phase | None = None


def find_known(tags: dict[str, float]) -> list[Source]:
    """`tags` has each tag of a file, with its last value."""
    sources: list[Source] = []
    for entry in _load_entries():
        if set(entry.get("beside", ())) <= tags.keys() and (unit := _find_unit(entry, tags)):
            taken = {(source.allocator, source.phase) for source in sources}
            sources += [s for s in _match(entry, tags, unit) if (s.allocator, s.phase) not in taken]
    return sources


def _match(entry: dict[str, Any], tags: dict[str, float], unit_bytes: int) -> list[Source]:
    phase = parse_phase(entry["phase"]) if "phase" in entry else None
    sources: dict[tuple[str, str], Source] = {}
    for role in SIZES:
        for tag in tags if role in entry else ():
            if found := re.fullmatch(entry[role], tag):
                allocator = entry.get("allocator", "cuda:0").format(*found.groups())
                sources.setdefault(
                    (allocator, role), Source(tag, role, unit_bytes, allocator, phase)
                )
    return list(sources.values())


def _find_unit(entry: dict[str, Any], tags: dict[str, float]) -> int | None:
    if "unit" in entry:
        return _UNIT_BYTES[entry["unit"].lower()]
    reserved = tags.get(entry["whole_blocks"], 0)
    sizes = [_UNIT_BYTES[unit.lower()] for unit in entry["units"]]
    fitting = [size for size in sizes if _is_whole(reserved * size / _BLOCK_BYTES)]
    return fitting[0] if len(fitting) == 1 else None


def _is_whole(blocks: float) -> bool:
    return 0 < blocks < 1 << 40 and abs(blocks - round(blocks)) <= blocks * _PRECISION


@cache
def _load_entries() -> list[dict[str, Any]]:
    text = files(__package__).joinpath("known_tags.toml").read_text(encoding="utf-8")
    entries: list[dict[str, Any]] = tomllib.loads(text)["series"]
    return entries
