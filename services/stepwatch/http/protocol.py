"""uvicorn's httptools protocol, with what it lacks for real clients and proxies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MOST_HEAD_BYTES = 64 << 10


class _Parser(httptools.HttpRequestParser):
    """Parses a request that offers another protocol again, without the offer."""

    head_without_upgrade = b""

    def feed_data(self, data: Any) -> None:
        while True:
            try:
                return super().feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                head, self.head_without_upgrade = self.head_without_upgrade, b""
                if not head:
                    raise
                data = head + data[upgrade.args[0] :]


class _Transport(NamedTuple):
    """What uvicorn uses of a transport to answer a request."""

    write: Callable[[bytes], None]
    is_closing: Callable[[], bool]
    close: Callable[[], None]


class Protocol(HttpToolsProtocol):
    """Bounds a request's headers, and reads the body of one that has an `Upgrade` header.

    httptools would keep headers of any size, and skip that body. Java's client sends the header.

    It also closes in stages (RFC 9112, section 9.6). To close while a body is still arriving resets
    the connection, so nginx would turn a refusal or a redirect into a 502.
    """

    parser: _Parser

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.parser = _Parser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self._head_bytes = 0
        self._is_half_closed = False

    def data_received(self, data: bytes) -> None:
        if self._is_half_closed:
            return
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _MOST_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {_MOST_HEAD_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if self.parser.should_upgrade() and (method := self.parser.get_method()) != b"CONNECT":
            version = self.parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser.head_without_upgrade = b"\r\n".join([*lines, b"\r\n"])
        else:
            super().on_headers_complete()
            if not self.cycle.keep_alive:
                staged = _Transport(self.transport.write, self.transport.is_closing, self._close)
                self.cycle.transport = staged  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.head_without_upgrade:
            super().on_message_complete()

    def _close(self) -> None:
        if self.cycle.response_complete and self.cycle.more_body:
            # The peer closes when it has the answer. Otherwise the keep-alive timer does.
            self._is_half_closed = True
            self.transport.write_eof()
        else:
            self.transport.close()
