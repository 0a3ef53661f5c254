"""Chooses the transport. Importing kafka-python takes 230 ms, so only its users pay for it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from stepwatch.config.kafka import KafkaOptions
from stepwatch.topics.contract import BatchPublisher, Reader
from stepwatch.topics.embedded import EmbeddedPublisher, EmbeddedReader

if TYPE_CHECKING:
    from stepwatch.settings import Settings


@dataclass(frozen=True)
class Transport:
    """Kafka if brokers are named, else the file in the data folder."""

    kafka: str | None
    data: Path
    prefix: str
    options: KafkaOptions = field(default_factory=KafkaOptions)

    @classmethod
    def of(cls, settings: "Settings") -> Self:
        options = KafkaOptions.of(dict(settings))
        return cls(settings.kafka, settings.data, settings.topic_prefix, options)

    def publisher(self) -> BatchPublisher:
        if self.kafka is None:
            return EmbeddedPublisher(self.data, self.prefix)
        from stepwatch.topics.kafka.publisher import KafkaPublisher

        return KafkaPublisher(self.kafka, self.prefix, self.options)

    def reader(self) -> Reader:
        if self.kafka is None:
            return EmbeddedReader(self.data, self.prefix)
        from stepwatch.topics.kafka.reader import KafkaReader

        return KafkaReader(self.kafka, self.prefix, self.options)
