"""Tokens for OAUTHBEARER. kafka-python asks for one at each connection and re-authentication."""

import base64
import json
import re
import ssl
import threading
import time
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib import request
from urllib.parse import quote_plus, urlencode

from kafka.net.sasl.oauth import AbstractTokenProvider

from stepwatch.config.kafka import KafkaOptions, split_extensions
from stepwatch.errors import DeniedError, UnavailableError

_REQUEST_SECONDS = 4
_RETRY_SECONDS = 2
_ANSWER_BYTES = 1 << 20
# For an endpoint that does not say how long its token lasts.
_ASSUMED_SECONDS = 60
# Of a refusal, only a standard code is repeated. Free text might quote the request.
_ERROR_CODES = (
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "invalid_scope",
    "unauthorized_client",
    "unsupported_grant_type",
)


class Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """`token` may block for a few seconds, and raises `UnavailableError`. Any thread may call."""

    def __init__(self, options: KafkaOptions) -> None:
        self._options = options

    def extensions(self) -> dict[str, str]:
        text = self._options.oauth_extensions
        return split_extensions(text) if text else {}

    def forget(self) -> None:
        """The brokers refused the last token, so it should not be offered again."""


class FileTokens(Tokens):
    """Read at each login, since another program renews the file."""

    def token(self) -> str:
        path = Path(self._options.oauth_token_file or "")
        try:
            text = path.read_bytes().decode(errors="replace").strip()
        except OSError as error:
            raise UnavailableError(
                f"cannot read kafka_oauth_token_file {path}: {error.strerror}"
            ) from None
        if not _is_token(text):
            raise UnavailableError(f"kafka_oauth_token_file {path} must hold one token, alone")
        return text


class EndpointTokens(Tokens):
    """The client credentials grant of RFC 6749.

    A token is renewed after half of its life, and used to its end if the endpoint is down.
    """

    def __init__(
        self, options: KafkaOptions, tls: ssl.SSLContext, clock: Callable[[], float] = time.time
    ) -> None:
        super().__init__(options)
        self._url = options.oauth_url or ""
        self._clock = clock
        # It follows no redirect, and shows a proxy only TLS: either would give the secret away.
        self._opener = request.OpenerDirector()
        self._opener.add_handler(request.HTTPHandler())
        self._opener.add_handler(request.HTTPSHandler(context=tls))
        if self._url.lower().startswith("https:"):
            self._opener.add_handler(request.ProxyHandler())
        self._lock = threading.Lock()
        self._token = ""
        self._failure: UnavailableError | None = None
        self._ask_at = self._expires_at = 0.0

    def token(self) -> str:
        with self._lock:
            if (now := self._clock()) >= self._ask_at:
                try:
                    self._token, seconds = self._fetch()
                    self._ask_at, self._expires_at = now + seconds / 2, now + seconds
                    self._failure = None
                except UnavailableError as error:
                    self._ask_at, self._failure = self._clock() + _RETRY_SECONDS, error
            if self._failure and self._clock() >= self._expires_at:
                raise type(self._failure)(str(self._failure))
            return self._token

    def forget(self) -> None:
        with self._lock:
            self._ask_at = self._expires_at = 0.0

    def _fetch(self) -> tuple[str, float]:
        status, answer = self._post()
        if status in (400, 401, 403):
            code = answer["error"] if answer.get("error") in _ERROR_CODES else status
            raise DeniedError(
                f"{self._url} refused the client {self._options.oauth_client_id!r} ({code}): "
                "check kafka_oauth_client_id, kafka_oauth_client_secret and kafka_oauth_scope"
            )
        token = answer.get("access_token")
        if status != 200 or not isinstance(token, str) or not _is_token(token):
            raise UnavailableError(
                f"{self._url} answered {status} with no token for Kafka: check kafka_oauth_url"
            )
        seconds = str(answer.get("expires_in"))
        is_stated = re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", seconds)
        return token, float(seconds) if is_stated else _ASSUMED_SECONDS

    def _post(self) -> tuple[int, dict[str, Any]]:
        options = self._options
        form = {"grant_type": "client_credentials"}
        if options.oauth_scope:
            form["scope"] = options.oauth_scope
        pair = (options.oauth_client_id or "", options.oauth_client_secret or "")
        login = base64.b64encode(":".join(map(quote_plus, pair)).encode()).decode()
        headers = {"Authorization": f"Basic {login}", "Accept": "application/json"}
        asked = request.Request(self._url, urlencode(form).encode(), headers)
        try:
            with self._opener.open(asked, timeout=_REQUEST_SECONDS) as response:
                status, body = response.status, response.read(_ANSWER_BYTES)
        except (OSError, HTTPException, ValueError) as error:
            # The text of an HTTPException can quote the answer.
            is_plain = isinstance(error, OSError)
            reason = getattr(error, "reason", error) if is_plain else type(error).__name__
            raise UnavailableError(
                f"cannot get a token for Kafka from {self._url}: {reason}"
            ) from None
        try:
            answer = json.loads(body)
        except (ValueError, RecursionError):
            answer = None
        return status, answer if isinstance(answer, dict) else {}


def _is_token(text: str) -> bool:
    return bool(re.fullmatch(r"[!-~]+", text))
