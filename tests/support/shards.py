"""Shards in this process, behind a real broker."""

import itertools
import uuid
from contextlib import ExitStack, closing

from stepwatch.config.kafka import KafkaOptions
from stepwatch.consumer.loop import Consumer
from stepwatch.consumer.shard_reader import open_reader
from stepwatch.store.database import Store
from stepwatch.topics.transport import Transport
from stepwatch.wire.shards import find_shard
from tests.support.empty_store import ensure_store


def find_job(**homes):
    """A job's name, by its shard among so many: `find_job(of_2=1, of_4=3)`."""
    names = (f"job-{number}" for number in itertools.count())
    return next(
        name
        for name in names
        if all(find_shard(name, int(key[3:])) == shard for key, shard in homes.items())
    )


class Shards:
    def __init__(self, folder, kafka):
        self.folder, self.kafka = folder, kafka
        self.prefix = f"t{uuid.uuid4().hex[:12]}"
        self.stores, self.readers, self.consumers = {}, {}, {}
        self._running, self._opened = {}, ExitStack()
        self.writer = self._opened.enter_context(closing(self.transport().forwarder()))

    def transport(self, shards=1, shard=0):
        options = KafkaOptions(partitions=1)
        return Transport(self.kafka, self.folder, self.prefix, options, shards=shards, shard=shard)

    def store(self, name):
        if name not in self.stores:
            store = Store(ensure_store(self.folder / f"store-{name}"))
            self.stores[name] = self._opened.enter_context(closing(store))
        return self.stores[name]

    def start(self, shard, of, store=None):
        """Or starts it again. It reads only in `drain`."""
        self.stop(shard)
        stack = self._running[shard] = ExitStack()
        store = self.store(shard if store is None else store)
        self.readers[shard] = stack.enter_context(open_reader(self.transport(of, shard), store))
        self.consumers[shard] = Consumer(self.readers[shard], store)

    def stop(self, shard):
        self.consumers.pop(shard, None)
        self._running.pop(shard, ExitStack()).close()

    def put(self, shard, *envelopes):
        """On that shard's topics, wherever they belong."""
        return self.writer.publish_to([(shard, envelope) for envelope in envelopes])

    def drain(self, *shards):
        for shard in shards:
            self.consumers[shard].drain()

    def rows(self, sql):
        """Each store's rows, after its name."""
        found = []
        for name, store in self.stores.items():
            with store.cursor() as db:
                found += [(name, *row) for row in db.execute(sql).fetchall()]
        return sorted(found, key=str)

    def close(self):
        for shard in list(self._running):
            self.stop(shard)
        self._opened.close()
