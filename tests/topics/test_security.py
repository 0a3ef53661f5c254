"""TLS, SCRAM, OAUTHBEARER and ACLs, on a real broker that permits nothing by default."""

import base64
import logging
import threading
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
from kafka import KafkaAdminClient
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    ResourcePattern,
    ResourceType,
)

from stepwatch.config.kafka import KafkaOptions
from stepwatch.errors import DeniedError, UnavailableError
from stepwatch.topics.contract import topic_names
from stepwatch.topics.transport import Transport
from tests.support.broker import Broker
from tests.support.certificates import make_certificate
from tests.support.pipeline import Pipeline, make_step
from tests.support.programs import free_port, wait_until
from tests.support.token_endpoint import CLIENT_SECRET, TokenEndpoint, make_token

PASSWORD = "correct-horse-battery"


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    ca_file, _ = make_certificate(folder, "broker")
    client = make_certificate(folder, "client")
    keys = folder / "keystore.pem"
    keys.write_text((folder / "broker.key").read_text() + (folder / "broker.pem").read_text())
    sasl, mutual = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    login = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    oauth = (
        "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
        'unsecuredLoginStringClaim_sub="broker" unsecuredValidatorAllowableClockSkewMs="30000";'
    )
    broker = Broker(
        folder,
        [f"SASL_SSL://{sasl}", f"SSL://{mutual}"],
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer\n"
        "listener.security.protocol.map="
        "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL\n"
        "super.users=User:ANONYMOUS;User:CN=client\n"
        "sasl.enabled.mechanisms=SCRAM-SHA-512,OAUTHBEARER\n"
        f"listener.name.sasl_ssl.oauthbearer.sasl.jaas.config={oauth}\n"
        # With this, the broker ends a connection whose token has expired.
        "listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms=3600000\n"
        f"listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={login}\n"
        "listener.name.ssl.ssl.client.auth=required\n"
        f"ssl.keystore.type=PEM\nssl.keystore.location={keys}\n"
        f"ssl.truststore.type=PEM\nssl.truststore.location={client[0]}\n",
        ["--add-scram", f"SCRAM-SHA-512=[name=watcher,password={PASSWORD}]"],
    )
    broker.start()
    options = KafkaOptions("SASL_SSL", username="watcher", password=PASSWORD, ca_file=ca_file)
    try:
        with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
            yield SimpleNamespace(
                admin=admin, sasl=sasl, mutual=mutual, options=options, client=client
            )
    finally:
        broker.stop()


def permit(secured, kind, prefix, *operations):
    pattern = ResourcePattern(ResourceType[kind], prefix, ACLResourcePatternType.PREFIXED)
    allow = ACLPermissionType.ALLOW
    acls = [ACL("User:watcher", "*", ACLOperation[name], allow, pattern) for name in operations]
    assert not secured.admin.create_acls(acls)["failed"]


def make_topics(secured, prefix):
    secured.admin.create_topics(list(topic_names(prefix).values()), wait_for_metadata=True)


def transport(secured, site, **changes):
    return Transport(secured.sasl, site.data, site.prefix, replace(secured.options, **changes))


def test_documented_acls_suffice_and_no_secret_is_logged(secured, site, caplog):
    permit(secured, "TOPIC", site.prefix, "READ", "WRITE")
    permit(secured, "GROUP", site.prefix, "READ")
    make_topics(secured, site.prefix)
    with (
        caplog.at_level(logging.DEBUG),
        closing(Pipeline(site.data, transport(secured, site))) as pipeline,
    ):
        pipeline.send_steps([make_step(1), make_step(2)])
        assert pipeline.value("SELECT count(*) FROM steps") == 2

        def mirrored():
            pipeline.drain()
            return secured.admin.list_group_offsets(site.prefix)[site.prefix]

        assert sum(at.offset for at in wait_until(mirrored).values()) == 1
    assert "Bootstrap complete" in caplog.text
    for secret in (PASSWORD, base64.b64encode(PASSWORD.encode()).decode(), "n=watcher"):
        assert secret not in caplog.text + repr(pipeline.transport)


def test_each_missing_permission_is_named(secured, site, caplog):
    ours = transport(secured, site)
    with pytest.raises(DeniedError, match=f"'watcher' to describe the topics {site.prefix}"):
        ours.publisher()
    permit(secured, "TOPIC", site.prefix, "DESCRIBE")
    with pytest.raises(DeniedError, match=f"create the missing topics .*{site.prefix}.steps"):
        ours.publisher()
    make_topics(secured, site.prefix)
    with closing(Pipeline(site.data, ours)) as pipeline:
        with pytest.raises(DeniedError, match="to write to the topics"):
            pipeline.send_steps([make_step()])
        permit(secured, "TOPIC", site.prefix, "WRITE")
        with pytest.raises(DeniedError, match="to read the topics"):
            pipeline.send_steps([make_step()])
        permit(secured, "TOPIC", site.prefix, "READ")
        pipeline.drain()
        assert pipeline.value("SELECT count(*) FROM steps") == 1
    assert f"to read the group '{site.prefix}'" in caplog.text


