"""Writes envelopes to Kafka."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from kafka import KafkaAdminClient, KafkaProducer, errors

from stepwatch.config.kafka import KafkaOptions
from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.topics.contract import (
    Partition,
    Position,
    topic_names,
)
from stepwatch.topics.kafka.cluster import CONNECT_MS, Cluster
from stepwatch.topics.kafka.provision import MESSAGE_BYTES, find_topics
from stepwatch.wire.envelope import split
from stepwatch.wire.v1.envelope_pb2 import Envelope

_DELIVERY_MS = 15_000
# How soon a publisher uses partitions that were added.
_METADATA_MS = 30_000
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
