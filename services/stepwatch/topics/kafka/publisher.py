"""Writes envelopes to Kafka."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Any

from kafka import KafkaAdminClient, errors
from kafka.partitioner import Partitioner, murmur2

from stepwatch.config.kafka import KafkaOptions
from stepwatch.errors import BadInputError, DeniedError, UnavailableError
from stepwatch.topics.contract import (
    Partition,
    Position,
    Report,
    topic_names,
)
from stepwatch.topics.kafka.batch import Batch
from stepwatch.topics.kafka.cluster import CONNECT_MS, Cluster
from stepwatch.topics.kafka.producer import Producer, close_producer
from stepwatch.topics.kafka.provision import MESSAGE_BYTES, find_topics
from stepwatch.topics.kafka.routes import Route
from stepwatch.wire.envelope import split
from stepwatch.wire.shards import shard_prefix
from stepwatch.wire.v1.envelope_pb2 import Envelope, Topic

_DELIVERY_MS = 15_000
# By then the producer should have given up by itself.
_ANSWER_SECONDS = _DELIVERY_MS / 1000 + 5
# How soon a publisher uses partitions that were added.
_METADATA_MS = 30_000
_TOO_LARGE = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)

_HASHED_KEYS = 1 << 15

_Sent = tuple[str, list[Any]]
"""An envelope's topic, and the producer's future for each of its parts."""


class _KeyPartitioner(Partitioner):  # type: ignore[misc]
    """Chooses as Kafka's default does. It remembers hashes, which are slow in pure Python."""

    def __init__(self) -> None:
        self._hash = lru_cache(_HASHED_KEYS)(murmur2)

    def partition(
        self, topic: str, key: bytes, key_bytes: bytes, value: bytes, _: bytes, cluster: Any
    ) -> int:
        return int(self._hash(key_bytes) & 0x7FFFFFFF) % len(cluster.partitions_for_topic(topic))


