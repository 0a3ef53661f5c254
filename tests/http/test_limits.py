"""Limits and a full queue, on a real server whose topics can be made to stall or fail."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import zstandard
from fastapi import HTTPException
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.client.delivery.destination import Destination
from stepwatch.client.delivery.http import GatewayPublisher
from stepwatch.client.delivery.retry import with_retries
from stepwatch.client.delivery.shipper import Shipper
from stepwatch.client.delivery.spool import Spool
from stepwatch.errors import BadInputError, BusyError
from stepwatch.http.bodies import MOST_DEPTH, BodyLimits, check_nesting
from stepwatch.http.rates import Rates
from stepwatch.web.api.maintenance import maintenance_routes
from stepwatch.wire.envelope import MAX_PAYLOAD_BYTES, Sealer
from tests.support.gateway import gateway, seal, send
from tests.support.programs import wait_until


def test_large_body_is_refused_before_it_is_sent_or_as_it_comes():
    with gateway(maintenance_routes(None, None)) as (http, _):
        for path in ("/v1/envelopes", "/v1/operations", "/v1/delete"):
            with socket.create_connection(("127.0.0.1", http.base_url.port), 30) as connection:
                head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {1 << 28}"
                connection.sendall(f"{head}\r\n\r\n".encode())
                assert connection.recv(12) == b"HTTP/1.1 413"
        for path in ("/v1/operations?job=j", "/v1/delete"):
            answer = http.post(path, content=(b" " * (1 << 20) for _ in range(17)))
            assert answer.status_code == 413
            assert "16 MiB" in answer.text


@pytest.mark.parametrize(("token", "status"), [("wrong", 401), ("p", 413)])
def test_refusal_reaches_a_caller_that_sends_its_whole_body_and_wants_no_keep_alive(token, status):
    """As nginx and urllib do. The body is larger than the sockets' buffers."""
    with gateway(publish_token="p") as (http, _):
        headers = {"Authorization": f"Bearer {token}"}
        request = Request(f"{http.base_url}/v1/operations?job=j", bytes(1 << 26), headers)
        with pytest.raises(HTTPError) as refusal:
            urlopen(request, timeout=30)
        with refusal.value as answer:
            assert (answer.status, answer.headers["Connection"]) == (status, "close")
            assert "detail" in json.load(answer)


def test_bomb_deep_json_and_long_name_never_reach_the_topics():
    with gateway(maintenance_routes(None, None)) as (http, topics):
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


def test_body_that_stops_arriving_is_refused_and_no_other():
    async def main():
        limits, silent, ready = BodyLimits(0.01), asyncio.Queue(), asyncio.Queue()
        for _ in range(2):
            waits = [asyncio.create_task(limits.apply(silent.get, 9, False)()) for _ in range(2)]
            ready.put_nowait({"body": b"whole"})
            assert await limits.apply(ready.get, 9, False)() == {"body": b"whole"}
            await asyncio.sleep(0)
            waits[0].cancel()
            with pytest.raises(HTTPException, match="408"):
                await waits[1]
            assert waits[0].cancelled()

    asyncio.run(main())


@pytest.mark.parametrize(
    "start",
    [
        b"GET /healthz?",
        b"GET /healthz HTTP/1.1\r\nCookie: ",
        b"POST /v1/envelopes HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nTrailer: ",
    ],
)
def test_endless_headers_are_refused(start):
    with (
        gateway() as (http, _),
        socket.create_connection(("127.0.0.1", http.base_url.port), 30) as connection,
        pytest.raises(ConnectionError),
    ):
        connection.sendall(start + b"a" * (1 << 26))


def test_offer_of_another_protocol_is_ignored_and_the_body_read():
    with gateway() as (http, topics):
        http.headers.update({"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"})
        sealer = Sealer()
        assert [send(http, seal(sealer)).status_code for _ in range(2)] == [200, 200]
        assert topics.sequences == [1, 2]
