"""Talking to a Stepwatch server with the standard library alone."""

import http.client
import json
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.topics.contract import Partition, Position
from stepwatch.wire.v1.envelope_pb2 import Envelope

_REFUSED_FOR_GOOD = (400, 413, 422)
_CONNECT_SECONDS = 5
_PUBLISH_SECONDS = 30


class Reply(NamedTuple):
    headers: http.client.HTTPMessage
    body: bytes


class Server:
    """One kept-alive connection, shared by turns."""

    def __init__(self, url: str, timeout_seconds: float | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("use http://HOST:PORT")
            secure = parts.scheme == "https"
            kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
            port = parts.port or kind.default_port
            self._connection = kind(parts.hostname, port, timeout=_CONNECT_SECONDS)
        except (ValueError, http.client.InvalidURL) as error:
            raise BadInputError(f"{url!r} is not a server's URL: {error}") from error
        self._name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self._base = parts.path.rstrip("/")
        self._timeout_seconds = timeout_seconds
        self._lock = threading.Lock()

    def request(
        self, method: str, path: str, body: bytes = b"", headers: Mapping[str, str] | None = None
    ) -> Reply:
        """Raises `BadInputError` if the server refuses the content, else `UnavailableError`."""
        with self._lock:
            status, reply = self._exchange(method, self._base + path, body, headers or {})
        if status == 200:
            return reply
        try:
            detail = str(json.loads(reply.body)["detail"])
        except (ValueError, KeyError, TypeError):
            # Not our answer but a proxy's, or another program's, so the content may be fine.
            raise UnavailableError(f"{self._name} answered {status} to {path}") from None
        if status in _REFUSED_FOR_GOOD:
            raise BadInputError(detail)
        raise UnavailableError(f"{self._name} answered {status} to {path}: {detail}")

    def _exchange(
        self, method: str, path: str, body: bytes, headers: Mapping[str, str]
    ) -> tuple[int, Reply]:
        reused = self._connection.sock is not None
        try:
            if not reused:
                self._connection.connect()
                self._connection.sock.settimeout(self._timeout_seconds)
            self._connection.request(method, path, body, headers)
            response = self._connection.getresponse()
            return response.status, Reply(response.headers, response.read())
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            self._connection.close()
            # The server may have closed an idle connection. Every request of ours can be repeated.
            if reused and isinstance(error, ConnectionError):
                return self._exchange(method, path, body, headers)
            reason = getattr(error, "strerror", None) or repr(error)
            raise UnavailableError(f"cannot reach Stepwatch at {self._name}: {reason}") from error

    def close(self) -> None:
        self._connection.close()


class GatewayPublisher:
    """The topics' `Publisher` contract, over HTTP."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._server = Server(url, _PUBLISH_SECONDS)

    def publish(self, envelopes: Sequence[Envelope]) -> list[Position]:
        return [self._post(envelope) for envelope in envelopes]

    def _post(self, envelope: Envelope) -> Position:
        headers = {"Content-Type": "application/x-protobuf"}
        reply = self._server.request("POST", "/v1/envelopes", envelope.SerializeToString(), headers)
        try:
            [position] = json.loads(reply.body)["positions"]
            return Position(Partition(position["topic"], position["partition"]), position["offset"])
        except (ValueError, KeyError, TypeError) as error:
            raise UnavailableError(f"{self._url} is not a Stepwatch server") from error

    def close(self) -> None:
        self._server.close()
