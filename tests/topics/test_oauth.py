"""Getting and renewing tokens. test_security.py shows them to a real broker."""

import ssl
import traceback
from contextlib import closing
from types import SimpleNamespace

import pytest

from stepwatch.config.kafka import KafkaOptions
from stepwatch.errors import DeniedError, UnavailableError
from stepwatch.topics.kafka.login import choose_login
from stepwatch.topics.kafka.oauth import EndpointTokens, FileTokens
from tests.support.certificates import make_server_tls
from tests.support.token_endpoint import CLIENT_SECRET, TokenEndpoint


@pytest.fixture
def endpoint():
    with closing(TokenEndpoint()) as endpoint:
        yield endpoint


@pytest.fixture
def clock():
    return SimpleNamespace(now=1000.0)


def open_tokens(endpoint, clock, **changes):
    options = KafkaOptions.of(endpoint.settings() | changes)
    return EndpointTokens(options, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), lambda: clock.now)


def test_token_is_reused_for_half_of_its_life(endpoint, clock):
    tokens = open_tokens(endpoint, clock, kafka_oauth_scope="kafka write")
    given = []
    for clock.now in (1000, 1299, 1301):
        given.append(tokens.token())
    first, second = endpoint.issued
    assert given == [first, first, second]
    assert endpoint.forms[0] == {"grant_type": "client_credentials", "scope": "kafka write"}
    tokens.forget()
    assert tokens.token() == endpoint.issued[2]


def test_token_is_used_to_its_end_while_the_endpoint_is_down(endpoint, clock):
    tokens = open_tokens(endpoint, clock)
    first = tokens.token()
    endpoint.answer, clock.now = (503, b"busy"), 1590
    assert [tokens.token() for _ in range(5)] == [first] * 5
    assert len(endpoint.forms) == 2
    clock.now = 1601
    with pytest.raises(UnavailableError, match="answered 503"):
        tokens.token()
    endpoint.answer, clock.now = None, 1610
    assert tokens.token() == endpoint.issued[1]


@pytest.mark.parametrize(("stated", "seconds"), [("3599", 3599), (None, 60), ("soon", 60)])
def test_life_may_be_text_or_unstated(endpoint, clock, stated, seconds):
    endpoint.answer = 200, {"access_token": "abc", "expires_in": stated}
    tokens = open_tokens(endpoint, clock)
    for age, asked in ((0, 1), (seconds / 2 - 1, 1), (seconds / 2 + 1, 2)):
        clock.now = 1000 + age
        assert (tokens.token(), len(endpoint.forms)) == ("abc", asked)


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (None, DeniedError, r"refused the client 'watcher' \(invalid_client\)"),
        ((400, {"error": "wrong-guess"}), DeniedError, r"\(400\): check kafka_oauth_client_id"),
        ((307, b""), UnavailableError, "answered 307 with no token"),
        ((200, b"<html>wrong-guess"), UnavailableError, "answered 200 with no token"),
        ((200, {"access_token": "wrong-guess\x01a=b"}), UnavailableError, "with no token"),
        ((200, ["wrong-guess"]), UnavailableError, "with no token"),
    ],
)
def test_bad_answer_is_explained_but_not_quoted_or_followed(endpoint, clock, answer, kind, words):
    endpoint.answer = answer
    tokens = open_tokens(endpoint, clock, kafka_oauth_client_secret="wrong-guess")
    with pytest.raises(kind, match=words) as raised:
        tokens.token()
    assert "wrong-guess" not in "".join(traceback.format_exception(raised.value))
    assert len(endpoint.forms) == 1


def test_endpoints_certificate_is_checked_against_kafka_ca_file(tmp_path):
    tls, ca_file = make_server_tls(tmp_path)
    with closing(TokenEndpoint(tls)) as endpoint:
        values = endpoint.settings() | {"kafka_security": "sasl_ssl"}
        with pytest.raises(UnavailableError, match=r"cannot get a token .*certificate verify"):
            choose_login(KafkaOptions.of(values)).prepare()
        assert endpoint.forms == []
        settings = choose_login(KafkaOptions.of(values | {"kafka_ca_file": ca_file})).prepare()
    assert settings["sasl_oauth_token_provider"].token() == endpoint.issued[0]
    assert CLIENT_SECRET not in repr(settings)


def test_file_is_read_at_each_login(tmp_path):
    path = tmp_path / "token"
    tokens = FileTokens(KafkaOptions(oauth_token_file=str(path), oauth_extensions="a=1, pool=x=y"))
    with pytest.raises(UnavailableError, match="cannot read kafka_oauth_token_file"):
        tokens.token()
    for token in ("first", "second"):
        path.write_text(f"{token}\n")
        assert tokens.token() == token
    for content in (b"", b"two words", b"\xff"):
        path.write_bytes(content)
        with pytest.raises(UnavailableError, match="must hold one token"):
            tokens.token()
    assert tokens.extensions() == {"a": "1", "pool": "x=y"}
