"""The memory scalars of a TensorBoard event file, as readings."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from stepwatch.errors import BadInputError
from stepwatch.importers.tables.options import TableLabels
from stepwatch.importers.tables.readings import Reading
from stepwatch.importers.tables.steps import make_payloads
from stepwatch.importers.traces.event_file import Scalar
from stepwatch.importers.traces.known_tags import Source
from stepwatch.importers.traces.placement import Placement
from stepwatch.importers.traces.ranks import find_origin
from stepwatch.importers.traces.tags import choose_sources
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.payload_pb2 import Payload, Phase

# The tag's number, the step, the time or 0, and the value.
_RECORD = struct.Struct("<Iqqd")
_RECORDS_AT_ONCE = 10_000


@dataclass
class _Tag:
    number: int
    first_step: int
    first_at_micros: int
    last_at_micros: int = 0
    last_value: float = 0
    is_repeated: bool = False
    has_other_steps: bool = False


@dataclass
class _Moment:
    """The scalars of one allocator at one step, which a writer logs one at a time."""

    step: int
    at_micros: int
    sizes: dict[str, int] = field(default_factory=dict)


class Scalars:
    """They wait in `spool`, because what a tag means can depend on tags that come later."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._tags: dict[str, _Tag] = {}

    def add(self, scalar: Scalar) -> None:
        if math.isnan(scalar.value):
            return
        at_micros = scalar.at_micros or 0
        if tag := self._tags.get(scalar.tag):
            tag.is_repeated = True
            tag.has_other_steps |= scalar.step != tag.first_step
        else:
            tag = self._tags[scalar.tag] = _Tag(len(self._tags), scalar.step, at_micros)
        tag.last_at_micros, tag.last_value = at_micros, scalar.value
        self._spool.write(_RECORD.pack(tag.number, scalar.step, at_micros, scalar.value))

    def read(self, place: Placement) -> Iterator[tuple[Origin, Payload]]:
        """Nothing if no tag is of memory. Any `BadInputError` comes before the first payload."""
        values = {name: tag.last_value for name, tag in self._tags.items()}
        sources = choose_sources(values, place) if values else []
        if not sources:
            return
        tags = [self._tags[source.tag] for source in sources]
        span = min(tag.first_at_micros for tag in tags), max(tag.last_at_micros for tag in tags)
        # A writer that is given no step logs every scalar at step 0.
        has_steps = any(tag.first_step or tag.has_other_steps for tag in tags) or not any(
            tag.is_repeated for tag in tags
        )
        origin = find_origin(place, span)
        yield from make_payloads(self._readings(sources, place, origin, has_steps))

    def _readings(
        self, sources: list[Source], place: Placement, origin: Origin, has_steps: bool
    ) -> Iterator[Reading]:
        limits: dict[str, int] = {}
        stated_limit = place.labels.limit_bytes if isinstance(place.labels, TableLabels) else None
        for line, (allocator, phase, moment) in enumerate(self._moments(sources), 1):
            if limit := moment.sizes.get("limit"):
                limits[allocator] = limit
            level = moment.sizes.get("memory")
            peak, held = moment.sizes.get("peak", level), moment.sizes.get("held", level)
            if peak is None and held is None:
                continue
            yield Reading(
                line=line,
                job=origin.job,
                run=origin.run,
                worker=origin.worker,
                phase=place.labels.phase or phase or place.phase,
                step=moment.step if has_steps else None,
                at_micros=moment.at_micros or None,
                allocator=allocator,
                peak_bytes=peak,
                held_bytes=held,
                limit_bytes=stated_limit or limits.get(allocator),
                duration_nanos=None,
                gap_nanos=None,
                sync_wait_nanos=None,
            )

    def _moments(self, sources: list[Source]) -> Iterator[tuple[str, Phase | None, _Moment]]:
        by_number: dict[int, list[Source]] = {}
        for source in sources:
            by_number.setdefault(self._tags[source.tag].number, []).append(source)
        latest: dict[tuple[str, Phase | None], _Moment] = {}
        for number, step, at_micros, value in self._records():
            for source in by_number.get(number, ()):
                series = source.allocator, source.phase
                moment = latest.get(series)
                if moment is None or moment.step != step or source.role in moment.sizes:
                    if moment:
                        yield *series, moment
                    moment = latest[series] = _Moment(step, at_micros)
                moment.sizes[source.role] = _count_bytes(source, step, value)
        for series, moment in latest.items():
            yield *series, moment

    def _records(self) -> Iterator[tuple[int, int, int, float]]:
        self._spool.seek(0)
        while chunk := self._spool.read(_RECORD.size * _RECORDS_AT_ONCE):
            yield from _RECORD.iter_unpack(chunk)


def _count_bytes(source: Source, step: int, value: float) -> int:
    size = value * source.unit_bytes
    if not 0 <= size < 1 << 62:
        raise BadInputError(
            f"{source.tag[:80]!r} is {value:g} at step {step}, which is no amount of memory"
        )
    return round(size)
