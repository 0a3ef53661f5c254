"""How recent the lake's rows are, from what each shard last said."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from stepwatch.store.lake.place import ShardStatus
from stepwatch.units import format_seconds
from stepwatch.wire.scope import LAKE_KEY

# A shard is behind when it has missed this many passes, and no sooner than this.
_MISSED_PASSES, _LEAST_SECONDS = 5, 300
_MOST_NAMED = 10


@dataclass(frozen=True)
class Freshness:
    # For each shard in order, or None until its first copy is complete.
    published: list[datetime | None]
    now: datetime
    behind_seconds: float

    @classmethod
    def of(
        cls, statuses: Sequence[ShardStatus], shards: int, pass_seconds: float, now: datetime
    ) -> Self:
        """The fleet has as many shards as the settings or any shard knows of."""
        count = max([shards, *(max(each.shards, each.shard + 1) for each in statuses)])
        moments = {each.shard: each.published_at for each in statuses}
        behind_seconds = max(_MISSED_PASSES * pass_seconds, _LEAST_SECONDS)
        return cls([moments.get(shard) for shard in range(count)], now, behind_seconds)

    @property
    def oldest(self) -> datetime | None:
        return min(filter(None, self.published), default=None)

    @property
    def unpublished(self) -> list[int]:
        return [shard for shard, moment in enumerate(self.published) if moment is None]

    @property
    def behind(self) -> list[int]:
        return [
            shard
            for shard, moment in enumerate(self.published)
            if moment and (self.now - moment).total_seconds() > self.behind_seconds
        ]

    def describe(self) -> str:
        parts = []
        if oldest := self.oldest:
            seconds = (self.now - oldest).total_seconds()
            age = "just now" if seconds < 2 else f"{format_seconds(seconds)} ago"
            count = len(self.published) - len(self.unpublished)
            whose = f"{count} of {len(self.published)}" if self.unpublished else f"all {count}"
            rows = "rows" if len(self.published) == 1 else f"the rows of {whose} shards"
            moment = f"{oldest.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
            parts.append(f"The lake has {rows} up to {moment} ({age}).")
        if self.behind:
            parts.append(f"Far behind: {_name(self.behind)}.")
        if self.unpublished:
            parts.append(
                f"Never published in full, so rows are missing: {_name(self.unpublished)}."
            )
        return " ".join(parts)

    def to_metadata(self) -> dict[bytes, bytes]:
        fields = {
            "published_at": None if self.unpublished else self.oldest,
            "shards": self.published,
            "behind": self.behind,
            "unpublished": self.unpublished,
        }
        return {LAKE_KEY: json.dumps(fields, default=datetime.isoformat).encode()}


def _name(shards: list[int]) -> str:
    named = ", ".join(map(str, shards[:_MOST_NAMED]))
    rest = f" and {len(shards) - _MOST_NAMED} more" if len(shards) > _MOST_NAMED else ""
    return f"shard{'s' * (len(shards) > 1)} {named}{rest}"
