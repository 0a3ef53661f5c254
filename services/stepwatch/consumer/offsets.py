"""How far the store has read. It is the only record of progress."""

import logging
from collections.abc import Mapping

from duckdb import DuckDBPyConnection

from stepwatch.topics.contract import Extent, Partition

log = logging.getLogger(__name__)

_READ = "SELECT topic, partition, incarnation, next_offset FROM internal.offsets"
_FORGET = """
    DELETE FROM internal.offsets
    WHERE (topic, partition, incarnation) IN
          (SELECT (unnest($topics), unnest($partitions), unnest($incarnations)))"""
_WRITE = """
    INSERT INTO internal.offsets
    SELECT unnest($topics), unnest($partitions), unnest($incarnations), unnest($offsets)"""
# A nightly backup, and an hour to spare.
_NEEDED = """
    SELECT topic, partition, incarnation, min(next_offset)
    FROM (FROM internal.offsets UNION ALL BY NAME
          FROM internal.backup_offsets WHERE taken_at > now() - INTERVAL 25 HOUR)
    GROUP BY ALL"""


def find_needed(
    db: DuckDBPyConnection, extents: Mapping[Partition, Extent]
) -> dict[Partition, int]:
    """The first offsets that this store, or a restored recent backup of it, would read."""
    return {
        partition: offset
        for topic, number, incarnation, offset in db.execute(_NEEDED).fetchall()
        if (partition := Partition(topic, number)) in extents
        and extents[partition].incarnation == incarnation
    }


def resume(db: DuckDBPyConnection, extents: Mapping[Partition, Extent]) -> dict[Partition, int]:
    """Where to read each partition from. Reading again is safe, so doubt means the start."""
    stored: dict[Partition, dict[str, int]] = {}
    for topic, number, incarnation, offset in db.execute(_READ).fetchall():
        stored.setdefault(Partition(topic, number), {})[incarnation] = offset
    offsets = {}
    for partition, extent in extents.items():
        known = stored.get(partition, {})
        if problem := _break_in(known, extent):
            log.warning("%s, partition %d: %s; reading it from its start", *partition, problem)
        offsets[partition] = (
            extent.start if problem else known.get(extent.incarnation, extent.start)
        )
    return offsets


def _break_in(known: Mapping[str, int], extent: Extent) -> str | None:
    offset = known.get(extent.incarnation)
    if offset is None:
        transport = extent.incarnation.partition(":")[0]
        if any(other.startswith(transport) for other in known):
            return "this is a new topic under the old name, and what the old one still held is lost"
    elif offset < extent.start:
        return f"offsets {offset} to {extent.start - 1} were deleted before they were read"
    elif offset > extent.end:
        return f"it ends at offset {extent.end}, before the {offset} already read"
    return None


def save(
    db: DuckDBPyConnection, offsets: Mapping[Partition, int], extents: Mapping[Partition, Extent]
) -> None:
    keys = {
        "topics": [partition.topic for partition in offsets],
        "partitions": [partition.number for partition in offsets],
        "incarnations": [extents[partition].incarnation for partition in offsets],
    }
    db.execute(_FORGET, keys)
    db.execute(_WRITE, {**keys, "offsets": list(offsets.values())})
