"""What Stepwatch uses of kafka-python that is not public. A failure here means: do not upgrade."""

import ast
import threading
from contextlib import closing
from pathlib import Path

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition

import stepwatch.topics.kafka
from stepwatch.topics.kafka.producer import Producer
from tests.support.programs import free_port

CHANGED = "kafka-python has changed: adapt topics/kafka/ before allowing this version"


def connect(kind):
    """Given a version, a client starts without a broker."""
    return kind(bootstrap_servers=f"127.0.0.1:{free_port()}", api_version=(4, 0))


def test_no_other_private_name_is_used():
    used = {
        node.attr
        for path in Path(stepwatch.topics.kafka.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and node.attr not in ("_asdict", "_replace")
        and ast.unparse(node.value) != "self"
    }
    known = {"_subscription", "_unregister_cleanup", "_sender", "_wait_on_metadata"}
    assert used <= known, "test the new one here"


def test_consumer_shows_its_positions():
    key = TopicPartition("steps", 0)
    with closing(connect(KafkaConsumer)) as consumer:
        consumer.assign([key])
        consumer.seek(key, 7)
        assert hasattr(consumer, "_subscription"), CHANGED
        assert consumer._subscription.assignment[key].position.offset == 7, CHANGED


def test_producer_can_drop_its_exit_hook_and_be_forced_to_close(monkeypatch):
    hooks = []
    monkeypatch.setattr("atexit.register", hooks.append)
    monkeypatch.setattr("atexit.unregister", hooks.remove)
    with closing(connect(KafkaProducer)) as producer:
        assert hasattr(producer, "_unregister_cleanup"), CHANGED
        assert hasattr(producer, "_sender"), CHANGED
        assert len(hooks) == 1, CHANGED
        producer._unregister_cleanup()
        assert hooks == [], CHANGED
        producer._sender.force_close()
        producer._sender.join(30)
        assert not producer._sender.is_alive(), CHANGED


def test_producer_gathers_for_many_partitions_and_still_finds_a_new_topic(kafka_site):
    topic, brokers = f"{kafka_site.prefix}.many", kafka_site.kafka
    with closing(KafkaAdminClient(bootstrap_servers=brokers)) as admin:
        admin.create_topics({topic: {"num_partitions": 8}}, wait_for_metadata=True)
    with closing(Producer(bootstrap_servers=brokers, max_block_ms=10_000)) as producer:
        with producer.gathering():
            first = producer.send(topic, b"needs metadata", partition=0)
        first.get(10)
        wakes, wake = [], producer._sender._client.wakeup
        producer._sender._client.wakeup = lambda: (wakes.append(threading.get_ident()), wake())
        with producer.gathering():
            sent = [producer.send(topic, b"gathered", partition=number) for number in range(8)]
        assert wakes.count(threading.get_ident()) == 1, CHANGED
        assert [each.get(10).partition for each in sent] == list(range(8))
