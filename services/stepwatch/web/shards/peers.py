"""Requests to another shard, and what is known of its health."""

import ssl
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import httpx

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.settings import Settings, reveal
from stepwatch.web.api.status import Ingest

# On a request it names the shard that is wanted, and on an answer the one that gave it. A request
# that has it is never passed on, so none can go round in a circle.
SHARD_HEADER = "Stepwatch-For-Shard"
ANSWER_SECONDS = 3

_Value = TypeVar("_Value")


class PeerError(UnavailableError):
    """Its message continues a sentence that starts with the shard's name."""


class HungError(PeerError):
    def __init__(self) -> None:
        super().__init__("did not answer in time")


def identify(settings: Settings, shard: int) -> str:
    """Installations that share brokers differ in their prefix."""
    return f"shard {shard} of {settings.topic_prefix}"


def make_client() -> httpx.Client:
    """It ignores proxy variables, follows no redirect, and trusts the system's authorities."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=60)
    return httpx.Client(trust_env=False, verify=ssl.create_default_context(), limits=limits)


def start_thread(work: Callable[..., _Value], *arguments: Any) -> Future[_Value]:
    """Unlike a pool's, it never queues behind a hung request, or holds up the process's exit."""
    future: Future[_Value] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="shard-request", daemon=True).start()
    return future


class Peer:
    def __init__(self, settings: Settings, shard: int, client: httpx.Client) -> None:
        self.shard, self.url = shard, settings.shard_urls[shard]
        self.error: PeerError | None = None
        """The latest failure, until a sync succeeds."""
        self.ingest: Ingest | None = None
        self.shards = settings.shards
        """How many shards it says there are."""
        self._identity, self._client = identify(settings, shard), client
        # Its own limit on a query ends first, and gives the better message.
        self._longest_seconds = settings.query_seconds + ANSWER_SECONDS
        self._admin_token = reveal(settings.admin_token)
        self._read_token = reveal(settings.read_token) or self._admin_token

    def check_responsive(self) -> None:
        """So that a hung shard delays one page, and not each. The background sync keeps trying."""
        if isinstance(self.error, HungError):
            raise HungError

    def read(self, path: str, body: str, headers: Mapping[str, str] = {}) -> httpx.Response:
        """Raises `BadInputError` if the shard refuses the content, else `PeerError`."""
        return self._post(path, body, self._read_token, self._longest_seconds, headers)

    def write(self, path: str, body: str) -> httpx.Response:
        return self._post(path, body, self._admin_token, ANSWER_SECONDS, {})

    def get_page(self, target: str) -> httpx.Response:
        """Whatever its status. It carries nothing of the browser's request but the address."""
        return self._send("GET", target, None, self._read_token, self._longest_seconds, {})

    def _post(
        self, path: str, body: str, token: str | None, seconds: float, headers: Mapping[str, str]
    ) -> httpx.Response:
        headers = {"Content-Type": "application/json", **headers}
        answer = self._send("POST", path, body, token, seconds, headers)
        if answer.status_code == 400:
            raise BadInputError(answer.json()["detail"])
        if answer.status_code == 503:
            raise PeerError(f"cannot answer: {answer.json()['detail']}")
        return answer

    def _send(
        self,
        method: str,
        target: str,
        body: str | None,
        token: str | None,
        seconds: float,
        headers: Mapping[str, str],
    ) -> httpx.Response:
        sent = httpx.Headers({SHARD_HEADER: self._identity, **headers}, encoding="utf-8")
        if token:
            sent["Authorization"] = f"Bearer {token}"
        timeout = httpx.Timeout(seconds, connect=ANSWER_SECONDS)
        try:
            answer = self._client.request(
                method, self.url + target, content=body, headers=sent, timeout=timeout
            )
        except httpx.TimeoutException as error:
            raise HungError from error
        except httpx.ConnectError as error:
            reason = str(error).partition("] ")[2] or str(error)
            raise PeerError(f"cannot be reached ({reason})") from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise PeerError("broke off its answer") from error
        self._check_identity(answer)
        return answer

    def _check_identity(self, answer: httpx.Response) -> None:
        """It quotes nothing from a stranger's body, which may repeat the token."""
        found, status = answer.headers.get(SHARD_HEADER), answer.status_code
        if found == self._identity:
            return
        if found:
            raise PeerError(f"answers as {found[:250]}, not as {self._identity}: check shard_urls")
        if status in (401, 403):
            raise PeerError(f"refuses this shard's token ({status}): all need the same tokens")
        if status >= 500 or status in (422, 429):
            raise PeerError(f"answered with status {status}")
        raise PeerError(f"does not answer as a shard ({status}): check shard_urls and shards")