def test_wrong_password_gives_one_line(secured, site):
    env = {
        "STEPWATCH_KAFKA": secured.sasl,
        "STEPWATCH_KAFKA_SECURITY": "sasl_ssl",
        "STEPWATCH_KAFKA_USERNAME": "watcher",
        "STEPWATCH_KAFKA_PASSWORD": "wrong-guess",
        "STEPWATCH_KAFKA_CA_FILE": secured.options.ca_file,
    }
    [line] = site.run("consumer", "--drain", env=env, status=1).stderr.splitlines()
    assert "refused the login of 'watcher'" in line
    assert "wrong-guess" not in line


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"ca_file": None}, "cannot trust the certificate .* check kafka_ca_file"),
        ({"security": "PLAINTEXT"}, "kafka_security=PLAINTEXT suits this port"),
        ({"mechanism": "SCRAM-SHA-256"}, "check .*kafka_mechanism"),
    ],
)
def test_failed_connection_is_explained_and_leaves_no_thread(
    secured, site, monkeypatch, changes, advice
):
    if "mechanism" not in changes:
        # These two are found out only after a time-out.
        monkeypatch.setattr("stepwatch.topics.kafka.cluster.CONNECT_MS", 500)
    before = set(threading.enumerate())
    with pytest.raises(UnavailableError, match=advice):
        transport(secured, site, **changes).publisher()
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_client_certificate_is_a_login(secured, site):
    certificate, key = secured.client
    ours = transport(secured, site, security="SSL", cert_file=certificate, key_file=key)
    with closing(replace(ours, kafka=secured.mutual).reader()) as reader:
        assert len(reader.extents()) == 16


@pytest.fixture
def endpoint():
    with closing(TokenEndpoint()) as endpoint:
        yield endpoint


def oauth_settings(secured, site, settings):
    permit(secured, "TOPIC", site.prefix, "READ", "WRITE")
    permit(secured, "GROUP", site.prefix, "READ")
    make_topics(secured, site.prefix)
    return {"kafka_security": "sasl_ssl", "kafka_ca_file": secured.options.ca_file, **settings}


def test_connections_outlive_their_tokens_and_no_token_is_logged(secured, site, endpoint, caplog):
    endpoint.seconds = 4
    options = KafkaOptions.of(oauth_settings(secured, site, endpoint.settings()))
    ours = Transport(secured.sasl, site.data, site.prefix, options)
    with caplog.at_level(logging.DEBUG), closing(Pipeline(site.data, ours)) as pipeline:
        pipeline.send_steps([make_step(1)])
        # The idle producer asks for these by itself, so its first token is then long expired.
        count = len(endpoint.issued)
        wait_until(lambda: len(endpoint.issued) >= count + 2)
        endpoint.seconds = 600
        pipeline.send_steps([make_step(2)])
        assert pipeline.value("SELECT count(*) FROM steps") == 2
    assert "Bootstrap complete" in caplog.text
    for secret in (CLIENT_SECRET, *endpoint.issued):
        assert secret not in caplog.text + repr(ours)


def test_job_without_pydantic_publishes_with_a_token(secured, site, endpoint):
    settings = oauth_settings(secured, site, endpoint.settings()) | {"kafka": secured.sasl}
    env = {f"STEPWATCH_{name.upper()}": value for name, value in settings.items()}
    program = """
        import sys
        sys.modules["pydantic"] = None
        import stepwatch
        with stepwatch.init("train") as run, run.step():
            pass
    """
    assert site.job(program, env=env).wait(120) == 0
    with closing(Pipeline(site.data, transport(secured, site))) as pipeline:
        pipeline.drain()
        assert pipeline.tuples("SELECT job FROM steps") == [("train",)]


def test_expired_token_in_a_file_is_refused_until_it_is_replaced(secured, site, tmp_path):
    path = tmp_path / "token"
    path.write_text(expired := make_token(-50))
    values = {"kafka_mechanism": "oauthbearer", "kafka_oauth_token_file": path}
    options = KafkaOptions.of(oauth_settings(secured, site, values))
    ours = Transport(secured.sasl, site.data, site.prefix, options)
    with pytest.raises(UnavailableError, match=r"refused the login of the token in .*expiry") as no:
        ours.reader()
    assert expired not in str(no.value)
    path.write_text(make_token(600) + "\n")
    with closing(ours.reader()) as reader:
        assert len(reader.extents()) == 4
