"""How far the store has read. It is the only record of progress."""

from collections.abc import Iterator, Mapping

from duckdb import DuckDBPyConnection

from stepwatch.consumer.gaps import Gap
from stepwatch.topics.contract import Extent, Partition

# Next offsets by topic, incarnation and partition.
_Stored = dict[str, dict[str, dict[int, int]]]

_READ = "SELECT topic, partition, incarnation, next_offset FROM internal.offsets ORDER BY rowid"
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


def resume(
    db: DuckDBPyConnection, extents: Mapping[Partition, Extent], cut_at: Mapping[Partition, int]
) -> tuple[dict[Partition, int], list[Gap]]:
    """Where to read each partition from, and what can no longer be read.

    Reading again is safe, so doubt means the start.
    """
    stored: _Stored = {}
    for topic, number, incarnation, offset in db.execute(_READ).fetchall():
        # Taken out and put back, so that the incarnation that was read last comes last.
        known = stored.setdefault(topic, {}).pop(incarnation, {})
        stored[topic][incarnation] = known | {number: offset}
    gaps = list(_find_recreated(stored, extents))
    offsets = {}
    for partition, extent in extents.items():
        known = stored.get(partition.topic, {}).get(extent.incarnation, {})
        needed = offsets[partition] = known.get(partition.number, 0)
        end = min(extent.end, cut_at.get(partition, extent.end))
        if needed > end:
            gaps.append(Gap.truncated(partition, needed, end))
            offsets[partition] = max(extent.start, end if partition in cut_at else 0)
        elif needed < extent.start:
            gaps.append(Gap.deleted(partition, needed, extent.start))
            offsets[partition] = extent.start
    return offsets, gaps


def _find_recreated(stored: _Stored, extents: Mapping[Partition, Extent]) -> Iterator[Gap]:
    """By the old topic's partitions, which the new one need not have."""
    for topic, incarnation in {p.topic: e.incarnation for p, e in extents.items()}.items():
        transport = incarnation.partition(":")[0]
        earlier = [other for other in stored.get(topic, {}) if other.startswith(transport)]
        if earlier and incarnation not in earlier:
            for number, offset in sorted(stored[topic][earlier[-1]].items()):
                yield Gap.recreated(Partition(topic, number), offset)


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
