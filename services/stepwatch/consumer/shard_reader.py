"""One shard's topics, with the messages that belong to other shards passed on to them."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from stepwatch.consumer.dead_letters import reasons_at, store_dead_letters
from stepwatch.consumer.membership import (
    check_membership,
    choose_membership,
    list_held,
    read_place,
    save_membership,
)
from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.store.database import Store
from stepwatch.topics.contract import Extent, Message, Partition, Reader
from stepwatch.topics.shard_map import Announcement, Run
from stepwatch.topics.transport import Transport
from stepwatch.wire import envelope as wire
from stepwatch.wire.shards import find_shard
from stepwatch.wire.v1.envelope_pb2 import Envelope

if TYPE_CHECKING:
    from stepwatch.topics.kafka.map_topic import MapTopic
    from stepwatch.topics.kafka.publisher import KafkaPublisher

log = logging.getLogger(__name__)

# What a topic that is set up as documented always takes.
_LARGEST_MESSAGE_BYTES = wire.PART_BYTES + 50_000


class ShardReader:
    """A `Reader` to which another shard's message is an offset that holds nothing.

    `poll` returns only once the other shard's topic has that message, so the store's offsets never
    pass one that could be lost. After a crash it is passed on again, and stored once like any copy.
    """

    def __init__(self, reader: Reader, store: Store, transport: Transport, topic: "MapTopic"):
        """Raises `UsageError` if the store, or the map, contradicts the settings."""
        self.passed_on: Counter[int] = Counter()
        """Messages since this process started, by the shard that they went to."""
        self._reader, self._store, self._transport, self._topic = reader, store, transport, topic
        self._shard, self._wanted = transport.shard, transport.shards
        self._publisher: KafkaPublisher | None = None
        # Runs that were let through while more shards are wanted, and may not be stored yet.
        self._admitted: set[Run] = set()
        self._is_saved = False
        self._own = choose_membership(store, topic.map, self._shard, self._wanted)

    @property
    def shards(self) -> int:
        """The number in force here. It is below the setting until the new shards have started."""
        return self._own.shards

    def find(self, job: str, run: str) -> int:
        """The shard that stores this run, as far as this one knows."""
        if (job, run) in self._own.kept:
            return self._shard
        return self._topic.map.find(job, run, self._own.shards)

    def describe_wait(self) -> str | None:
        """Which shards must start before the number in the settings is in force here."""
        if older := self._topic.map.find_awaited(self._shard):
            return f"waiting for {_name(older)} to start with shards = {self._wanted}"
        if newer := self._find_unstarted():
            return f"still one of {self._own.shards}, waiting for {_name(newer)} to start"
        return None

    def _find_unstarted(self) -> list[int]:
        announced = self._topic.map.announced
        return [s for s in range(self._own.shards, self._wanted) if s not in announced]

    def claim(self, store: str) -> None:
        self._reader.claim(store)
        # Its topics must exist before it is announced, since gateways then publish to them.
        self._reader.extents()
        self._join()
        if self._topic.map.announced[self._shard].shards != self._own.shards:
            self._topic.announce(self._own)
        if wait := self.describe_wait():
            log.info("shard %d is %s", self._shard, wait)

    def _join(self) -> None:
        """The store learns before the map does, so it never takes a run that it has given up."""
        if self._own.shards < self._wanted and not self._find_unstarted():
            with self._store.cursor() as db:
                held = self._admitted.union(list_held(db))
            kept = {run for run in held if find_shard(run[0], self._wanted) != self._shard}
            self._own = Announcement(self._shard, self._wanted, self._own.kept | kept)
            self._admitted, self._is_saved = set(), False
            log.info("now one of %d shards, keeping %d runs of moved jobs", self._wanted, len(kept))
        if not self._is_saved:
            with self._store.transaction() as db:
                save_membership(db, self._own)
            self._is_saved = True
        announced = self._topic.map.announced.get(self._shard)
        is_current = announced is not None and announced.shards >= self._own.shards
        if not is_current or self._shard not in self._topic.on_topic:
            self._topic.announce(announced if announced and is_current else self._own)

    def poll(self, wait_seconds: float) -> list[Message]:
        messages = self._reader.poll(wait_seconds)
        if messages and self.describe_wait():
            self._topic.refresh()
        self._join()
        if messages and self._topic.map.find_awaited(self._shard):
            # Some of them may be of runs that an older shard has yet to say that it keeps.
            raise UnavailableError(f"shard {self._shard} is {self.describe_wait()}")
        own, others = [], []
        is_growing = self._own.shards < self._wanted
        for message in messages:
            try:
                envelope = wire.parse(message.value)
            except BadInputError:
                own.append(message)
                continue
            job, run = envelope.job, envelope.run
            if (shard := self.find(job, run)) != self._shard:
                others.append((message, envelope, shard))
                continue
            own.append(message)
            if is_growing:
                self._admitted.add((job, run))
        if others:
            self._pass_on(others)
        return own

    def _pass_on(self, others: Sequence[tuple[Message, Envelope, int]]) -> None:
        publisher = self._publisher = self._publisher or self._transport.forwarder()
        try:
            publisher.publish_to([(shard, envelope) for _, envelope, shard in others])
            self.passed_on.update(shard for _, _, shard in others)
        except BadInputError:
            for message, envelope, shard in others:
                try:
                    publisher.publish_to([(shard, envelope)])
                    self.passed_on[shard] += 1
                except BadInputError as error:
                    self._refuse(message, envelope, f"cannot pass a message on: {error}")

    def _refuse(self, message: Message, envelope: Envelope, reason: str) -> None:
        if max(map(len, wire.split(envelope))) <= _LARGEST_MESSAGE_BYTES:
            # The other topic has a wrong setting, so the message waits for that to be fixed.
            raise UnavailableError(reason)
        with self._store.transaction() as db:
            if reason not in reasons_at(self._store, [message.position]):
                store_dead_letters(db, [(message, reason)], datetime.now(UTC))

    def extents(self) -> dict[Partition, Extent]:
        return self._reader.extents()

    def seek(self, offsets: Mapping[Partition, int]) -> None:
        self._reader.seek(offsets)

    def tell(self) -> dict[Partition, int]:
        return self._reader.tell()

    def mirror(self, offsets: Mapping[Partition, int]) -> None:
        self._reader.mirror(offsets)

    def trim(self, offsets: Mapping[Partition, int]) -> None:
        self._reader.trim(offsets)

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()


@contextmanager
def open_reader(transport: Transport, store: Store) -> Iterator[Reader]:
    """What this store is to read. Raises `UsageError` if it is not the shard that is asked for."""
    with ExitStack() as stack:
        reader = stack.enter_context(closing(transport.reader()))
        if transport.shards > 1:
            topic = stack.enter_context(closing(transport.map_topic()))
            reader = stack.enter_context(closing(ShardReader(reader, store, transport, topic)))
        else:
            _check_single(transport, store)
        yield reader


def _check_single(transport: Transport, store: Store) -> None:
    if place := read_place(store):
        check_membership(Announcement(*place), f"the store in {store.folder}", 0, 1)
    if transport.has_map():
        # A new store, or a backup from before there were shards, would store others' runs too.
        with closing(transport.map_topic()) as topic:
            if announced := topic.map.announced.get(0):
                check_membership(announced, "shard 0", 0, 1)


def _name(shards: list[int]) -> str:
    more = f" and {len(shards) - 8} more" if shards[8:] else ""
    return f"shard{'s' * (len(shards) > 1)} {', '.join(map(str, shards[:8]))}{more}"
