"""Messages that left a topic before the store read them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from duckdb import DuckDBPyConnection

from stepwatch.topics.contract import Partition

log = logging.getLogger(__name__)

_WRITE = """
    INSERT INTO gaps
    SELECT $topic, $partition, $first, $last, $last::BIGINT - $first + 1, $reason, $detail, $now"""


@dataclass(frozen=True)
class Gap:
    partition: Partition
    first_offset: int
    last_offset: int | None
    reason: str
    detail: str

    @classmethod
    def deleted(cls, partition: Partition, needed: int, start: int) -> Self:
        detail = f"offsets {needed} to {start - 1} were deleted before they were read"
        return cls(partition, needed, start - 1, "deleted", detail)

    @classmethod
    def recreated(cls, partition: Partition, needed: int) -> Self:
        detail = (
            "this is a new topic under the old name, and anything that the old one held from "
            f"offset {needed} on is lost"
        )
        return cls(partition, needed, None, "recreated", detail)

    @classmethod
    def truncated(cls, partition: Partition, needed: int, end: int) -> Self:
        detail = (
            f"it was cut back to offset {end}, before the {needed} already read, and anything "
            f"that it held from offset {needed} on is lost"
        )
        return cls(partition, needed, None, "truncated", detail)


def record_gaps(db: DuckDBPyConnection, gaps: Sequence[Gap], now: datetime) -> None:
    """In the transaction that moves the offsets past them, so that each is recorded once."""
    for gap in gaps:
        log.warning("%s, partition %d: %s; see the gaps table", *gap.partition, gap.detail)
        db.execute(
            _WRITE,
            {
                "topic": gap.partition.topic,
                "partition": gap.partition.number,
                "first": gap.first_offset,
                "last": gap.last_offset,
                "reason": gap.reason,
                "detail": gap.detail,
                "now": now,
            },
        )
