"""The topic on which shards announce themselves, which every shard and gateway reads whole."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors

from stepwatch.errors import UnavailableError
from stepwatch.topics.kafka.announcements import Assembler, encode
from stepwatch.topics.kafka.cluster import CONNECT_MS, REQUEST_MS, Cluster, close_consumer
from stepwatch.topics.kafka.leaders import Leaders
from stepwatch.topics.kafka.producer import close_producer
from stepwatch.topics.kafka.provision import find_topics
from stepwatch.topics.shard_map import Announcement, ShardMap
from stepwatch.wire.shards import map_topic_name

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 2.0
_SETTINGS = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}


class MapTopic:
    """Reads the topic when it is made, and then on a thread of its own. Any thread may use it."""

    def __init__(self, cluster: Cluster, prefix: str) -> None:
        self.map = ShardMap()
        """What has been read so far. It survives the loss of the topic."""
        self.on_topic: frozenset[int] = frozenset()
        """The shards whose announcement a process that started now would find."""
        self._cluster = cluster
        self._key = TopicPartition(map_topic_name(prefix), 0)
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._admin: Any = None
        self._consumer: Any = None
        self._assembler = Assembler()
        self._topic_id: object = None
        self._start = self._offset = 0
        self.refresh()
        threading.Thread(target=self._follow, name="shard-map", daemon=True).start()

    def refresh(self) -> None:
        """Read to the topic's end. Raises `UnavailableError`."""
        with self._connected("read"):
            [topic] = find_topics(self._cluster, self._admin, [self._key.topic], 1, _SETTINGS)
            is_same = topic.get("topic_id") == self._topic_id
            if not is_same:
                self._close_consumer()
            self._consumer = self._consumer or self._connect_consumer()
            start, end = Leaders().ask_bounds(self._consumer, {self._key: 0})[self._key]
            on_topic, offset = self.on_topic, self._offset
            if not is_same or start != self._start or end < offset:
                on_topic, offset, self._assembler = frozenset(), start, Assembler()
            found = list(self._read(offset, end))
            if found:
                self.map = ShardMap([*self.map.announced.values(), *found])
            self.on_topic = on_topic | {each.shard for each in found}
            self._topic_id, self._start, self._offset = topic.get("topic_id"), start, end

    def announce(self, announcement: Announcement) -> None:
        """Blocks until the map has it. Raises `UnavailableError`, and is safe to repeat."""
        with self._connected("write to"):
            producer = self._cluster.connect(
                KafkaProducer, acks="all", allow_auto_create_topics=False, max_block_ms=CONNECT_MS
            )
            try:
                messages = encode(announcement)
                for sent in [producer.send(self._key.topic, m, partition=0) for m in messages]:
                    sent.get(2 * REQUEST_MS / 1000)
            finally:
                close_producer(producer)
        self.refresh()

    def close(self) -> None:
        self._closing.set()
        # While Kafka is away a refresh takes long. Its thread then disconnects.
        if self._lock.acquire(timeout=1):
            self._disconnect()
            self._lock.release()

    def _read(self, offset: int, end: int) -> Iterator[Announcement]:
        if offset >= end:
            return
        self._consumer.assign([self._key])
        self._consumer.seek(self._key, offset)
        heard_at = time.monotonic()
        while self._consumer.position(self._key, REQUEST_MS) < end:
            for record in self._consumer.poll(timeout_ms=200).get(self._key, []):
                heard_at = time.monotonic()
                if record.offset < end and (found := self._assembler.add(record.value or b"")):
                    yield found
            if time.monotonic() - heard_at > REQUEST_MS / 1000:
                raise errors.KafkaTimeoutError(f"no answer from {self._key.topic}")

    def _follow(self) -> None:
        while not self._closing.wait(_REFRESH_SECONDS):
            try:
                self.refresh()
            except UnavailableError as error:
                # An old map is safe: what it sends to the wrong shard is passed on.
                log.debug("cannot refresh the shard map: %s", error)
            except Exception:
                log.exception("a fault in Stepwatch, while reading the shard map")
        with self._lock:
            self._disconnect()

    def _connect_consumer(self) -> KafkaConsumer:
        return self._cluster.connect(
            KafkaConsumer,
            allow_auto_create_topics=False,
            auto_offset_reset="none",
            enable_auto_commit=False,
            fetch_max_wait_ms=100,
        )

    @contextmanager
    def _connected(self, verb: str) -> Iterator[None]:
        with self._lock:
            try:
                self._admin = self._admin or self._cluster.connect(KafkaAdminClient)
                with self._cluster.explained(f"{verb} the topic {self._key.topic}"):
                    yield
            except UnavailableError:
                self._disconnect()
                raise

    def _close_consumer(self) -> None:
        if self._consumer:
            close_consumer(self._consumer)
        self._consumer = None

    def _disconnect(self) -> None:
        self._close_consumer()
        if self._admin:
            self._admin.close()
        self._admin = None
