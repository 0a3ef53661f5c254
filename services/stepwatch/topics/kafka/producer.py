"""kafka-python's producer, made to send many messages as one request."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kafka import KafkaProducer, errors


class Producer(KafkaProducer):  # type: ignore[misc]
    """Left alone, it wakes its sending thread at each partition's first message.

    That makes a request of every few messages, and the more so the more shards there are.
    `linger_ms` would save the requests but not the waking, and would delay a lone sender.
    """

    def __init__(self, **config: object) -> None:
        super().__init__(**config)
        self._gathering: set[int] = set()
        self._wake = self._sender.wakeup
        self._sender.wakeup = self._wake_unless_gathering

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """What this thread sends inside the block leaves at its end, at the latest."""
        self._gathering.add(threading.get_ident())
        try:
            yield
        finally:
            self._gathering.discard(threading.get_ident())
            self._wake()

    def _wake_unless_gathering(self) -> None:
        if threading.get_ident() not in self._gathering:
            self._wake()

    def _wait_on_metadata(self, topic: str, max_wait_ms: float) -> Any:
        """The sending thread fetches it, and so must be woken."""
        paused = self._gathering & {threading.get_ident()}
        self._gathering -= paused
        try:
            return super()._wait_on_metadata(topic, max_wait_ms)
        finally:
            self._gathering |= paused


def close_producer(producer: KafkaProducer) -> None:
    try:
        producer.close(timeout=1)
    except errors.KafkaError:
        # It could not flush, and would stay open.
        producer._sender.force_close()
