"""The Kafka settings, and the topics that they ask for."""

import pytest
from kafka.errors import UnknownTopicOrPartitionError

from stepwatch.config.kafka import NAMES, KafkaOptions
from stepwatch.errors import BadInputError, UsageError
from stepwatch.settings import Settings, load
from stepwatch.topics.kafka.cluster import Cluster
from stepwatch.topics.kafka.provision import find_topics
from stepwatch.topics.transport import Transport


def test_text_and_settings_give_the_same_options(monkeypatch):
    assert set(NAMES) == {n for n in Settings.model_fields if n.startswith("kafka_")}
    assert Transport.of(load()).options == KafkaOptions()
    text = {
        "kafka_security": "sasl_ssl",
        "kafka_password": "hunter2",
        "kafka_oauth_client_secret": "hunter2\n",
        "kafka_create_topics": "false",
        "kafka_replication": "3",
    }
    for name, value in text.items():
        monkeypatch.setenv(f"STEPWATCH_{name.upper()}", value)
    wanted = KafkaOptions(
        "SASL_SSL",
        password="hunter2",
        oauth_client_secret="hunter2",
        create_topics=False,
        replication=3,
    )
    assert KafkaOptions.of(text) == Transport.of(load()).options == wanted
    assert "hunter2" not in repr(wanted)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kafka_security", "hunter2"),
        ("kafka_mechanism", "hunter2"),
        ("kafka_create_topics", "hunter2"),
        ("kafka_partitions", -1),
        ("kafka_replication", 0),
        ("kafka_oauth_url", "http://login.invalid/hunter2"),
        ("kafka_oauth_url", "https://me:hunter2@login.invalid/token"),
        ("kafka_oauth_url", "https://login.invalid:hunter2/token"),
        ("kafka_oauth_url", "file:///hunter2"),
        ("kafka_oauth_extensions", "hunter2"),
        ("kafka_oauth_extensions", "auth=hunter2"),
    ],
)
def test_services_and_clients_refuse_a_value_in_the_same_words(name, value):
    with pytest.raises(BadInputError, match=f"^setting {name}: use ") as by_client:
        KafkaOptions.of({name: value})
    with pytest.raises(UsageError) as by_service:
        load(**{name: value})
    assert str(by_client.value) == str(by_service.value)
    assert "hunter2" not in str(by_client.value)


OAUTH = {"security": "SASL_SSL", "mechanism": "OAUTHBEARER"}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"security": "SSL", "ca_file": "absent.pem"}, "kafka_ca_file absent.pem"),
        ({"security": "SSL", "cert_file": "absent.pem"}, "kafka_cert_file absent.pem"),
        ({"security": "SASL_SSL", "username": "me"}, "kafka_password"),
        ({"security": "SASL_SSL", "oauth_token_file": "token"}, "kafka_mechanism=OAUTHBEARER"),
        ({"mechanism": "OAUTHBEARER"}, "kafka_security=SASL_SSL"),
        ({"security": "SASL_PLAINTEXT", "mechanism": "AWS_MSK_IAM"}, "kafka_security=SASL_SSL"),
        (OAUTH, "either kafka_oauth_url or kafka_oauth_token_file"),
        (OAUTH | {"oauth_url": "http://127.0.0.1:1", "oauth_token_file": "token"}, "either"),
        (OAUTH | {"oauth_url": "http://127.0.0.1:1"}, "kafka_oauth_client_secret"),
    ],
)
def test_unusable_settings_are_named_before_connecting(values, named):
    with pytest.raises(UsageError, match=named):
        Cluster("127.0.0.1:1", KafkaOptions(**values))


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
