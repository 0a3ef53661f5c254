"""Chooses the transport. Importing kafka-python takes 230 ms, so only its users pay for it."""

from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from stepwatch.config.kafka import KafkaOptions
from stepwatch.errors import UsageError
from stepwatch.topics.contract import BatchPublisher, Reader
from stepwatch.topics.embedded import EmbeddedPublisher, EmbeddedReader
from stepwatch.wire.shards import map_topic_name, shard_prefix

if TYPE_CHECKING:
    from stepwatch.settings import Settings
    from stepwatch.topics.kafka.cluster import Cluster
    from stepwatch.topics.kafka.map_topic import MapTopic
    from stepwatch.topics.kafka.publisher import KafkaPublisher


@dataclass(frozen=True)
class Transport:
    """Kafka if brokers are named, else the file in the data folder."""

    kafka: str | None
    data: Path
    prefix: str
    options: KafkaOptions = field(default_factory=KafkaOptions)
    _: KW_ONLY
    shards: int = 1
    shard: int = 0
    """The one whose topics `reader` reads. A publisher writes to all."""

    @classmethod
    def of(cls, settings: "Settings") -> Self:
        options = KafkaOptions.of(dict(settings))
        where = settings.kafka, settings.data, settings.topic_prefix
        return cls(*where, options, shards=settings.shards, shard=settings.shard)

    def publisher(self, reads_map: bool = True) -> BatchPublisher:
        """Without `reads_map`, it finds a shard by the job's hash alone."""
        if self.kafka is None and self.shards == 1:
            return EmbeddedPublisher(self.data, self.prefix)
        from stepwatch.topics.kafka.publisher import KafkaPublisher

        if self.shards == 1:
            return KafkaPublisher(self._brokers, self.prefix, self.options)
        from stepwatch.topics.kafka.routes import HashRoute, MapRoute, Route

        route: Route = (
            MapRoute(self.map_topic(), self.shards)
            if reads_map
            else HashRoute(self._cluster(), self.prefix, self.shards)
        )
        try:
            return KafkaPublisher(self._brokers, self.prefix, self.options, route=route)
        except BaseException:
            route.close()
            raise

    def reader(self) -> Reader:
        if self.kafka is None and self.shards == 1:
            return EmbeddedReader(self.data, self.prefix)
        from stepwatch.topics.kafka.reader import KafkaReader

        group = shard_prefix(self.options.group or self.prefix, self.shard)
        options = replace(self.options, group=group)
        return KafkaReader(self._brokers, shard_prefix(self.prefix, self.shard), options)

    def forwarder(self) -> "KafkaPublisher":
        """For a shard, which says itself where each message goes."""
        from stepwatch.topics.kafka.publisher import KafkaPublisher

        return KafkaPublisher(self._brokers, self.prefix, self.options)

    def has_map(self) -> bool:
        """Whether any process has used this prefix with more than one shard."""
        if self.kafka is None:
            return False
        from stepwatch.topics.kafka.provision import have_topics

        return have_topics(self._cluster(), [map_topic_name(self.prefix)])

    def map_topic(self) -> "MapTopic":
        from stepwatch.topics.kafka.map_topic import MapTopic

        return MapTopic(self._cluster(), self.prefix)

    def _cluster(self) -> "Cluster":
        from stepwatch.topics.kafka.cluster import Cluster

        return Cluster(self._brokers, self.options)

    @property
    def _brokers(self) -> str:
        if self.kafka is None:
            raise UsageError(f"shards is {self.shards}, and more than one needs Kafka: set kafka")
        return self.kafka
