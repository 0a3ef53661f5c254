"""Reads Kafka's partitions from the offsets that it is given."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition, errors

from stepwatch.config.kafka import KafkaOptions
from stepwatch.errors import UnavailableError
from stepwatch.topics.contract import (
    Extent,
    Message,
    OffsetLostError,
    Partition,
    Position,
    topic_names,
)
from stepwatch.topics.kafka.cluster import Cluster, close_consumer
from stepwatch.topics.kafka.group import Group
from stepwatch.topics.kafka.leaders import Leaders
from stepwatch.topics.kafka.provision import find_topics, warn_of_settings
from stepwatch.topics.kafka.topic_ids import TopicIds
from stepwatch.topics.offline import offline_extent
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS

_FETCH_SECONDS = 0.05


class KafkaReader:
    def __init__(
        self,
        brokers: str,
        prefix: str,
        options: KafkaOptions,
        make_group: Callable[..., Group] = Group,
    ) -> None:
        self._cluster = Cluster(brokers, options)
        self._prefix = prefix
        self._names = list(topic_names(prefix).values())
        self._topic_ids: dict[str, str] = {}
        self._group_name = options.group or prefix
        self._make_group = make_group
        self._group: Group | None = None
        self._own_ids = TopicIds(self._cluster, f"{self._group_name}.topic-ids")
        self._leaders = Leaders()
        self._consumer: Any = None
        self._polled_at = 0.0
        self._admin: Any = self._cluster.connect(KafkaAdminClient)

    def claim(self, store: str) -> None:
        if self._group is None:
            marked = Partition(topic_names(self._prefix)[TOPIC_STEPS], 0)
            self._group = self._make_group(self._cluster, self._group_name, marked, store)
        self._group.claim()

    def extents(self) -> dict[Partition, Extent]:
        with self._connected():
            try:
                topics = find_topics(self._cluster, self._admin, self._names)
            except errors.RetriableError:
                # The broker that it chose may be the only one that is down.
                self._admin.close()
                self._admin = self._cluster.connect(KafkaAdminClient)
                topics = find_topics(self._cluster, self._admin, self._names)
            topic_ids = self._identify(topics)
            if topic_ids != self._topic_ids:
                warn_of_settings(self._admin, self._names)
                self._close_consumer()
                self._topic_ids = topic_ids
            self._consumer = self._consumer or self._connect_consumer()
            leaders = {
                TopicPartition(topic["name"], partition["partition_index"]): partition["leader_id"]
                for topic in topics
                for partition in topic["partitions"]
            }
            bounds = self._leaders.ask_bounds(self._consumer, leaders)
        extents = {}
        for key in leaders:
            incarnation = f"kafka:{topic_ids[key.topic]}"
            extents[Partition(*key)] = (
                Extent(incarnation, *bounds[key]) if key in bounds else offline_extent(incarnation)
            )
        return extents

    def _identify(self, topics: list[dict[str, Any]]) -> dict[str, str]:
        ids = {topic["name"]: topic.get("topic_id") or "" for topic in topics}
        lacking = [name for name, known in ids.items() if not known]
        # A reader without a claim, such as a gateway's probe, stores no offsets and has no group.
        if lacking and self._group:
            ids |= self._own_ids.find(lacking)
        return ids

    def _connect_consumer(self) -> KafkaConsumer:
        return self._cluster.connect(
            KafkaConsumer,
            allow_auto_create_topics=False,
            auto_offset_reset="none",
            enable_auto_commit=False,
            fetch_max_wait_ms=100,
            isolation_level="read_committed",
            max_partition_fetch_bytes=2 << 20,
            max_poll_records=20_000,
        )

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            self._admin = self._admin or self._cluster.connect(KafkaAdminClient)
            with self._cluster.explained(f"read the topics {self._prefix}.*"):
                yield
        except UnavailableError:
            self._disconnect()
            raise

    def seek(self, offsets: Mapping[Partition, int]) -> None:
        self._consumer = self._consumer or self._connect_consumer()
        self._consumer.assign([TopicPartition(*partition) for partition in offsets])
        for partition, offset in offsets.items():
            self._consumer.seek(TopicPartition(*partition), offset)

    def poll(self, wait_seconds: float) -> list[Message]:
        # kafka-python fetches ahead, so after a pause it first gives what came before the pause.
        is_stale = time.monotonic() - self._polled_at > _FETCH_SECONDS
        messages = self._poll(wait_seconds)
        if messages and is_stale:
            messages += self._poll(_FETCH_SECONDS)
        self._polled_at = time.monotonic()
        return messages

    def _poll(self, wait_seconds: float) -> list[Message]:
        with self._connected():
            try:
                fetched = self._consumer.poll(timeout_ms=wait_seconds * 1000)
            except errors.LogTruncationError as error:
                cuts = error.divergent_offsets.items()
                raise OffsetLostError(
                    {Partition(*key): at.offset if at else 0 for key, at in cuts}
                ) from error
            except errors.OffsetOutOfRangeError as error:
                raise OffsetLostError from error
        messages = []
        for key, records in fetched.items():
            partition = Partition(*key)
            messages += [Message(Position(partition, r.offset), r.value or b"") for r in records]
        return messages

    def tell(self) -> dict[Partition, int]:
        # The public `position` walks every partition at each call, and may raise for a cut log.
        states = self._consumer._subscription.assignment.items()
        return {Partition(*key): state.position.offset for key, state in states if state.position}

    def mirror(self, offsets: Mapping[Partition, int]) -> None:
        if self._group:
            self._group.mirror(offsets)

    def trim(self, offsets: Mapping[Partition, int]) -> None:
        pass

    def _close_consumer(self) -> None:
        if self._consumer:
            close_consumer(self._consumer)
        self._consumer = None

    def _disconnect(self) -> None:
        self._own_ids.close()
        self._close_consumer()
        if self._admin:
            self._admin.close()
        self._admin = None

    def close(self) -> None:
        if self._group:
            self._group.close()
        self._disconnect()
