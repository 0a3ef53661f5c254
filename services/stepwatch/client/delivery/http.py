"""Talking to a Stepwatch server with the standard library alone."""

import http.client
import io
import json
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime as read_date
from typing import NamedTuple, NoReturn
from urllib.parse import urlsplit

from stepwatch.errors import BadInputError, BusyError, DeniedError, UnavailableError
from stepwatch.topics.contract import Partition, Position
from stepwatch.wire.batches import BATCH_TYPE, LONGEST_PAUSE_SECONDS, PAUSE_HEADER
from stepwatch.wire.envelope import MAX_PARTS, PART_BYTES
from stepwatch.wire.v1.envelope_pb2 import Envelope, Envelopes

_REFUSED_FOR_GOOD = (400, 413, 422)
_DENIED = (401, 403)
_BUSY = (429, 503)
_LONGEST_RETRY_SECONDS = 300
_SHORTEST_QUOTE = 8
_FAILURES = (OSError, UnicodeError, http.client.HTTPException)
_RESETS = (ConnectionResetError, ConnectionAbortedError, BrokenPipeError)
_CONNECT_SECONDS = 5
_PUBLISH_SECONDS = 30
# The store tells sets of parts apart by their count. Halving gives each size its own count.
_PART_SIZES = [PART_BYTES >> halvings for halvings in range(10)]
# Well within the hour for which the store keeps the parts that have come.
_RESUME_SECONDS = 600


class _TooLargeError(UnavailableError):
    """A proxy will not take a body of this size."""


class _ResetError(UnavailableError):
    """A new connection was made, and then ended with no answer."""


class Reply(NamedTuple):
    headers: http.client.HTTPMessage
    body: bytes


class Body(io.BufferedIOBase):
    """An answer, read as it arrives. One that breaks off raises `UnavailableError`."""

    def __init__(self, response: http.client.HTTPResponse, server_name: str) -> None:
        self.headers = response.headers
        self._response = response
        self._server_name = server_name

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        """Fewer than `size` bytes only at the true end."""
        wanted = None if size is None or size < 0 else size
        try:
            data = self._response.read(wanted)
            # Given a size, http.client does not hold the answer to its Content-Length.
            if wanted is not None and len(data) < wanted and self._response.length:
                raise http.client.IncompleteRead(data)
        except (OSError, http.client.HTTPException) as error:
            raise UnavailableError(f"the answer from {self._server_name} broke off") from error
        return data


