"""What administrators, other programs and second stores do to Kafka's topics."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

import pytest
from kafka import KafkaAdminClient, KafkaProducer, OffsetAndMetadata, TopicPartition
from kafka.errors import RetriableError

from stepwatch.config.kafka import KafkaOptions
from stepwatch.consumer.loop import Consumer
from stepwatch.errors import BadInputError, StepwatchError, UnavailableError
from stepwatch.topics.contract import topic_names
from stepwatch.topics.kafka.group import Group
from stepwatch.topics.kafka.publisher import KafkaPublisher
from stepwatch.topics.kafka.reader import KafkaReader
from stepwatch.topics.transport import Transport
from stepwatch.wire.envelope import Origin, Sealer
from tests.support.pipeline import Pipeline, make_step, seal_steps, seal_trace
from tests.support.programs import wait_until

GAPS = "SELECT partition, first_offset, last_offset, count, reason FROM gaps WHERE topic = $topic"
STEPS = "SELECT count(*) FROM steps"


@pytest.fixture
def admin(broker):
    with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
        yield admin


@pytest.fixture
def topic(kafka_site):
    return f"{kafka_site.prefix}.steps"


@dataclass(frozen=True)
class QuickTransport(Transport):
    watch_seconds: float = 5

    def reader(self):
        group = partial(Group, beat_seconds=0.1, watch_seconds=self.watch_seconds)
        return KafkaReader(self.kafka, self.prefix, self.options, group)


@pytest.fixture
def open_store(kafka_site, tmp_path):
    with ExitStack() as stack:

        def open_store(name="first", watch_seconds=5, **options):
            chosen = KafkaOptions(**{"partitions": 1} | options)
            where = kafka_site.kafka, kafka_site.data, kafka_site.prefix
            transport = QuickTransport(*where, chosen, watch_seconds)
            return stack.enter_context(closing(Pipeline(tmp_path / name, transport)))

        yield open_store


@contextmanager
def running(pipeline):
    stop = threading.Event()
    with closing(pipeline.transport.reader()) as reader, ThreadPoolExecutor(1) as pool:
        consumer = Consumer(reader, pipeline.store)
        outcome = pool.submit(consumer.run, stop)
        try:
            yield consumer, outcome
        finally:
            stop.set()
            if not isinstance(error := outcome.exception(), StepwatchError | None):
                raise error


def publish(pipeline, count):
    origins = [Origin("job", "run", str(worker)) for worker in range(count)]
    sealed = [seal_steps(pipeline.sealer, [make_step()], origin) for origin in origins]
    return pipeline.publisher.publish(sealed)


def mirrored(admin, group):
    try:
        return admin.list_group_offsets(group)[group]
    except RetriableError:
        return {}


def test_topics_are_left_to_an_administrator_on_request(open_store, admin, kafka_site, caplog):
    first, *others = topic_names(kafka_site.prefix).values()
    admin.create_topics(others, wait_for_metadata=True)
    with pytest.raises(UnavailableError, match=f"lacks the topics {first}, and kafka_create"):
        open_store(create_topics=False)
    admin.create_topics({first: {"configs": {"cleanup.policy": "compact"}}}, wait_for_metadata=True)
    pipeline = open_store("second", create_topics=False)
    pipeline.send_steps([make_step()])
    assert pipeline.value(STEPS) == 1
    assert f"{first} has cleanup.policy=compact" in caplog.text


def test_more_replicas_than_brokers_is_explained(open_store):
    with pytest.raises(UnavailableError, match=r"would not make them: .*replication factor"):
        open_store(replication=3)


def test_message_too_large_for_its_topic_is_refused_for_good(open_store, admin, kafka_site, caplog):
    small = {"configs": {"max.message.bytes": "2000"}}
    names = topic_names(kafka_site.prefix).values()
    admin.create_topics(dict.fromkeys(names, small), wait_for_metadata=True)
    pipeline = open_store()
    with pytest.raises(BadInputError, match=r"too large for the topic .*step-stats"):
        pipeline.send(seal_trace(pipeline.sealer, {"dev_stats": [{"device": noise(9000)}]}))
    # Together they are over the limit, and each alone is not.
    publish(pipeline, 60)
    pipeline.drain()
    assert pipeline.value(STEPS) == 60
    assert "has max.message.bytes=2000" in caplog.text


def noise(size):
    return random.Random(1).randbytes(size).hex()


def test_added_partitions_are_used_by_both_ends(open_store, admin, topic):
    pipeline = open_store()
    transport = pipeline.transport
    pipeline.publisher.close()
    pipeline.publisher = KafkaPublisher(transport.kafka, transport.prefix, transport.options, 200)
    with running(pipeline) as (consumer, _):
        positions = publish(pipeline, 20)
        assert consumer.catch_up(30)
        admin.create_partitions({topic: 3})

        def all_are_used():
            positions.extend(publish(pipeline, 20))
            return {position.partition.number for position in positions} == {0, 1, 2}

        wait_until(all_are_used)
        assert consumer.catch_up(30)
    assert pipeline.value(STEPS) == len(positions)
    assert pipeline.rows("FROM gaps") == []


def test_transactions_end_in_markers_and_aborted_ones_are_not_stored(open_store, topic, broker):
    pipeline, sealer = open_store(), Sealer()
    with closing(KafkaProducer(bootstrap_servers=broker.address, transactional_id=topic)) as other:
        other.init_transactions()
        for number, end in enumerate([other.commit_transaction, other.abort_transaction] * 2):
            other.begin_transaction()
            other.send(topic, seal_steps(sealer, [make_step(number)]).SerializeToString()).get(30)
            end()
    with running(pipeline) as (consumer, _):
        # Four messages and four markers, the last of which is written a little later.
        furthest = "SELECT max(next_offset) FROM internal.offsets"
        wait_until(lambda: consumer.catch_up(30) and pipeline.value(furthest) == 8)
        assert set(consumer.measure_lag()[0].values()) == {0}
    rebuilt = open_store("rebuilt")
    rebuilt.drain()
    for store in (pipeline, rebuilt):
        assert store.tuples("SELECT step FROM steps ORDER BY step") == [(0,), (2,)]


def test_deleted_offsets_are_one_gap_in_an_old_store_and_in_a_new_one(open_store, admin, topic):
    pipeline = open_store()
    publish(pipeline, 3)
    pipeline.drain()
    publish(pipeline, 7)
    admin.delete_records({TopicPartition(topic, 0): 8})
    rebuilt = open_store("rebuilt")
    for store in (pipeline, pipeline, rebuilt, rebuilt):
        store.drain()
    assert pipeline.tuples(GAPS, topic=topic) == [(0, 3, 7, 5, "deleted")]
    assert rebuilt.tuples(GAPS, topic=topic) == [(0, 0, 7, 8, "deleted")]
    assert (pipeline.value(STEPS), rebuilt.value(STEPS)) == (5, 2)


def test_topic_recreated_smaller_under_running_ends_is_a_gap(open_store, admin, topic):
    pipeline = open_store(partitions=2)
    positions = publish(pipeline, 10)
    pipeline.drain()
    with closing(pipeline.transport.reader()) as reader:
        consumer = Consumer(reader, pipeline.store)
        consumer.drain()
        admin.delete_topics([topic])
        admin.create_topics({topic: {"num_partitions": 1}}, wait_for_metadata=True)
        publish(open_store("gateway"), 12)
        consumer.drain()
    pipeline.drain()
    ends = {position.partition.number: position.offset + 1 for position in positions}
    assert sorted(pipeline.tuples(GAPS, topic=topic)) == [
        (number, ends[number], None, None, "recreated") for number in (0, 1)
    ]
    assert pipeline.value(STEPS) == 22


def test_second_live_store_is_refused_unless_it_has_its_own_group(
    open_store, admin, kafka_site, topic
):
    first, second, copy = open_store(), open_store("second"), open_store("copy", group="copy")
    publish(first, 5)
    key = TopicPartition(topic, 0)
    with running(first) as (_, outcome):
        wait_until(lambda: (at := mirrored(admin, kafka_site.prefix).get(key)) and at.offset == 5)
        with pytest.raises(StepwatchError, match=r"another live store, .*first.* kafka_group"):
            second.drain()
        copy.drain()
        assert not outcome.done()
    assert second.value(STEPS) == 0
    second.drain()
    assert [store.value(STEPS) for store in (first, second, copy)] == [5, 5, 5]


def test_of_two_stores_that_missed_each_other_the_later_stops(open_store):
    first, second = open_store(), open_store("second", watch_seconds=0)
    with running(first) as (_, earlier), running(second) as (_, later):
        assert "another live store" in str(later.exception(30))
        assert not earlier.done()


def test_store_is_rebuilt_after_its_consumer_died_elsewhere(open_store, admin, kafka_site, topic):
    first, key = open_store(), TopicPartition(topic, 0)
    publish(first, 5)
    with running(first):
        mark = wait_until(lambda: (at := mirrored(admin, kafka_site.prefix).get(key)) and at[1])
    # A killed consumer leaves its last mark behind.
    admin.alter_group_offsets(kafka_site.prefix, {key: OffsetAndMetadata(5, mark, -1)})
    rebuilt = open_store("rebuilt", watch_seconds=0.5)
    rebuilt.drain()
    assert (rebuilt.value(STEPS), rebuilt.rows("FROM gaps")) == (5, [])
