"""How each type of receiver is spoken to.

A URL may hold a secret, and libraries quote URLs in their errors and logs. So every error here is
in our own words.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING

import httpx

from stepwatch.alert_settings import Receiver
from stepwatch.alerts.notify.content import in_words
from stepwatch.alerts.notify.messages import Message
from stepwatch.errors import UnavailableError

if TYPE_CHECKING:
    from apprise import Apprise

REFRESH_EVERY = timedelta(minutes=1)
_EXPIRE_AFTER = 5 * REFRESH_EVERY
_TIMEOUT_SECONDS = 10
_ALERTS_PATH = "/api/v2/alerts"

logging.getLogger("httpx").setLevel(logging.WARNING)
logging.getLogger("apprise").disabled = True


def receiver_name(receiver: Receiver) -> str:
    """Unlike a position in the settings, it still means the same receiver after an edit."""
    return f"{receiver.type}-{hashlib.sha256(receiver.url.encode()).hexdigest()[:6]}"


def find_fault(receiver: Receiver) -> str | None:
    """What is wrong with the URL, as far as can be told without sending anything."""
    if receiver.type == "apprise":
        return None if _load_apprise(receiver.url) else "is not one that Apprise understands"
    if any(character.isspace() for character in receiver.url):
        return "contains white space"
    try:
        url = httpx.URL(receiver.url)
        if url.scheme not in ("http", "https") or not url.host:
            return "must start with http:// or https:// and a host"
    except (httpx.InvalidURL, ValueError):
        return "is malformed"
    return None if url.port is None or 0 < url.port < 65536 else "has an impossible port"


@contextmanager
def open_sender(receiver: Receiver, now: datetime) -> Iterator[Callable[[Message], None]]:
    """A function that blocks until a message is accepted, or raises `UnavailableError`."""
    if receiver.type == "apprise":
        yield partial(_send_apprise, _load_apprise(receiver.url))
        return
    with httpx.Client(timeout=_TIMEOUT_SECONDS, headers={"User-Agent": "stepwatch"}) as client:
        url = httpx.URL(receiver.url)
        if receiver.type == "webhook":
            yield lambda message: _post(client, url, message.body)
        else:
            url = url.copy_with(path=url.path.rstrip("/").removesuffix(_ALERTS_PATH) + _ALERTS_PATH)
            yield lambda message: _post(client, url, _for_alertmanager(message, now))


def _post(client: httpx.Client, url: httpx.URL, body: str) -> None:
    headers = {"Content-Type": "application/json"}
    try:
        # Streamed, so that an endless reply is never read.
        with client.stream("POST", url, content=body, headers=headers) as response:
            if not response.is_success:
                raise UnavailableError(f"it answered HTTP {response.status_code}")
    except httpx.TimeoutException:
        raise UnavailableError(f"no answer in {_TIMEOUT_SECONDS} seconds") from None
    except httpx.ConnectError as error:
        cause = "its certificate is not trusted" if "CERTIFICATE" in str(error) else "no connection"
        raise UnavailableError(cause) from None
    except httpx.HTTPError as error:
        raise UnavailableError(f"the request failed ({type(error).__name__})") from None


def _for_alertmanager(message: Message, now: datetime) -> str:
    title, text = in_words(message.body)
    content = json.loads(message.body)
    starts_at = datetime.fromisoformat(content["started_at"])
    ends_at = message.queued_at if message.kind == "resolved" else now + _EXPIRE_AFTER
    alert = {
        "labels": {
            "alertname": message.rule,
            "job": message.job,
            "run": message.run,
            "source": "stepwatch",
        },
        "annotations": {"summary": title, "description": text},
        # Alertmanager refuses an end before the start, which a clock set back would give.
        "startsAt": min(starts_at, ends_at).isoformat(),
        "endsAt": ends_at.isoformat(),
        "generatorURL": content["url"],
    }
    return json.dumps([alert])


def _load_apprise(url: str) -> "Apprise":
    """Empty, and so false, if the URL is not understood."""
    # Importing it and its plugins is slow.
    from apprise import Apprise, AppriseAsset

    services = Apprise(asset=AppriseAsset(app_id="Stepwatch", async_mode=False))
    if not services.add(url):
        services.clear()
    return services


def _send_apprise(services: "Apprise", message: Message) -> None:
    from apprise.conversion import convert_between

    title, text = in_words(message.body)
    # Without a declared format, Apprise passes the text on as HTML or Markdown, unescaped.
    style, link = "text", json.loads(message.body)["url"]
    if all(service.resolve_format("text") == "markdown" for service in services):
        # Apprise would escape the link along with the text, so we escape the text alone.
        style, link = "markdown", f"[Open in Stepwatch]({link})"
        escape = partial(convert_between, "text", style)
        text = escape(text)
        if any(service.title_maxlen <= 0 for service in services):
            title = escape(title)
    tone = "success" if message.kind == "resolved" else "warning"
    # The link is first, since services with a limit on length cut the end.
    if not services.notify(f"{link}\n{text}", title, notify_type=tone, body_format=style):
        raise UnavailableError("Apprise could not deliver it")