class Server:
    """One kept-alive connection, shared by turns."""

    def __init__(
        self,
        url: str,
        timeout_seconds: float | None,
        token: str | None = None,
        deadline: float | None = None,
    ) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("use http://HOST:PORT")
            secure = parts.scheme == "https"
            kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
            port = parts.port or kind.default_port
            self._connection = kind(parts.hostname, port, timeout=_CONNECT_SECONDS)
        except (ValueError, http.client.InvalidURL) as error:
            if "@" in url:
                raise BadInputError("the server's URL is not http://HOST:PORT") from None
            raise BadInputError(f"{url!r} is not a server's URL: {error}") from error
        self._url = url
        self._deadline = deadline
        self._token = token
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self._base = parts.path.rstrip("/")
        self._timeout_seconds = timeout_seconds
        self._lock = threading.Lock()

    def request(
        self, method: str, path: str, body: bytes = b"", headers: Mapping[str, str] | None = None
    ) -> Reply:
        """Raises `BadInputError` if the server refuses the content, else `UnavailableError`."""
        with self._lock:
            status, reply = self._exchange(method, self._base + path, body, headers or {})
        if status != 200:
            self._refuse(status, path, reply)
        return reply

    @contextmanager
    def stream(
        self, method: str, path: str, body: bytes = b"", headers: Mapping[str, str] | None = None
    ) -> Iterator[Body]:
        """Like `request`, on a connection of its own that the end of the block hangs up."""
        with closing(Server(self._url, self._timeout_seconds, self._token)) as own:
            try:
                response = own._send(method, self._base + path, body, headers or {})
            except _FAILURES as error:
                raise self._unreachable(error) from error
            with response:
                answer = Body(response, self.name)
                if response.status != 200:
                    self._refuse(response.status, path, Reply(answer.headers, answer.read()))
                yield answer

    def _refuse(self, status: int, path: str, reply: Reply) -> NoReturn:
        message = f"{self.name} answered {status} to {path}"
        try:
            detail = str(json.loads(reply.body)["detail"])
        except (ValueError, KeyError, TypeError):
            # Not our answer but a proxy's, or another program's, so the content may be fine.
            pass
        else:
            if status in _REFUSED_FOR_GOOD:
                raise BadInputError(detail)
            message += f": {detail}"
        if self._token and len(self._token) >= _SHORTEST_QUOTE:
            # A proxy may quote the header that it refused.
            message = message.replace(self._token, "***")
        if status == 413:
            raise _TooLargeError(message)
        if status in _DENIED:
            raise DeniedError(message)
        if status in _BUSY and (seconds := _retry_seconds(reply.headers)) is not None:
            raise BusyError(message, seconds)
        raise UnavailableError(message)

    def _exchange(
        self, method: str, path: str, body: bytes, headers: Mapping[str, str]
    ) -> tuple[int, Reply]:
        reused = self._connection.sock is not None
        try:
            response = self._send(method, path, body, headers)
            return response.status, Reply(response.headers, response.read())
        except _FAILURES as error:
            self._connection.close()
            # The server may have closed an idle connection. Every request of ours can be repeated.
            if reused and isinstance(error, ConnectionError):
                return self._exchange(method, path, body, headers)
            # By name, since a job's Python may have been built without ssl.
            was_reset = isinstance(error, _RESETS) or type(error).__name__ == "SSLEOFError"
            raise self._unreachable(
                error, _ResetError if was_reset else UnavailableError
            ) from error

    def _send(
        self, method: str, path: str, body: bytes, headers: Mapping[str, str]
    ) -> http.client.HTTPResponse:
        connected = self._connection.sock is not None
        if not connected:
            self._connection.timeout = self._seconds_left(_CONNECT_SECONDS)
            self._connection.connect()
            self._connection.sock.settimeout(self._timeout_seconds)
            if self._timeout_seconds is None:
                _notice_silence(self._connection.sock)
        if self._deadline is not None:
            self._connection.sock.settimeout(self._seconds_left(_PUBLISH_SECONDS))
        if self._token:
            headers = {**headers, "Authorization": f"Bearer {self._token}"}
        self._connection.request(method, path, body, headers)
        return self._connection.getresponse()

    def _seconds_left(self, most: float) -> float:
        if self._deadline is None:
            return most
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return min(left, most)

    def _unreachable(
        self, error: Exception, kind: type[UnavailableError] = UnavailableError
    ) -> UnavailableError:
        reason = getattr(error, "strerror", None) or repr(error)
        return kind(f"cannot reach Stepwatch at {self.name}: {reason}")

    def close(self) -> None:
        self._connection.close()


def _retry_seconds(headers: http.client.HTTPMessage) -> float | None:
    """Retry-After is a number of seconds, or a date."""
    text = headers.get("Retry-After", "").strip()
    try:
        seconds = int(text) if text.isdecimal() else read_date(text).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 0), _LONGEST_RETRY_SECONDS)


def _pause_seconds(headers: http.client.HTTPMessage) -> float:
    try:
        seconds = float(headers.get(PAUSE_HEADER, 0))
    except ValueError:
        return 0
    return min(seconds, LONGEST_PAUSE_SECONDS) if seconds > 0 else 0


