"""Brokers without topic ids.

By default, the usual broker is spoken to in the protocol of Kafka 2.4. With TEST_OLD_KAFKA=1 in the
environment, Kafka 2.4 itself is downloaded and run.
"""

import os
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer

from stepwatch.consumer.loop import Consumer
from stepwatch.errors import UnavailableError
from tests.support.broker import old_broker
from tests.support.pipeline import Pipeline, make_step, seal_steps
from tests.support.programs import wait_until
from tests.support.site import Site

STEPS = "SELECT count(*) FROM steps"
GAPS = "SELECT DISTINCT topic, reason FROM gaps"
IS_REAL = bool(os.environ.get("TEST_OLD_KAFKA"))


def speak(monkeypatch, version):
    for client in (KafkaAdminClient, KafkaConsumer, KafkaProducer):
        monkeypatch.setitem(client.DEFAULT_CONFIG, "api_version", version)


@pytest.fixture(scope="module")
def address(broker, tmp_path_factory):
    if IS_REAL:
        with old_broker(tmp_path_factory.mktemp("old")) as address:
            yield address
    else:
        yield broker.address


@pytest.fixture
def old_site(address, tmp_path, monkeypatch):
    if not IS_REAL:
        speak(monkeypatch, (2, 4))
    with closing(Site(tmp_path, address)) as site:
        yield site


def publish(site, pipeline, count):
    with closing(site.transport.publisher()) as publisher:
        publisher.publish([seal_steps(pipeline.sealer, [make_step()]) for _ in range(count)])


def recreate(site, topic):
    with closing(KafkaAdminClient(bootstrap_servers=site.kafka)) as admin:
        assert not admin.describe_topics([topic])[0].get("topic_id")
        admin.delete_topics([topic])

        def is_made():
            answer = admin.create_topics({topic: {"num_partitions": 4}}, raise_errors=False)
            return not answer["topics"][0]["error_code"]

        wait_until(is_made)
        admin.wait_for_topics([topic])


def test_restart_resumes_and_a_topic_that_was_remade_and_outgrew_the_old_one_is_noticed(old_site):
    topic = f"{old_site.prefix}.steps"
    with closing(Pipeline(old_site.data, old_site.transport)) as pipeline:
        for _ in range(2):
            publish(old_site, pipeline, 2)
            pipeline.drain()
        assert (pipeline.value(STEPS), pipeline.tuples(GAPS)) == (4, [])
        assert pipeline.value("SELECT count(DISTINCT incarnation) FROM internal.offsets") == 4
        recreate(old_site, topic)
        publish(old_site, pipeline, 7)
        pipeline.drain()
        assert (pipeline.value(STEPS), pipeline.tuples(GAPS)) == (11, [(topic, "recreated")])


def test_topic_remade_under_a_running_consumer_is_read_from_its_start(old_site):
    topic = f"{old_site.prefix}.steps"
    with (
        closing(Pipeline(old_site.data, old_site.transport)) as pipeline,
        closing(old_site.transport.reader()) as reader,
    ):
        consumer = Consumer(reader, pipeline.store)
        publish(old_site, pipeline, 3)
        consumer.drain()
        recreate(old_site, topic)
        publish(old_site, pipeline, 5)
        consumer.drain()
        assert (pipeline.value(STEPS), pipeline.tuples(GAPS)) == (8, [(topic, "recreated")])


def test_upgrade_to_topic_ids_stores_nothing_twice(kafka_site):
    with closing(Pipeline(kafka_site.data, kafka_site.transport)) as pipeline:
        with pytest.MonkeyPatch.context() as before:
            speak(before, (2, 4))
            publish(kafka_site, pipeline, 3)
            pipeline.drain()
        publish(kafka_site, pipeline, 2)
        pipeline.drain()
        assert pipeline.value(STEPS) == 5


def test_broker_that_is_too_old_is_told_the_version_needed(kafka_site, monkeypatch):
    speak(monkeypatch, (2, 3))
    with pytest.raises(UnavailableError, match=r"needs Kafka 2\.4 or later"):
        kafka_site.transport.publisher()
