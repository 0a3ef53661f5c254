"""uvicorn's httptools protocol, with two things that its slower h11 protocol has built in."""

from typing import Any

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


class Protocol(HttpToolsProtocol):
    """Bounds a request's headers, and reads the body of one that has an `Upgrade` header.

    httptools would keep headers of any size, and skip that body. Java's client sends the header.
    """

    parser: _Parser

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.parser = _Parser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self._head_bytes = 0

    def data_received(self, data: bytes) -> None:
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

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.head_without_upgrade:
            super().on_message_complete()
