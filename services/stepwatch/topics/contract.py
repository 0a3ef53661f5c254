"""What every transport offers. One test suite holds them all to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from stepwatch.wire.envelope import TOPIC_SUFFIXES
from stepwatch.wire.v1.envelope_pb2 import Envelope, Topic


class Partition(NamedTuple):
    topic: str
    number: int


class Position(NamedTuple):
    partition: Partition
    offset: int


class Message(NamedTuple):
    position: Position
    value: bytes


class Extent(NamedTuple):
    """The offsets that a partition holds, from `start` up to but not including `end`.

    Offsets mean something only within one `incarnation`, which is `transport:id` and changes when
    the topic is made again.
    """

    incarnation: str
    start: int
    end: int


class Publisher(Protocol):
    def publish(self, envelopes: Sequence[Envelope]) -> list[Position]:
        """Block until the topics hold every envelope, and give the position of its last part.

        Safe to call from several threads. One worker's envelopes on one topic keep their order.
        After `UnavailableError` any of them may have arrived: send them all again.
        `BadInputError` means that a topic will never take one of them; others may have arrived.
        """

    def close(self) -> None: ...


Outcome = list[Position] | Exception
"""What `publish` would have returned for a request, or raised."""
Report = Callable[[int, Outcome], None]
"""Takes a request's index and its outcome. It must not block."""


class BatchPublisher(Publisher, Protocol):
    def submit(self, requests: Sequence[Sequence[Envelope]], report: Report) -> None:
        """Publish several requests in order, as one commit or one flush. Each can fail alone.

        `report` is called once for each, from any thread, and perhaps after this has returned.
        If this raises, that error is the outcome of those that are not yet reported.
        """


class Reader(Protocol):
    """Reads all the topics of one prefix, from one thread. It remembers no progress of its own."""

    def claim(self, store: str) -> None:
        """Say which store is read into. Raises `StepwatchError` if another live one has its place.

        The caller holds that store's lock. It may block for a few seconds after a crash.
        """

    def extents(self) -> dict[Partition, Extent]:
        """Ask the transport what it holds now, making missing topics. Raises `UnavailableError`.

        After that error from any method, or a change of incarnation, seek before polling.
        """

    def seek(self, offsets: Mapping[Partition, int]) -> None:
        """Read these partitions, each from its offset, and no others."""

    def poll(self, wait_seconds: float) -> list[Message]:
        """A bounded amount from each partition, in order; empty if nothing came in time.

        Raises `OffsetLostError` when an offset is no longer on its topic, and never skips.
        """

    def tell(self) -> dict[Partition, int]:
        """Where the next poll starts. That can be past the last message, since transaction
        markers, aborted messages and holes take up offsets too.
        """

    def mirror(self, offsets: Mapping[Partition, int]) -> None:
        """Show what is stored to outside tools, if that can be done. It never blocks.

        Raises `StepwatchError` only if the claim has turned out to be another live store's.
        """

    def trim(self, offsets: Mapping[Partition, int]) -> None:
        """What lies before these offsets is stored, and may go. Kafka keeps its own retention."""

    def close(self) -> None: ...


class OffsetLostError(Exception):
    """Ask for the extents again, and seek."""

    def __init__(self, cut_at: Mapping[Partition, int] | None = None) -> None:
        super().__init__()
        self.cut_at = cut_at or {}
        """Where logs were cut back to. They may have grown again, which extents would not show."""


def topic_names(prefix: str) -> dict[Topic, str]:
    return {topic: f"{prefix}.{suffix}" for topic, suffix in TOPIC_SUFFIXES.items()}
