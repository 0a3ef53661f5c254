"""Topics for a fleet, through kafka-python."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import KafkaError, OffsetOutOfRangeError, TopicAlreadyExistsError

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.topics.contract import (
    Extent,
    Message,
    OffsetLostError,
    Partition,
    Position,
    topic_names,
)
from stepwatch.wire.envelope import split
from stepwatch.wire.v1.envelope_pb2 import Envelope

_PARTITIONS = 4
_CONNECT_MS = 5_000
_REQUEST_MS = 10_000
_DELIVERY_MS = 15_000

# kafka-python logs every failed attempt. We report the outcome once, as an error of our own.
logging.getLogger("kafka").addHandler(logging.NullHandler())


class _Cluster:
    def __init__(self, brokers: str, prefix: str) -> None:
        self._brokers = brokers
        self._names = topic_names(prefix)
        servers = [server.strip() for server in brokers.split(",") if server.strip()]
        if not servers or not all(s.rpartition(":")[2].isdecimal() for s in servers):
            raise BadInputError(f"Kafka's brokers must be HOST:PORT,... and not {brokers!r}")
        self._options = {
            "bootstrap_servers": servers,
            "client_id": "stepwatch",
            "bootstrap_timeout_ms": _CONNECT_MS,
            "request_timeout_ms": _REQUEST_MS,
            "reconnect_backoff_max_ms": 1_000,
        }

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (KafkaError, OSError) as error:
            raise UnavailableError(f"cannot reach Kafka at {self._brokers}: {error}") from error

    def _describe_topics(self, admin: KafkaAdminClient) -> list[dict[str, Any]]:
        names = list(self._names.values())
        topics: list[dict[str, Any]] = admin.describe_topics(names)
        missing = [topic["name"] for topic in topics if topic["error_code"]]
        if not missing:
            return topics
        for name in missing:
            with suppress(TopicAlreadyExistsError):
                admin.create_topics({name: {"num_partitions": _PARTITIONS}})
        admin.wait_for_topics(missing, timeout_ms=_REQUEST_MS)
        return list(admin.describe_topics(names))


class KafkaPublisher(_Cluster):
    def __init__(self, brokers: str, prefix: str) -> None:
        super().__init__(brokers, prefix)
        with self._explained():
            admin = KafkaAdminClient(**self._options)
            try:
                self._describe_topics(admin)
            finally:
                admin.close()
            self._producer = KafkaProducer(
                **self._options,
                acks="all",
                allow_auto_create_topics=False,
                batch_size=256 << 10,
                delivery_timeout_ms=_DELIVERY_MS,
                max_block_ms=_CONNECT_MS,
            )
        # Its exit hook would run before the client's, and close it under the job's last steps.
        self._producer._unregister_cleanup()

    def publish(self, envelopes: Sequence[Envelope]) -> list[Position]:
        # The producer's own buffer has no bound. Waiting for every message here gives it one.
        with self._explained():
            sent = [self._send(envelope) for envelope in envelopes]
            positions = []
            for parts in sent:
                acknowledged = [part.get(_DELIVERY_MS / 1000 + 5) for part in parts]
                last = acknowledged[-1]
                positions.append(Position(Partition(last.topic, last.partition), last.offset))
            return positions

    def _send(self, envelope: Envelope) -> list[Any]:
        key = "\0".join((envelope.job, envelope.run, envelope.worker)).encode()
        name = self._names[envelope.topic]
        return [self._producer.send(name, value, key) for value in split(envelope)]

    def close(self) -> None:
        with suppress(KafkaError):
            self._producer.close(timeout=1)


class KafkaReader(_Cluster):
    def __init__(self, brokers: str, prefix: str) -> None:
        super().__init__(brokers, prefix)
        with self._explained():
            self._admin = KafkaAdminClient(**self._options)
            self._consumer = KafkaConsumer(
                **self._options,
                allow_auto_create_topics=False,
                auto_offset_reset="none",
                enable_auto_commit=False,
                fetch_max_wait_ms=100,
                max_partition_fetch_bytes=2 << 20,
                max_poll_records=20_000,
            )

    def extents(self) -> dict[Partition, Extent]:
        with self._explained():
            incarnations = {
                TopicPartition(topic["name"], partition["partition_index"]): topic["topic_id"]
                for topic in self._describe_topics(self._admin)
                for partition in topic["partitions"]
            }
            starts = self._consumer.beginning_offsets(list(incarnations), _REQUEST_MS)
            ends = self._consumer.end_offsets(list(incarnations), _REQUEST_MS)
        return {
            Partition(*key): Extent(f"kafka:{topic_id}", starts[key], ends[key])
            for key, topic_id in incarnations.items()
        }

    def seek(self, offsets: Mapping[Partition, int]) -> None:
        self._consumer.assign([TopicPartition(*partition) for partition in offsets])
        for partition, offset in offsets.items():
            self._consumer.seek(TopicPartition(*partition), offset)

    def poll(self, wait_seconds: float) -> list[Message]:
        with self._explained():
            try:
                fetched = self._consumer.poll(timeout_ms=wait_seconds * 1000)
            except OffsetOutOfRangeError as error:
                raise OffsetLostError(str(error)) from error
        messages = []
        for key, records in fetched.items():
            partition = Partition(*key)
            messages += [Message(Position(partition, r.offset), r.value or b"") for r in records]
        return messages

    def trim(self, offsets: Mapping[Partition, int]) -> None:
        pass

    def close(self) -> None:
        with suppress(KafkaError):
            self._consumer.close(autocommit=False, timeout_ms=1000)
        self._admin.close()
