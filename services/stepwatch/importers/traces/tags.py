"""Which of a TensorBoard log's scalars are memory: by flags, by their writer or by name."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from stepwatch.errors import BadInputError
from stepwatch.importers.errors import UnclearTagsError
from stepwatch.importers.tables.advice import column_flags, command
from stepwatch.importers.tables.columns import Column, find_layout, find_place
from stepwatch.importers.tables.options import DURATIONS, MEMORY, SIZES, Choice, TableLabels
from stepwatch.importers.tables.units import BYTES, DECIMAL_BYTES, UnitError, bytes_in, split_unit
from stepwatch.importers.traces.known_tags import Source, find_known
from stepwatch.importers.traces.placement import Placement
from stepwatch.wire.envelope import check_name
from stepwatch.wire.phase import parse_phase
from stepwatch.wire.v1.payload_pb2 import Phase

_LIKE_MEMORY = re.compile(r"mem(?!b)|(?<![a-z])(?:rss|v?ram|heap)(?![a-z])|alloc|bytes", re.I)
_NOT_USED_MEMORY = re.compile(
    r"%|percent|pct|util|ratio|frac|clock|temp|free|avail|count|num_|retr|delta|loss|time", re.I
)
_ON_GPU = re.compile(r"gpu|cuda|vram|alloc|reserved", re.I)
_GPU_NUMBER = re.compile(r"(?:gpu|cuda)[\W_]?([0-9]{1,4})(?![0-9])", re.I)
# Groups that say nothing of whose memory it is, so that the rest of the tag is like a header.
_GROUP = re.compile(
    r"(?:train(?:ing)?|val(?:idation)?|eval|test|sys(?:tem)?|mem(?:ory)?|perf(?:ormance)?"
    r"|stats|metrics|resources?|monitor(?:ing)?|charts|debug|misc)/",
    re.I,
)
_TAGS_SHOWN = 12


@lru_cache(maxsize=4096)
def may_be_memory(tag: str) -> bool:
    return bool(_LIKE_MEMORY.search(tag)) and not _NOT_USED_MEMORY.search(tag)


def choose_sources(tags: dict[str, float], place: Placement) -> list[Source]:
    """`tags` has each tag with its last value.

    Raises `UnclearTagsError` if some look like memory, and none can be read without a guess.
    """
    labels = place.labels
    if not isinstance(labels, TableLabels):
        labels = TableLabels(labels.job, labels.run, labels.worker, labels.phase)
    problem = "it does not say the unit or the meaning of its memory scalars"
    try:
        if choices := [c for c in labels.columns if c.name and c.role in (*SIZES, *DURATIONS)]:
            problem = f"it has no tag {choices[0].name!r}"
            sources = _find_chosen(list(tags), choices, labels)
        else:
            sources = _find_unprompted(tags)
    except UnitError as error:
        raise _refuse(str(error), tags, place, labels) from error
    if not sources and any(map(may_be_memory, tags)):
        raise _refuse(problem, tags, place, labels)
    if labels.allocator and len({source.allocator for source in sources}) == 1:
        return [source._replace(allocator=labels.allocator) for source in sources]
    return sources


def _find_chosen(tags: list[str], choices: list[Choice], labels: TableLabels) -> list[Source]:
    found = [(c, tags[at]) for c in choices if (at := find_place(tags, c.name)) is not None]
    roles = [choice.role for choice, _ in found]
    has_several = any(roles.count(role) > 1 for role in MEMORY)
    sources = []
    for choice, tag in found:
        if choice.role in DURATIONS:
            raise BadInputError(f"only memory is read from an event file: remove --column {choice}")
        unit = choice.unit or split_unit(tag)[1]
        if unit == "%" and labels.limit_bytes:
            unit_bytes = labels.limit_bytes // 100
        else:
            unit_bytes = _count_unit_bytes(tag, unit, choice.unit)
        allocator = split_unit(tag)[0] if has_several else _find_allocator(tag)
        check_name("allocator", allocator)
        sources.append(Source(tag, choice.role, unit_bytes, allocator, _find_phase(tag)))
    if not has_several:
        # A peak and what is held were named together, so they are of one allocator.
        used = [source for source in sources if source.role in MEMORY]
        sources = [s._replace(allocator=used[0].allocator) for s in sources] if used else []
    return _share_limit(sources)


def _find_unprompted(tags: dict[str, float]) -> list[Source]:
    """A known writer's tags come first. A job may log another allocator beside them."""
    known = find_known(tags)
    if not known:
        return _find_named(list(tags))
    read, allocators = {s.tag for s in known}, {s.allocator for s in known}
    others = [
        tag
        for tag in tags
        if tag not in read and (column := _find_column(tag)) and column.allocator not in allocators
    ]
    with suppress(UnitError):
        return known + _find_named(others)
    return known


