"""How the process that holds the store is doing, as it reports it."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Ingest:
    lag_messages: Mapping[str, int]
    """By topic, as of the last look at the topics."""
    behind_seconds: float
    """All that was published before this long ago is stored."""
    problem: str | None
