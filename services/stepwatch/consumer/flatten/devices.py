"""What a StepStats device name means. One GPU has at least five spellings."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache


class Source(IntEnum):
    """Who listed the rows. Where several list the same GPU work, the lowest is kept."""

    EXECUTOR = 0
    HOST_TRACER = 1
    COPIES = 2
    STREAM = 3
    ALL_STREAMS = 4


@dataclass(frozen=True)
class Device:
    task: str
    name: str
    source: Source


_TASK = re.compile(r"/job:[^/]+(?:/replica:\d+)?(?:/task:\d+)?")
_UNIT = re.compile(r"/(?:device:)?(?!host:|stream:)([A-Za-z_]+):(\d+)")


@lru_cache(maxsize=4096)
def parse_device(text: str) -> Device:
    task = match[0] if (match := _TASK.match(text)) else ""
    rest = text[len(task) :]
    if rest.lower().startswith("/host:"):
        return Device(task, "CPU:0", Source.HOST_TRACER)
    unit = _UNIT.match(rest)
    if unit is None:
        return Device(task, rest or text, Source.EXECUTOR)
    return Device(task, f"{unit[1].upper()}:{unit[2]}", _source(rest[unit.end() :].lower()))


def _source(tail: str) -> Source:
    if "memcpy" in tail:
        return Source.COPIES
    if "stream:all" in tail:
        return Source.ALL_STREAMS
    return Source.STREAM if "stream" in tail else Source.EXECUTOR