def _notice_silence(connection: socket.socket) -> None:
    """A machine that loses power hangs up on nobody, and a read would wait for ever."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class _Progress(NamedTuple):
    key: tuple[str, int, int]
    next_part: int
    expires_at: float


class GatewayPublisher:
    """The topics' `Publisher` contract, over HTTP. What is too large for a proxy goes in parts."""

    def __init__(self, url: str, token: str | None = None, deadline: float | None = None) -> None:
        self._server = Server(url, _PUBLISH_SECONDS, token, deadline)
        self._progress: _Progress | None = None
        self.pause_seconds = 0.0
        """How long the server's latest answer asked for between requests."""

    def publish(self, envelopes: Sequence[Envelope]) -> list[Position]:
        return [self._publish(envelope) for envelope in envelopes]

    def publish_together(self, envelopes: Sequence[Envelope]) -> bool:
        """In one request. False if that is refused: then send them one at a time.

        One of them may be bad, a proxy's limit may be lower, or the gateway may be an older one.
        """
        try:
            self._request(Envelopes(envelopes=envelopes).SerializeToString(), len(envelopes))
        except (BadInputError, _TooLargeError, _ResetError):
            return False
        return True

    def _publish(self, envelope: Envelope) -> Position:
        size = len(envelope.payload)
        cuts = [part for part in _PART_SIZES if part < size <= part * MAX_PARTS]
        sizes = [size, *cuts]
        if self._progress and time.monotonic() > self._progress.expires_at:
            self._progress = None
        if begun := [part for part in cuts if self._find_next_part(envelope, part)]:
            sizes = sizes[sizes.index(begun[0]) :]
        for part_bytes in sizes:
            try:
                if part_bytes == size:
                    return self._post(envelope)
                return self._post_parts(envelope, part_bytes)
            except _TooLargeError as error:
                if size <= _PART_SIZES[-1]:
                    # A proxy that refuses so little refuses everything, and will be repaired.
                    raise
                refusal = error
        raise BadInputError(f"{size:,} bytes are too many, even in parts: {refusal}")

    def _find_next_part(self, envelope: Envelope, part_bytes: int) -> int:
        """Starting again after each Retry-After might never reach the last part."""
        progress, key = self._progress, (envelope.producer_id, envelope.sequence, part_bytes)
        return progress.next_part if progress and progress.key == key else 0

    def _post_parts(self, envelope: Envelope, part_bytes: int) -> Position:
        payload, part = envelope.payload, Envelope()
        part.CopyFrom(envelope)
        part.payload = b""
        header = part.SerializeToString()
        count = -(-len(payload) // part_bytes)
        key = (envelope.producer_id, envelope.sequence, part_bytes)
        for index in range(self._find_next_part(envelope, part_bytes), count):
            part = Envelope.FromString(header)
            part.part_index, part.part_count = index, count
            part.payload = payload[index * part_bytes : (index + 1) * part_bytes]
            position = self._post(part)
            self._progress = _Progress(key, index + 1, time.monotonic() + _RESUME_SECONDS)
        self._progress = None
        return position

    def _post(self, envelope: Envelope) -> Position:
        body = envelope.SerializeToString()
        try:
            return self._request(body)
        except _ResetError:
            if len(body) <= _PART_SIZES[-1]:
                raise
        # nginx may hang up on a large body, but so does a server that dies. Only a live gateway
        # calls an empty body bad input.
        with suppress(BadInputError):
            self._request(b"")
        try:
            return self._request(body)
        except _ResetError as error:
            with suppress(BadInputError):
                self._request(b"")
            raise _TooLargeError(str(error)) from error

    def _request(self, body: bytes, batch_size: int | None = None) -> Position:
        """Returns the position of the last envelope."""
        headers = {"Content-Type": BATCH_TYPE if batch_size else "application/x-protobuf"}
        reply = self._server.request("POST", "/v1/envelopes", body, headers)
        self.pause_seconds = _pause_seconds(reply.headers)
        try:
            [position] = json.loads(reply.body)["positions"][(batch_size or 1) - 1 :]
            return Position(Partition(position["topic"], position["partition"]), position["offset"])
        except (ValueError, KeyError, TypeError) as error:
            raise UnavailableError(f"{self._server.name} is not a Stepwatch server") from error

    def close(self) -> None:
        self._server.close()
