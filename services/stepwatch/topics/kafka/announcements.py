"""Announcements as the messages of the shard map's topic: JSON, in parts."""

import json
import logging
import uuid

from pydantic import BaseModel, Field, ValidationError

from stepwatch.topics.shard_map import Announcement, Run
from stepwatch.wire.shards import MOST_SHARDS

log = logging.getLogger(__name__)

# With the longest names, escaped, this many still fit in one message.
_RUNS_PER_MESSAGE = 250


def encode(announcement: Announcement) -> list[bytes]:
    runs = sorted(announcement.kept)
    starts = range(0, max(len(runs), 1), _RUNS_PER_MESSAGE)
    head = {"id": uuid.uuid4().hex, "shard": announcement.shard, "shards": announcement.shards}
    parts = (
        head | {"part": part, "parts": len(starts), "kept": runs[at : at + _RUNS_PER_MESSAGE]}
        for part, at in enumerate(starts)
    )
    return [json.dumps(part, ensure_ascii=False).encode() for part in parts]


class _Part(BaseModel):
    id: str
    shard: int = Field(ge=0, lt=MOST_SHARDS)
    shards: int = Field(ge=1, le=MOST_SHARDS)
    part: int
    parts: int
    kept: list[Run]


class Assembler:
    """Puts announcements together from the messages of the map's topic."""

    def __init__(self) -> None:
        self._parts: dict[str, dict[int, list[Run]]] = {}

    def add(self, message: bytes) -> Announcement | None:
        """The announcement that this message completes. One with a part missing never counts."""
        try:
            part = _Part.model_validate_json(message)
        except ValidationError:
            log.warning("a message on the shard map's topic is no announcement, and is ignored")
            return None
        parts = self._parts.setdefault(part.id, {})
        parts[part.part] = part.kept
        if len(parts) < part.parts:
            return None
        kept = frozenset(run for runs in self._parts.pop(part.id).values() for run in runs)
        return Announcement(part.shard, part.shards, kept)
