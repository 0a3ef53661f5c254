"""Limits and a full queue, on a real server whose topics can be made to stall or fail."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial

import httpx
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.client.delivery.destination import Destination
from stepwatch.client.delivery.http import GatewayPublisher
from stepwatch.client.delivery.retry import with_retries
from stepwatch.client.delivery.shipper import Shipper
from stepwatch.client.delivery.spool import Spool
from stepwatch.errors import BadInputError, BusyError, UnavailableError
from stepwatch.gateway.intake import intake_routes
from stepwatch.gateway.readiness import WatchedPublisher
from stepwatch.http.app import listen, local_url, make_app, serving
from stepwatch.http.bodies import MOST_DEPTH, check_nesting
from stepwatch.http.metrics import make_registry, metrics_routes
from stepwatch.http.rates import Rates
from stepwatch.settings import load
from stepwatch.topics.contract import Partition, Position
from stepwatch.web.api.upkeep import upkeep_routes
from stepwatch.wire.envelope import MAX_PAYLOAD_BYTES, Origin, Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.programs import wait_until


class Topics:
    def __init__(self):
        self.flowing = threading.Event()
        self.flowing.set()
        self.is_down = False
        self.sequences = []

    def probe(self):
        if self.is_down:
            raise UnavailableError("broker-7 is away")

    def publish(self, envelopes):
        self.probe()
        self.sequences += [envelope.sequence for envelope in envelopes]
        assert self.flowing.wait(60)
        return [Position(Partition("steps", 0), 0)]

    def close(self):
        self.flowing.set()


@contextmanager
def gateway(**given):
    topics, registry, settings = Topics(), make_registry(), load(**given)
    publisher = WatchedPublisher(topics, topics.probe)
    routers = [intake_routes(publisher, registry, settings), metrics_routes(registry)]
    routers.append(upkeep_routes(None, None))
    app = make_app(settings, routers, lambda: publisher.problem, lone_gateway=True)
    with ExitStack() as stack:
        listener = stack.enter_context(listen("127.0.0.1:0"))
        stack.enter_context(serving(app, listener))
        http = httpx.Client(base_url=local_url(listener), trust_env=False, timeout=60)
        stack.enter_context(http)
        stack.enter_context(closing(publisher))
        yield http, topics


def seal(sealer=None, payload=None):
    envelope = (sealer or Sealer()).seal(Origin("j", "r"), TOPIC_STEPS, Payload())
    if payload is not None:
        envelope.payload = payload
    return envelope


def send(http, envelope):
    return http.post("/v1/envelopes", content=envelope.SerializeToString())


def test_large_body_is_refused_before_it_is_sent_or_as_it_comes():
    with gateway() as (http, _):
        for path in ("/v1/envelopes", "/v1/operations", "/v1/delete"):
            with socket.create_connection(("127.0.0.1", http.base_url.port), 30) as connection:
                head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {1 << 28}"
                connection.sendall(f"{head}\r\n\r\n".encode())
                assert connection.recv(12) == b"HTTP/1.1 413"
        for path in ("/v1/operations?job=j", "/v1/delete"):
            answer = http.post(path, content=(b" " * (1 << 20) for _ in range(17)))
            assert answer.status_code == 413
            assert "16 MiB" in answer.text


def test_bomb_deep_json_and_long_name_never_reach_the_topics():
    with gateway() as (http, topics):
        bomb = seal(payload=zstandard.compress(bytes(MAX_PAYLOAD_BYTES + 1), 1))
        answers = {
            "128 MiB": send(http, bomb),
            "256 characters": http.post(f"/v1/operations?job={'j' * 257}", json={}),
            "nested": http.post("/v1/operations?job=j", content="[" * 100_000),
            "64 deep": http.post("/v1/delete", content='{"a":' * 100_000),
        }
        for reason, answer in answers.items():
            assert answer.status_code == 400
            assert reason in answer.text
        assert topics.sequences == []


@given(st.text('[]{}"\\a'), st.integers(MOST_DEPTH - 2, MOST_DEPTH + 2))
def test_nesting_counts_no_bracket_inside_a_string(text, depth):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    with pytest.raises(BadInputError) if depth > MOST_DEPTH else nullcontext():
        check_nesting(json.dumps(value).encode())


@pytest.mark.parametrize(
    ("limit", "waiting", "size"),
    [({"intake_requests": 45}, 45, 10), ({"intake_buffer_mb": 1}, 2, 400_000)],
)
def test_stalled_topics_fill_the_queue_and_nothing_else(limit, waiting, size):
    with ThreadPoolExecutor(waiting) as pool, gateway(**limit) as (http, topics):
        topics.flowing.clear()
        envelope = seal(payload=bytes(size))
        held = [pool.submit(send, http, envelope) for _ in range(waiting)]
        wait_until(lambda: len(topics.sequences) == waiting)
        refused = send(http, envelope)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "2")
        assert http.get("/metrics").status_code == http.get("/healthz").status_code == 200
        topics.flowing.set()
        assert {answer.result().status_code for answer in held} == {200}
        assert send(http, envelope).status_code == 200


def test_rate_is_per_peer_and_forgets_the_quietest():
    rates = Rates(2, most_peers=2)
    assert [rates.admits("a", 0) for _ in range(3)] == [True, True, False]
    assert [rates.admits("a", 0.5) for _ in range(2)] == [True, False]
    assert all(rates.admits(peer, 0.5) for peer in "bca")


def test_shipper_and_commands_wait_out_a_rate_limit(tmp_path):
    with gateway(requests_per_second=2) as (http, topics):
        destination, sealer = Destination("url", str(http.base_url)), Sealer()
        spool = Spool(tmp_path, destination, 1 << 20)
        for _ in range(4):
            spool.add(seal(sealer), 1)
        Shipper(spool, destination).close(None)
        assert topics.sequences == [1, 2, 3, 4]
        waits = []
        with closing(GatewayPublisher(destination.address)) as publisher:
            while not waits:
                with_retries(partial(publisher.publish, [seal(sealer)]), waits.append)
        assert isinstance(waits[0], BusyError)
        assert "429" in str(waits[0])
        assert topics.sequences == list(range(1, seal(sealer).sequence))


def test_readiness_follows_an_outage_and_tells_strangers_nothing():
    with gateway(publish_token="p") as (http, topics):
        stranger = partial(http.get, headers={"Authorization": ""})
        http.headers["Authorization"] = "Bearer p"
        assert (stranger("/metrics").status_code, http.get("/metrics").status_code) == (401, 200)
        topics.is_down = True
        assert send(http, seal()).status_code == 503
        assert "broker-7" in http.get("/readyz").text
        assert stranger("/readyz").json() == {"detail": "not ready"}
        topics.is_down = False
        wait_until(lambda: stranger("/readyz").status_code == 200)
