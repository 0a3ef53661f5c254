"""The IAM login, with dummy keys. Amazon's broker cannot be run, so a stand-in takes the login."""

import json
import logging
import os
import struct
import sys
import threading
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import urlencode

import pytest
from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from stepwatch.config.kafka import KafkaOptions
from stepwatch.errors import DeniedError, UnavailableError, UsageError
from stepwatch.topics.kafka.login import choose_login
from stepwatch.topics.transport import Transport
from tests.support.certificates import make_server_tls

IAM = {"kafka_security": "sasl_ssl", "kafka_mechanism": "aws_msk_iam"}
REGION = "eu-west-1"
HANDSHAKE, API_VERSIONS, AUTHENTICATE = 17, 18, 36


@pytest.fixture(autouse=True)
def credentials_file(monkeypatch, tmp_path):
    """botocore's only source of credentials. It does not exist yet."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", REGION)
    for name in ("AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path / "credentials"


class RefusingBroker(StreamRequestHandler):
    """Speaks Kafka's protocol as far as the login, which it notes and refuses."""

    def handle(self):
        while size := self.rfile.read(4):
            request = self.rfile.read(int.from_bytes(size))
            key, version = struct.unpack_from(">hh", request)
            if key == API_VERSIONS:
                offered = [(3, 0, 9), (HANDSHAKE, 0, 1), (API_VERSIONS, 0, 0), (AUTHENTICATE, 0, 0)]
                answer = struct.pack(">hi", 35 if version else 0, len(offered))
                answer += b"".join(struct.pack(">hhh", *api) for api in offered)
            elif key == HANDSHAKE:
                answer = struct.pack(">hih", 0, 1, 11) + b"AWS_MSK_IAM"
            else:
                self.server.logins.append(json.loads(request[request.index(b'{"') :]))
                answer = struct.pack(">hhi", 58, -1, 0)
            self.wfile.write((len(answer) + 4).to_bytes(4) + request[4:8] + answer)


@pytest.fixture
def msk(tmp_path):
    tls, ca_file = make_server_tls(tmp_path)
    with ThreadingTCPServer(("127.0.0.1", 0), RefusingBroker) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.logins, server.daemon_threads = [], True
        options = KafkaOptions.of(IAM | {"kafka_ca_file": ca_file})
        server.transport = Transport(
            f"127.0.0.1:{server.server_address[1]}", tmp_path, "x", options
        )
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def sign_with_botocore(login, keys):
    names = ("Algorithm", "Credential", "Date", "Expires", "Security-Token", "SignedHeaders")
    query = {f"X-Amz-{name}": login[f"x-amz-{name.lower()}"] for name in names}
    query["Action"] = "kafka-cluster:Connect"
    request = AWSRequest("GET", f"https://127.0.0.1/?{urlencode(query)}")
    request.context["timestamp"] = login["x-amz-date"]
    signer = SigV4QueryAuth(keys, "kafka-cluster", REGION)
    text = signer.string_to_sign(request, signer.canonical_request(request))
    return signer.signature(text, request)


def test_each_login_is_signed_with_the_keys_of_the_moment(msk, credentials_file, caplog):
    caplog.set_level(logging.DEBUG)
    for name in ("first", "renewed"):
        keys = Credentials(f"dummy-{name}-id", f"dummy-{name}-secret", f"dummy-{name}-session")
        credentials_file.write_text(
            f"[default]\naws_access_key_id={keys.access_key}\n"
            f"aws_secret_access_key={keys.secret_key}\naws_session_token={keys.token}\n"
        )
        with pytest.raises(DeniedError, match=r"AWS identity: .*kafka-cluster:Connect") as raised:
            msk.transport.publisher()
        told, login = caplog.text + str(raised.value), msk.logins[-1]
        assert login["x-amz-credential"].startswith(keys.access_key)
        assert login["x-amz-signature"] == sign_with_botocore(login, keys)
        for secret in (keys.secret_key, keys.token, login["x-amz-signature"]):
            assert secret not in told


def test_what_is_missing_is_named_before_connecting(credentials_file, monkeypatch):
    login = choose_login(KafkaOptions.of(IAM))
    with pytest.raises(DeniedError, match="found no AWS credentials"):
        login.prepare()
    credentials_file.write_text("dummy-secret-on-a-broken-line\n")
    with pytest.raises(UnavailableError, match="cannot load the AWS credentials") as raised:
        login.prepare()
    assert "dummy-secret" not in str(raised.value)
    credentials_file.unlink()
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    with pytest.raises(DeniedError, match="set AWS_DEFAULT_REGION"):
        login.prepare()
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with pytest.raises(UsageError, match="pip install botocore"):
        choose_login(KafkaOptions.of(IAM))
