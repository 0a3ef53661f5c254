"""Passes requests on to another process of the same server, and streams its answers back."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import httptools
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from stepwatch.errors import UnavailableError

_READ_BYTES = 256 << 10
# Each hop sets these for itself.
_NOT_ASKED = (b"connection", b"expect", b"upgrade", b"x-forwarded-for", b"x-forwarded-proto")
_NOT_ANSWERED = (b"connection", b"date", b"server", b"transfer-encoding")


class Proxy:
    """An ASGI app. Each request has a connection of its own, which ends if its caller hangs up.

    Raises `UnavailableError` if no answer begins. An answer that breaks off is broken off here too.
    """

    def __init__(self, address: tuple[str, int], name: str) -> None:
        self._address = address
        self._name = name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reader, writer = await asyncio.open_connection(*self._address, limit=_READ_BYTES)
        except OSError as error:
            raise UnavailableError(f"cannot reach {self._name}: {error.strerror}") from error
        tasks = (
            asyncio.create_task(_pass_request(scope, receive, writer)),
            asyncio.create_task(self._pass_answer(scope, reader, send)),
        )
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            # A caller hangs up as soon as it has the whole answer, and that is no error.
            errors = [task.exception() for task in reversed(tasks) if task in done]
            if errors[0]:
                raise errors[0]
        finally:
            for task in tasks:
                task.cancel()
            writer.transport.abort()

    async def _pass_answer(self, scope: Scope, reader: asyncio.StreamReader, send: Send) -> None:
        answer = _Answer(has_body=scope["method"] != "HEAD")
        with suppress(ConnectionError):
            while not answer.is_complete and (data := await reader.read(_READ_BYTES)):
                for message in answer.parse(data):
                    await send(message)
        if not answer.has_begun:
            raise UnavailableError(f"{self._name} ended before it answered")


async def _pass_request(scope: Scope, receive: Receive, writer: asyncio.StreamWriter) -> None:
    """Then waits for the caller to hang up, and raises `ClientDisconnect`."""
    is_chunked = any(name == b"transfer-encoding" for name, _ in scope["headers"])
    data = _write_head(scope)
    while (message := await receive())["type"] == "http.request":
        body = message.get("body", b"")
        data += b"%x\r\n%b\r\n" % (len(body), body) if is_chunked and body else body
        if is_chunked and not message.get("more_body"):
            data += b"0\r\n\r\n"
        # An answer may come before the whole body is read, and the connection then closes.
        if not writer.is_closing():
            writer.write(data)
            with suppress(ConnectionError):
                await writer.drain()
        data = b""
    raise ClientDisconnect


def _write_head(scope: Scope) -> bytes:
    target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    headers = [header for header in scope["headers"] if header[0] not in _NOT_ASKED]
    headers.append((b"x-forwarded-proto", scope["scheme"].encode()))
    if scope.get("client"):
        headers.append((b"x-forwarded-for", scope["client"][0].encode("latin-1")))
    lines = [b"%b %b HTTP/1.1" % (scope["method"].encode(), target)]
    return b"\r\n".join([*lines, *(b"%b: %b" % header for header in headers), b"\r\n"])


class _Answer:
    """Turns an answer's bytes into ASGI messages. The parser calls the `on_` methods."""

    def __init__(self, has_body: bool) -> None:
        self.has_begun = self.is_complete = False
        self._has_body = has_body
        self._parser = httptools.HttpResponseParser(self)
        self._headers: list[tuple[bytes, bytes]] = []
        self._messages: list[Message] = []

    def parse(self, data: bytes) -> list[Message]:
        self._messages = []
        self._parser.feed_data(data)
        return self._messages

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() not in _NOT_ANSWERED:
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        self.has_begun, status = True, self._parser.get_status_code()
        start = {"type": "http.response.start", "status": status, "headers": self._headers}
        self._messages.append(start)
        if not self._has_body:
            self.on_message_complete()

    def on_body(self, body: bytes) -> None:
        self._messages.append({"type": "http.response.body", "body": body, "more_body": True})

    def on_message_complete(self) -> None:
        if not self.is_complete:
            self.is_complete = True
            self._messages.append({"type": "http.response.body"})


def appending(send: Send, make_text: Callable[[], bytes]) -> Send:
    """Adds text to the end of an answer whose status is 200."""
    text = b""

    async def send_with_text(message: Message) -> None:
        nonlocal text
        if message["type"] == "http.response.start":
            if message["status"] == 200:
                text = make_text()
                message["headers"] = [h for h in message["headers"] if h[0] != b"content-length"]
        elif not message.get("more_body"):
            message["body"] = message.get("body", b"") + text
        await send(message)

    return send_with_text
