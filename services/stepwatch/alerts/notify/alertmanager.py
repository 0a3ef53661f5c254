"""A message as Alertmanager's alerts."""

import json
from datetime import datetime, timedelta

import httpx

from stepwatch.alerts.notify.content import in_words
from stepwatch.alerts.notify.messages import Message
from stepwatch.alerts.notify.topics import CRITICAL, UNKEYED, WARNING

REFRESH_EVERY = timedelta(minutes=1)
_EXPIRE_AFTER = 5 * REFRESH_EVERY
_ALERTS_PATH = "/api/v2/alerts"

_LABELS = {UNKEYED: {}, WARNING: {"severity": WARNING}, CRITICAL: {"severity": CRITICAL}}


def alerts_url(url: httpx.URL) -> httpx.URL:
    return url.copy_with(path=url.path.rstrip("/").removesuffix(_ALERTS_PATH) + _ALERTS_PATH)


def as_alerts(message: Message, now: datetime) -> str:
    """One alert for each severity that the receiver has been told.

    Labels are an alert's identity. Ending the warning when the group escalates would tell its
    route that the trouble is over, so both last until the group resolves.
    """
    title, text = in_words(message.body)
    ends_at = message.queued_at if message.kind == "resolved" else now + _EXPIRE_AFTER
    labels = {
        "alertname": message.rule,
        "job": message.job,
        "run": message.run,
        "source": "stepwatch",
    }
    content = json.loads(message.body)
    if "shard" in content:
        labels["shard"] = str(content["shard"])
    alert = {
        "annotations": {"summary": title, "description": text or title},
        # Alertmanager refuses an end before the start, which a clock set back would give.
        "startsAt": min(message.started_at, ends_at).isoformat(),
        "endsAt": ends_at.isoformat(),
        "generatorURL": content["url"],
    }
    told = [extra for topic, extra in _LABELS.items() if topic in message.topics]
    return json.dumps([{"labels": labels | extra, **alert} for extra in told])
