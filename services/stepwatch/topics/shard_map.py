"""Which shard stores each run, as the shards have announced it.

A run belongs to the shard that its job hashes to, unless an older shard already held it when the
number of shards was raised. That shard keeps it for good, and announces so.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from stepwatch.wire.shards import find_shard

Run = tuple[str, str]
"""A job's name and a run's."""


@dataclass(frozen=True)
class Announcement:
    """From now on this shard is one of `shards`, and takes no new run that hashes to another."""

    shard: int
    shards: int
    kept: frozenset[Run] = frozenset()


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
