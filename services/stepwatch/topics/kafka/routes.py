"""How a publisher chooses a shard. A wrong choice costs only time, since shards pass messages on.

Neither route sends to a shard that has never started, where messages would lie unread.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, Protocol

from stepwatch.topics.contract import topic_names
from stepwatch.topics.kafka.cluster import Cluster
from stepwatch.topics.kafka.provision import have_topics
from stepwatch.wire.shards import find_shard, shard_prefix

if TYPE_CHECKING:
    from stepwatch.topics.kafka.map_topic import MapTopic


class Route(Protocol):
    def find(self, job: str, run: str) -> int:
        """Safe to call from several threads. May raise `UnavailableError`."""

    def close(self) -> None: ...


class MapRoute:
    """For gateways and commands: follows the shard map, so it knows the runs that stayed behind."""

    def __init__(self, topic: "MapTopic", shards: int) -> None:
        self._topic = topic
        self._shards = shards
        self._latest = topic.map, topic.map.count_ready(shards)

    def find(self, job: str, run: str) -> int:
        known, ready = self._latest
        if known is not self._topic.map:
            known = self._topic.map
            self._latest = known, (ready := known.count_ready(self._shards))
        return known.find(job, run, ready)

    def close(self) -> None:
        self._topic.close()


class HashRoute:
    """For a job's own processes, which are too many to read the map, and may only write."""

    def __init__(self, cluster: Cluster, prefix: str, shards: int) -> None:
        self._cluster = cluster
        self._prefix = prefix
        self._shards = shards
        self._has_started = lru_cache(None)(self._look_for)

    def find(self, job: str, run: str) -> int:
        shard = find_shard(job, self._shards)
        while shard and not self._has_started(shard):
            shard = find_shard(job, shard)
        return shard

    def _look_for(self, shard: int) -> bool:
        names = list(topic_names(shard_prefix(self._prefix, shard)).values())
        return have_topics(self._cluster, names)

    def close(self) -> None:
        pass
