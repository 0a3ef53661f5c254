"""What a result says about the part of a fleet that it covers, in its Arrow schema's metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

SHARD_KEY, LAKE_KEY = b"stepwatch-shard", b"stepwatch-lake"


@dataclass(frozen=True)
class OneShard:
    """The result is from one store of several. A single store's result has no such mark."""

    shard: int
    shards: int

    @classmethod
    def find(cls, metadata: Mapping[bytes, bytes] | None) -> Self | None:
        if not metadata or SHARD_KEY not in metadata:
            return None
        fields = json.loads(metadata[SHARD_KEY])
        return cls(fields["shard"], fields["shards"])

    def to_metadata(self) -> dict[bytes, bytes]:
        return {SHARD_KEY: json.dumps(asdict(self)).encode()}

    def describe(self, way: str = "stepwatch sql --lake", what: str = "query") -> str:
        return (
            f"This {what} sees only shard {self.shard}, one of {self.shards} shards. "
            f"For the whole fleet, use {way}."
        )
