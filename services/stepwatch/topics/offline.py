"""Partitions that cannot be read for now, while others can.

`Reader.extents` lists such a partition as holding every offset. So the store keeps its place there,
finds no gap, and never counts as caught up, which is when silent workers would be marked lost.
"""

from collections.abc import Mapping

from stepwatch.topics.contract import Extent, Partition

_UNKNOWN_END = 2**63 - 1
_NAMED = 3


def offline_extent(incarnation: str) -> Extent:
    return Extent(incarnation, 0, _UNKNOWN_END)


def keep_online(extents: Mapping[Partition, Extent]) -> dict[Partition, Extent]:
    return {partition: e for partition, e in extents.items() if e.end != _UNKNOWN_END}


def describe_offline(extents: Mapping[Partition, Extent]) -> str | None:
    """One line for the log and the status, or None if every partition can be read."""
    offline = sorted(extents.keys() - keep_online(extents).keys())
    if not offline:
        return None
    names = ", ".join(f"{topic}-{number}" for topic, number in offline[:_NAMED])
    more = ", ..." if len(offline) > _NAMED else ""
    return (
        f"no leader answers for {len(offline)} of {len(extents)} partitions ({names}{more}); "
        "the others are being read, and no worker is marked lost meanwhile"
    )
