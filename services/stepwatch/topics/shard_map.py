"""Which shard stores each run, as the shards have announced it.

A run belongs to the shard that its job hashes to, unless an older shard already held it when the
number of shards was raised. That shard keeps it for good, and announces so.
"""

import json
import logging
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import BaseModel, Field, ValidationError

from stepwatch.wire.shards import MOST_SHARDS, find_shard

log = logging.getLogger(__name__)

Run = tuple[str, str]
"""A job's name and a run's."""

# With the longest names, escaped, this many still fit in one message.
_RUNS_PER_MESSAGE = 250


@dataclass(frozen=True)
class Announcement:
    """From now on this shard is one of `shards`, and takes no new run that hashes to another."""

    shard: int
    shards: int
    kept: frozenset[Run] = frozenset()

    def encode(self) -> list[bytes]:
        runs = sorted(self.kept)
        starts = range(0, max(len(runs), 1), _RUNS_PER_MESSAGE)
        head = {"id": uuid.uuid4().hex, "shard": self.shard, "shards": self.shards}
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


class ShardMap:
    """Each shard's last announcement. It never changes, so threads can share it."""

    def __init__(self, announcements: Iterable[Announcement] = ()) -> None:
        self.announced = {each.shard: each for each in announcements}
        self._keepers = {run: each.shard for each in self.announced.values() for run in each.kept}

    def find(self, job: str, run: str, shards: int) -> int:
        keeper = self._keepers.get((job, run))
        return find_shard(job, shards) if keeper is None else keeper

    def find_awaited(self, shard: int) -> list[int]:
        """The shards that may still take runs of this one's jobs. Jobs only ever move upward."""
        return [
            older
            for older in range(shard)
            if older not in self.announced or self.announced[older].shards <= shard
        ]

    def count_ready(self, most: int) -> int:
        """How many of the first shards have started, and await no other."""
        known_to_all = most
        for shard in range(most):
            if shard not in self.announced or shard >= known_to_all:
                return max(shard, 1)
            known_to_all = min(known_to_all, self.announced[shard].shards)
        return most
