"""Which shard a job belongs to, and that shard's topics. docs/shards.md has both, for producers."""

import re
from functools import lru_cache
from hashlib import sha256

MOST_SHARDS = 1024


@lru_cache(maxsize=65_536)
def find_shard(job: str, shards: int) -> int:
    """Rendezvous hashing, so that adding shards moves jobs only to the new ones."""
    return max(range(shards), key=lambda shard: sha256(f"{shard}:{job}".encode()).digest())


def shard_prefix(prefix: str, shard: int) -> str:
    """Shard 0 has a single store's topics, so that store can become the first of several."""
    return f"{prefix}.shard-{shard}" if shard else prefix


def map_topic_name(prefix: str) -> str:
    return f"{prefix}.shard-map"


def find_topic_shard(prefix: str, topic: str) -> int:
    found = re.match(rf"{re.escape(prefix)}\.shard-(\d+)\.", topic)
    return int(found[1]) if found else 0