class KafkaPublisher:
    """One producer serves all shards. Without a route, which it closes, all goes to shard 0."""

    def __init__(
        self,
        brokers: str,
        prefix: str,
        options: KafkaOptions,
        metadata_ms: int = _METADATA_MS,
        route: Route | None = None,
    ) -> None:
        self._prefix = prefix
        self._route = route
        self._metadata_ms = metadata_ms
        self._cluster = Cluster(brokers, options)
        self._open_another = partial(KafkaPublisher, brokers, prefix, options)
        self._action = f"write to the topics {prefix}.*"
        self._names: dict[int, dict[Topic, str]] = {}
        self._lock = threading.Lock()
        self._users: Counter[Producer] = Counter()
        self._failure: tuple[float, UnavailableError] | None = None
        self._closed = False
        self._batches: SimpleQueue[tuple[Batch, ExitStack] | None] = SimpleQueue()
        self._finisher = threading.Thread(target=self._finish, name="kafka-batches", daemon=True)
        self._producer: Producer | None = self._connect()

    def _find_topics(self, shard: int) -> dict[Topic, str]:
        """Once for each shard that a producer writes to, making those that are missing."""
        names = topic_names(shard_prefix(self._prefix, shard))
        with closing(self._cluster.connect(KafkaAdminClient)) as admin, self._cluster.explained():
            find_topics(self._cluster, admin, list(names.values()))
        self._names[shard] = names
        return names

    def _connect(self) -> Producer:
        self._names = {}
        self._find_topics(0)
        producer: Producer = self._cluster.connect(
            Producer,
            acks="all",
            allow_auto_create_topics=False,
            batch_size=256 << 10,
            delivery_timeout_ms=_DELIVERY_MS,
            max_block_ms=CONNECT_MS,
            metadata_max_age_ms=self._metadata_ms,
            metrics_enabled=False,
            partitioner=_KeyPartitioner(),
        )
        # Its exit hook would run before the client's, and close it under the job's last steps.
        producer._unregister_cleanup()
        return producer

    def publish(self, envelopes: Sequence[Envelope]) -> list[Position]:
        return self.publish_to(self._address(envelopes))

    def _address(self, envelopes: Sequence[Envelope]) -> list[tuple[int, Envelope]]:
        route = self._route
        return [(route.find(each.job, each.run) if route else 0, each) for each in envelopes]

    def publish_to(self, addressed: Sequence[tuple[int, Envelope]]) -> list[Position]:
        """As `publish`, with each envelope's shard given."""
        # The producer's own buffer has no bound. Waiting for every message here gives it one.
        with self._borrow() as producer, self._cluster.explained(self._action):
            return _await_positions([self._send(producer, *each) for each in addressed])

    def submit(self, requests: Sequence[Sequence[Envelope]], report: Report) -> None:
        """Does not wait for the brokers, so a partition that is away holds up only its own."""
        with ExitStack() as loan, ExitStack() as sending:
            producer = loan.enter_context(self._borrow())
            sending.enter_context(producer.gathering())
            with self._lock:
                if self._finisher.ident is None:
                    self._finisher.start()
            batch = Batch(requests, report, _ANSWER_SECONDS)
            for index, request in enumerate(requests):
                try:
                    sent = [self._send(producer, *each) for each in self._address(request)]
                except DeniedError as error:
                    batch.settle(index, error)
                except (errors.KafkaTimeoutError, UnavailableError) as error:
                    # It has waited for metadata, as each of the others would in turn.
                    raise self._explain(error) from error
                except Exception as error:
                    batch.settle(index, self._explain(error))
                else:
                    waiting = [part for _, parts in sent for part in parts]
                    self._follow(batch, index, sent, waiting)
            self._batches.put((batch, loan.pop_all()))

    def _send(self, producer: Producer, shard: int, envelope: Envelope) -> _Sent:
        name = (self._names.get(shard) or self._find_topics(shard))[envelope.topic]
        key = "\0".join((envelope.job, envelope.run, envelope.worker)).encode()
        try:
            return name, [producer.send(name, value, key) for value in split(envelope)]
        except _TOO_LARGE as error:
            raise _refuse_size(name) from error

    def _follow(
        self, batch: Batch, index: int, sent: list[_Sent], waiting: list[Any], _: object = None
    ) -> None:
        """Settles a request once each of its messages has an answer. Runs as their callback."""
        while waiting and waiting[-1].is_done:
            waiting.pop()
        if waiting:
            waiting[-1].add_both(partial(self._follow, batch, index, sent, waiting))
            return
        try:
            batch.settle(index, _await_positions(sent))
        except Exception as error:
            batch.settle(index, self._explain(error))

    def _finish(self) -> None:
        """Gives each batch's producer back. That may close it, which its own thread cannot do."""
        for batch, loan in iter(self._batches.get, None):
            for index in batch.wait():
                batch.settle(index, self._explain(errors.KafkaTimeoutError("no answer came")))
            with suppress(UnavailableError), loan:
                if batch.has_failed:
                    raise UnavailableError
            if batch.refused:
                self._try_alone(batch)

    def _try_alone(self, batch: Batch) -> None:
        """Through a producer that nothing else uses, so that a refusal is the request's own."""
        refused = batch.refused
        try:
            with closing(self._open_another()) as publisher:
                for index in sorted(refused):
                    try:
                        batch.report(index, publisher.publish_to(self._address(refused[index])))
                    except BadInputError as error:
                        batch.report(index, error)
                    del refused[index]
        except Exception as error:
            for index in refused:
                batch.report(index, error)

    def _explain(self, error: Exception) -> Exception:
        try:
            with self._cluster.explained(self._action):
                raise error
        except Exception as explained:
            return explained

    @contextmanager
    def _borrow(self) -> Iterator[Producer]:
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
                close_producer(producer)

    def close(self) -> None:
        self._closed = True
        self._batches.put(None)
        if self._route:
            self._route.close()
        if producer := self._producer:
            close_producer(producer)


def _await_positions(sent: list[_Sent]) -> list[Position]:
    positions = []
    for name, parts in sent:
        try:
            for part in parts:
                last = part.value or part.get(_ANSWER_SECONDS)
        except _TOO_LARGE as error:
            raise _refuse_size(name) from error
        positions.append(Position(Partition(name, last.partition), last.offset))
    return positions


def _refuse_size(topic: str) -> BadInputError:
    return BadInputError(
        f"a message is too large for the topic {topic}: "
        f"its max.message.bytes must be {MESSAGE_BYTES} or more"
    )
