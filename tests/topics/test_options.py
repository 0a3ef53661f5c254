"""The Kafka settings, and the topics that they ask for."""

import pytest
from kafka.errors import UnknownTopicOrPartitionError

from stepwatch.config.kafka import KafkaOptions
from stepwatch.settings import Settings, load
from stepwatch.topics.kafka.cluster import Cluster
from stepwatch.topics.kafka.provision import find_topics
from stepwatch.topics.transport import Transport


def test_text_and_settings_give_the_same_options(monkeypatch):
    assert set(KafkaOptions.NAMES) == {n for n in Settings.model_fields if n.startswith("kafka_")}
    assert Transport.of(load()).options == KafkaOptions()
    text = {
        "kafka_security": "sasl_ssl",
        "kafka_password": "hunter2",
        "kafka_create_topics": "false",
        "kafka_replication": "3",
    }
    for name, value in text.items():
        monkeypatch.setenv(f"STEPWATCH_{name.upper()}", value)
    wanted = KafkaOptions("SASL_SSL", password="hunter2", create_topics=False, replication=3)
    assert KafkaOptions.of(text) == Transport.of(load()).options == wanted
    assert "hunter2" not in repr(wanted)


@pytest.mark.parametrize("name", ["kafka_security", "kafka_create_topics", "kafka_partitions"])
def test_unusable_value_is_named(name):
    with pytest.raises(ValueError, match=name):
        KafkaOptions.of({name: "-1"})


class EmptyCluster:
    """Stands in for the admin client of a cluster with enough brokers."""

    def __init__(self, default_replication):
        self.default_replication = default_replication
        self.made = {}

    def describe_topics(self, names):
        unknown = UnknownTopicOrPartitionError.errno
        return [{"name": n, "error_code": 0 if n in self.made else unknown} for n in names]

    def create_topics(self, plans, validate_only, raise_errors):
        if not validate_only:
            self.made |= plans
        return {"topics": [{"error_code": 0, "replication_factor": self.default_replication}]}

    def wait_for_topics(self, names, timeout_ms):
        assert set(names) <= set(self.made)


@pytest.mark.parametrize(
    ("asked", "default", "in_sync"), [(3, 1, "2"), (None, 3, "2"), (2, 3, None), (None, 1, None)]
)
def test_three_replicas_need_two_in_sync(asked, default, in_sync):
    admin = EmptyCluster(default)
    find_topics(Cluster("127.0.0.1:1", KafkaOptions(replication=asked)), admin, ["steps"])
    assert admin.made["steps"].get("configs", {}).get("min.insync.replicas") == in_sync
