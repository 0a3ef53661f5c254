"""What Stepwatch uses of kafka-python that is not public. A failure here means: do not upgrade."""

import ast
from contextlib import closing
from pathlib import Path

from kafka import KafkaConsumer, KafkaProducer, TopicPartition

import stepwatch.topics.kafka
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
    assert used <= {"_subscription", "_unregister_cleanup", "_sender"}, "test the new one here"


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
