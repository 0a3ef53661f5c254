"""Topics for a fleet, through kafka-python.

Both ends connect when they are made, so that a wrong setting is told at once. After any failure
they drop their connections and make new ones: a client that has seen an outage or a recreated
topic may hold stale leaders, epochs and sequence numbers.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.topics.cluster import CONNECT_MS, REQUEST_MS, Cluster
from stepwatch.topics.contract import (
    Extent,
    Message,
    OffsetLostError,
    Partition,
    Position,
    topic_names,
)
from stepwatch.topics.group import Group
from stepwatch.topics.provision import MESSAGE_BYTES, find_topics, warn_of_settings
from stepwatch.topics.transport import KafkaOptions
from stepwatch.wire.envelope import split
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS, Envelope

_DELIVERY_MS = 15_000
# How soon a publisher uses partitions that were added.
_METADATA_MS = 30_000
_LEADER_SECONDS = 0.1
_FETCH_SECONDS = 0.05
_TOO_LARGE = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)


class KafkaPublisher:
    def __init__(self, brokers: str, prefix: str, options: KafkaOptions) -> None:
        self._cluster = Cluster(brokers, options)
        self._prefix = prefix
        self._names = topic_names(prefix)
        self._lock = threading.Lock()
        self._users: Counter[KafkaProducer] = Counter()
        self._failure: tuple[float, UnavailableError] | None = None
        self._closed = False
        self._producer: KafkaProducer | None = self._connect()

    def _connect(self) -> KafkaProducer:
        with closing(self._cluster.connect(KafkaAdminClient)) as admin, self._cluster.explained():
            find_topics(self._cluster, admin, list(self._names.values()))
        producer = self._cluster.connect(
            KafkaProducer,
            acks="all",
            allow_auto_create_topics=False,
            batch_size=256 << 10,
            delivery_timeout_ms=_DELIVERY_MS,
            max_block_ms=CONNECT_MS,
            metadata_max_age_ms=_METADATA_MS,
        )
        # Its exit hook would run before the client's, and close it under the job's last steps.
        producer._unregister_cleanup()
        return producer

    def publish(self, envelopes: Sequence[Envelope]) -> list[Position]:
        # The producer's own buffer has no bound. Waiting for every message here gives it one.
        action = f"write to the topics {self._prefix}.*"
        with self._borrow() as producer, self._cluster.explained(action):
            sent = []
            for envelope in envelopes:
                name = self._names[envelope.topic]
                key = "\0".join((envelope.job, envelope.run, envelope.worker)).encode()
                with _refusing_large(name):
                    sent.append((name, [producer.send(name, v, key) for v in split(envelope)]))
            positions = []
            for name, parts in sent:
                with _refusing_large(name):
                    last = [part.get(_DELIVERY_MS / 1000 + 5) for part in parts][-1]
                positions.append(Position(Partition(last.topic, last.partition), last.offset))
            return positions

    @contextmanager
    def _borrow(self) -> Iterator[KafkaProducer]:
        """A producer that fails is lent no more, and its last user closes it."""
        asked_at = time.monotonic()
        with self._lock:
            if self._closed:
                raise UnavailableError("the publisher is closed")
            if self._producer is None:
                # Threads that waited for one failed attempt do not each make another.
                if self._failure and self._failure[0] > asked_at:
                    raise type(self._failure[1])(str(self._failure[1]))
                try:
                    self._producer = self._connect()
                except UnavailableError as error:
                    self._failure = time.monotonic(), error
                    raise
            producer = self._producer
            self._users[producer] += 1
        failed = True
        try:
            yield producer
            failed = False
        finally:
            with self._lock:
                if failed and self._producer is producer:
                    self._producer = None
                self._users -= Counter([producer])
                is_done = producer is not self._producer and not self._users[producer]
            if is_done:
                _close_producer(producer)

    def close(self) -> None:
        self._closed = True
        if producer := self._producer:
            _close_producer(producer)


@contextmanager
def _refusing_large(topic: str) -> Iterator[None]:
    try:
        yield
    except _TOO_LARGE as error:
        raise BadInputError(
            f"a message is too large for the topic {topic}: "
            f"its max.message.bytes must be {MESSAGE_BYTES} or more"
        ) from error


def _close_producer(producer: KafkaProducer) -> None:
    try:
        producer.close(timeout=1)
    except errors.KafkaError:
        # It could not flush, and would stay open.
        producer._sender.force_close()


def _list_offsets(ask: Callable[..., Any], keys: list[TopicPartition]) -> dict[TopicPartition, int]:
    deadline = time.monotonic() + REQUEST_MS / 1000
    while True:
        try:
            return dict(ask(keys, REQUEST_MS))
        except KeyError as error:
            # That is how kafka-python says it knows no leader. It has asked for metadata by now.
            if time.monotonic() > deadline:
                raise errors.LeaderNotAvailableError(str(error)) from error
            time.sleep(_LEADER_SECONDS)


class KafkaReader:
    def __init__(self, brokers: str, prefix: str, options: KafkaOptions) -> None:
        self._cluster = Cluster(brokers, options)
        self._prefix = prefix
        self._names = list(topic_names(prefix).values())
        self._topic_ids: dict[str, str] = {}
        self._group: Group | None = None
        self._consumer: Any = None
        self._polled_at = 0.0
        self._admin: Any = self._cluster.connect(KafkaAdminClient)

    def claim(self, store: str) -> None:
        if self._group is None:
            name = self._cluster.options.group or self._prefix
            marked = Partition(topic_names(self._prefix)[TOPIC_STEPS], 0)
            self._group = Group(self._cluster, name, marked, store)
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
            topic_ids = {topic["name"]: topic["topic_id"] for topic in topics}
            if topic_ids != self._topic_ids:
                warn_of_settings(self._admin, self._names)
                self._close_consumer()
                self._topic_ids = topic_ids
            self._consumer = self._consumer or self._connect_consumer()
            keys = [
                TopicPartition(topic["name"], partition["partition_index"])
                for topic in topics
                for partition in topic["partitions"]
            ]
            starts = _list_offsets(self._consumer.beginning_offsets, keys)
            ends = _list_offsets(self._consumer.end_offsets, keys)
        return {
            Partition(*key): Extent(f"kafka:{topic_ids[key.topic]}", starts[key], ends[key])
            for key in keys
        }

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
        # The public `position` may wait on the network.
        states = self._consumer._subscription.assignment.items()
        return {Partition(*key): state.position.offset for key, state in states if state.position}

    def mirror(self, offsets: Mapping[Partition, int]) -> None:
        if self._group:
            self._group.mirror(offsets)

    def trim(self, offsets: Mapping[Partition, int]) -> None:
        pass

    def _close_consumer(self) -> None:
        if self._consumer:
            with suppress(errors.KafkaError):
                self._consumer.close(autocommit=False, timeout_ms=1000)
        self._consumer = None

    def _disconnect(self) -> None:
        self._close_consumer()
        if self._admin:
            self._admin.close()
        self._admin = None

    def close(self) -> None:
        if self._group:
            self._group.close()
        self._disconnect()
