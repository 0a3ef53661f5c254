"""Chooses the transport. Importing kafka-python takes 230 ms, so only its users pay for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from stepwatch.topics.contract import Publisher, Reader
from stepwatch.topics.embedded import EmbeddedPublisher, EmbeddedReader

if TYPE_CHECKING:
    from stepwatch.settings import Settings


@dataclass(frozen=True)
class Transport:
    """Kafka if brokers are named, else the file in the data folder."""

    kafka: str | None
    data: Path
    prefix: str

    @classmethod
    def of(cls, settings: "Settings") -> Self:
        return cls(settings.kafka, settings.data, settings.topic_prefix)

    def publisher(self) -> Publisher:
        if self.kafka is None:
            return EmbeddedPublisher(self.data, self.prefix)
        from stepwatch.topics.kafka import KafkaPublisher

        return KafkaPublisher(self.kafka, self.prefix)

    def reader(self) -> Reader:
        if self.kafka is None:
            return EmbeddedReader(self.data, self.prefix)
        from stepwatch.topics.kafka import KafkaReader

        return KafkaReader(self.kafka, self.prefix)
