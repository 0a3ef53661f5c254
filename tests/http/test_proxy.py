"""A front that passes requests on to a second real server."""

import asyncio
import hashlib
import random
import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from stepwatch.http.app import listen, local_url, make_app, make_front, serving
from stepwatch.http.proxy import Proxy
from stepwatch.settings import load

NOISE = random.Random(1).randbytes(3 << 20)


def make_routes(hung_up):
    router = APIRouter()

    @router.post("/echo/{rest:path}")
    async def echo(request: Request):
        return {
            "digest": hashlib.sha256(await request.body()).hexdigest(),
            "peer": request.client.host,
            "scheme": request.url.scheme,
            "host": request.headers["host"],
            "target": request.scope["raw_path"] + b"?" + request.scope["query_string"],
        }

    @router.api_route("/cookies", methods=["GET", "HEAD"])
    async def cookies():
        response = Response(NOISE)
        response.set_cookie("a", "1")
        response.set_cookie("b", "2")
        return response

    @router.get("/stream")
    async def stream(breaks: bool = False):
        async def chunks():
            try:
                yield b"first"
                if breaks:
                    raise RuntimeError("the store is gone")
                await asyncio.Event().wait()
            finally:
                hung_up.set()

        return StreamingResponse(chunks())

    return router


@pytest.fixture(scope="module")
def servers():
    settings, hung_up = load(admin_token="secret"), threading.Event()
    with ExitStack() as stack:
        outer, inner = (stack.enter_context(listen("127.0.0.1:0")) for _ in range(2))
        behind = make_app(settings, [make_routes(hung_up)], lambda: None)
        front = make_front(settings, APIRouter(), Proxy(inner.getsockname(), "the consumer"))
        stack.enter_context(serving(behind, inner, "127.0.0.1"))
        stack.enter_context(serving(front, outer))
        yield SimpleNamespace(url=local_url(outer), hung_up=hung_up)


def connect(url, local_address=None):
    transport = httpx.HTTPTransport(local_address=local_address)
    headers = {"Authorization": "Bearer secret"}
    return httpx.Client(base_url=url, transport=transport, headers=headers, timeout=60)


@pytest.fixture
def http(servers):
    with connect(servers.url) as http:
        yield http


def test_request_arrives_as_it_was_sent(http):
    for content in (NOISE, iter([NOISE[:9], NOISE[9:]])):
        seen = http.post("/echo/a%2Fb?q=%20+", content=content, headers={"Host": "a.test"}).json()
        assert seen["digest"] == hashlib.sha256(NOISE).hexdigest()
        assert (seen["host"], seen["target"]) == ("a.test", "/echo/a%2Fb?q=%20+")


def test_peer_is_the_caller_unless_a_local_proxy_names_another(servers, http):
    claims = {"X-Forwarded-For": "192.0.2.7", "X-Forwarded-Proto": "https"}
    seen = http.post("/echo/", headers=claims).json()
    assert (seen["peer"], seen["scheme"]) == ("192.0.2.7", "https")
    with connect(servers.url, "127.0.0.2") as other:
        seen = other.post("/echo/", headers=claims).json()
    assert (seen["peer"], seen["scheme"]) == ("127.0.0.2", "http")


def test_answer_arrives_whole_with_its_headers(http):
    assert http.head("/cookies").headers["Content-Length"] == str(len(NOISE))
    answer = http.get("/cookies")
    assert (answer.content == NOISE, dict(answer.cookies)) == (True, {"a": "1", "b": "2"})
    assert len(answer.headers.get_list("Date")) == 1


def test_guards_hold(http):
    assert http.get("/cookies", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert http.post("/echo/", content=(bytes(1 << 20) for _ in range(17))).status_code == 413


def test_stream_flows_at_once_and_ends_when_its_reader_hangs_up(servers, http):
    servers.hung_up.clear()
    with http.stream("GET", "/stream") as answer:
        chunks = answer.iter_raw()
        assert next(chunks) == b"first"
        assert not servers.hung_up.is_set()
    assert servers.hung_up.wait(60)


def test_stream_that_breaks_off_does_not_look_whole(http):
    with pytest.raises(httpx.RemoteProtocolError):
        http.get("/stream?breaks=true")


def test_server_that_ends_before_it_answers_gives_503():
    with listen("127.0.0.1:0") as outer, socket.create_server(("127.0.0.1", 0)) as inner:
        front = make_front(load(), APIRouter(), Proxy(inner.getsockname(), "the consumer"))
        threading.Thread(target=lambda: inner.accept()[0].close()).start()
        with serving(front, outer), connect(local_url(outer)) as http:
            answer = http.get("/")
    assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
    assert "the consumer" in answer.json()["detail"]