def _find_named(tags: list[str]) -> list[Source]:
    """Those whose names a table's header could have."""
    sources: dict[tuple[str, str, Phase | None], Source] = {}
    unclear: UnitError | None = None
    for tag in tags:
        if (column := _find_column(tag)) is None or not column.unit:
            continue
        try:
            unit_bytes = _count_unit_bytes(tag, column.unit)
        except UnitError as error:
            unclear = unclear or error
            continue
        source = Source(tag, column.role, unit_bytes, column.allocator, _find_phase(tag))
        first = sources.setdefault((source.role, source.allocator, source.phase), source)
        if first is not source:
            raise UnitError(f"{first.tag!r} and {tag!r} could each be its memory")
    if unclear:
        raise unclear
    return _share_limit(list(sources.values()))


def _find_column(tag: str) -> Column | None:
    while True:
        # A limit alone is no table, so it is given a column of memory to go with.
        layout = find_layout(["step", tag, "gpu999_mib"])
        for column in layout.columns if layout else ():
            if layout and column.place == 1 and column.role in SIZES:
                return replace(column, allocator=column.allocator or layout.allocator)
        if (group := _GROUP.match(tag)) is None:
            return None
        tag = tag[group.end() :]


def _share_limit(sources: list[Source]) -> list[Source]:
    """A limit goes with the only allocator. Beside several, it could be that of any."""
    used = [source for source in sources if source.role in MEMORY]
    if len({source.allocator for source in used}) != 1:
        return used
    limits = [source for source in sources if source.role == "limit"]
    return used + [s._replace(allocator=used[0].allocator, phase=used[0].phase) for s in limits]


def _count_unit_bytes(tag: str, unit: str, stated: str = "") -> int:
    try:
        size = bytes_in(unit, stated)
    except UnitError as error:
        raise UnitError(f"{tag!r} {error}") from error
    if size is None:
        raise UnitError(f"{tag!r} has no unit of size")
    return size


def _find_allocator(tag: str) -> str:
    if number := _GPU_NUMBER.search(tag):
        return f"cuda:{int(number[1])}"
    return "cuda:0" if _ON_GPU.search(tag) else "host"


def _find_phase(tag: str) -> Phase | None:
    with suppress(BadInputError):
        return parse_phase(tag.partition("/")[0])
    return None


def _refuse(
    problem: str, tags: dict[str, float], place: Placement, labels: TableLabels
) -> UnclearTagsError:
    named = [choice.name for choice in labels.columns if choice.role in MEMORY]
    likely = [tag for tag in tags if tag in named or may_be_memory(tag) or _find_column(tag)]
    # The first is suggested, so the user's own goes before others, and limits go last.
    likely.sort(key=lambda tag: (tag not in named, bool(re.search("(?i)total|limit", tag))))
    likely = likely or list(tags)
    shown = ", ".join(f"{tag[:80]!r} ({tags[tag]:g})" for tag in likely[:_TAGS_SHOWN])
    more = f" and {len(likely) - _TAGS_SHOWN} more" if likely[_TAGS_SHOWN:] else ""
    flags = column_flags([_suggest(likely[0], tags[likely[0]])])
    return UnclearTagsError(
        f"{problem}. Its tags that look like memory are {shown}{more}. Check the tag and its unit "
        f"in this command, and run it: {command(place.path, labels, flags)}"
    )


def _suggest(tag: str, value: float) -> Choice:
    """A guess, which is only ever shown to the user."""
    unit = split_unit(tag)[1]
    if unit.lower() in DECIMAL_BYTES:
        unit = f"{unit[0].upper()}iB"
    elif unit.lower() not in BYTES:
        unit = "B" if value > 1e6 else "GiB" if value < 200 else "MiB"
    return Choice("peak" if re.search("(?i)peak|max", tag) else "memory", tag, unit)
