"""The contract, on both transports."""

import logging
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from kafka import KafkaAdminClient

from stepwatch.topics.contract import Message
from stepwatch.wire import envelope as wire
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.pipeline import Pipeline, make_step, seal_steps, seal_trace
from tests.support.programs import wait_until


@pytest.fixture
def publisher(any_site):
    with closing(any_site.transport.publisher()) as publisher:
        yield publisher


@pytest.fixture
def reader(any_site):
    with closing(any_site.transport.reader()) as reader:
        yield reader


def envelopes(count):
    sealer = wire.Sealer()
    return [seal_steps(sealer, [make_step(number)]) for number in range(count)]


def read(reader, count, offsets=None):
    reader.seek(offsets or dict.fromkeys(reader.extents(), 0))
    messages = []
    wait_until(lambda: messages.extend(reader.poll(0.1)) or len(messages) >= count)
    return messages


def delete_topics(site):
    if site.kafka is None:
        for file in site.data.glob("topics.sqlite*"):
            file.unlink()
        return
    with closing(KafkaAdminClient(bootstrap_servers=site.kafka)) as admin:

        def ours():
            return [name for name in admin.list_topics() if name.startswith(site.prefix)]

        admin.delete_topics(ours())
        wait_until(lambda: not ours())


def test_missing_topics_are_made_empty(any_site, reader):
    extents = reader.extents()
    assert {partition.topic.removeprefix(any_site.prefix) for partition in extents} == {
        ".steps",
        ".step-stats",
        ".debug-events",
        ".operations",
    }
    assert {(extent.start, extent.end) for extent in extents.values()} == {(0, 0)}
    reader.seek(dict.fromkeys(extents, 0))
    assert reader.poll(0.05) == []


def test_a_workers_messages_come_in_order_at_their_positions(publisher, reader):
    sent = envelopes(50)
    positions = publisher.publish(sent)
    assert read(reader, 50) == [
        Message(position, envelope.SerializeToString())
        for position, envelope in zip(positions, sent, strict=True)
    ]
    assert reader.extents()[positions[-1].partition].end == 50


def test_seek_goes_back_and_forward(publisher, reader):
    positions = publisher.publish(envelopes(10))
    for first in (7, 2):
        messages = read(reader, 10 - first, dict([positions[first]]))
        assert [message.position for message in messages] == positions[first:]


def test_publishers_and_their_threads_lose_nothing(any_site, publisher, reader):
    with closing(any_site.transport.publisher()) as other, ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda p: p.publish(envelopes(5)), [publisher, other] * 10)
        positions = [position for batch in batches for position in batch]
    assert len(set(positions)) == 100
    assert {message.position for message in read(reader, 100)} == set(positions)


def test_step_of_80_mib_arrives_whole(any_site):
    noise = random.Random(2)
    stats = StepStats()
    device = stats.dev_stats.add(device="/cpu:0")
    for index in range(80):
        device.node_stats.add(node_name=f"n{index}", timeline_label=noise.randbytes(1 << 19).hex())
    with closing(Pipeline(any_site.data, any_site.transport)) as pipeline:
        envelope = seal_trace(pipeline.sealer, stats)
        assert len(envelope.payload) > 40 << 20
        pipeline.send(envelope)
        labels = pipeline.tuples("SELECT timeline_label FROM node_stats ORDER BY node_index")
        intact = labels == [(node.timeline_label,) for node in device.node_stats]
        assert intact
        assert pipeline.value("SELECT count(*) FROM internal.parts") == 0


def test_recreated_topic_is_noticed_and_read_from_its_start(any_site, caplog):
    with closing(Pipeline(any_site.data, any_site.transport)) as pipeline:
        pipeline.send(*envelopes(3))
    delete_topics(any_site)
    with closing(Pipeline(any_site.data, any_site.transport)) as pipeline:
        with caplog.at_level(logging.WARNING):
            pipeline.send(*envelopes(5))
        assert pipeline.value("SELECT count(*) FROM steps") == 8
    assert "a new topic under the old name" in caplog.text


def test_lost_store_is_rebuilt_from_kafka(kafka_site, tmp_path):
    with closing(Pipeline(tmp_path / "first", kafka_site.transport)) as pipeline:
        pipeline.send(*envelopes(3))
    shutil.rmtree(tmp_path / "first")
    with closing(Pipeline(tmp_path / "second", kafka_site.transport)) as pipeline:
        pipeline.drain()
        assert pipeline.value("SELECT count(*) FROM steps") == 3
