"""Where a run publishes: Kafka, a gateway, or the embedded topics of a data folder."""

import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stepwatch import config
from stepwatch.client.warn import warn_once
from stepwatch.topics.contract import Publisher
from stepwatch.wire.shards import MOST_SHARDS

KINDS = ("kafka", "url", "data")
# The first that is set. A job on the server's machine may share the server's settings.
TOKENS = ("token", "publish_token", "admin_token")

# A child forked while another thread is importing a module hangs if it imports that module too.
importing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=importing.acquire,
        after_in_parent=importing.release,
        after_in_child=importing._at_fork_reinit,  # type: ignore[attr-defined]
    )


@dataclass(frozen=True)
class Destination:
    kind: str
    address: str
    prefix: str = config.DEFAULT_TOPIC_PREFIX
    token: str | None = field(default=None, repr=False)
    kafka_settings: Mapping[str, object] = field(default_factory=dict, repr=False, hash=False)
    """Read by `open`: the transport needs sqlite3, which not every job's Python has."""
    shards: int = 1

    def open(self, deadline: float | None = None) -> Publisher:
        """May block and raise. A gateway is not waited for past `deadline`, a monotonic time."""
        with importing:
            if self.kind == "url":
                from stepwatch.client.delivery.http import GatewayPublisher

                import_module("encodings.idna")
                return GatewayPublisher(self.address, self.token, deadline)
            from stepwatch.config.kafka import KafkaOptions
            from stepwatch.topics.transport import Transport

            if self.kind == "kafka":
                import_module("stepwatch.topics.kafka.publisher")
        kafka = self.address if self.kind == "kafka" else None
        options = KafkaOptions.of(self.kafka_settings)
        transport = Transport(kafka, Path(self.address), self.prefix, options, shards=self.shards)
        return transport.publisher(reads_map=False)

    def guess_listener(self) -> str:
        """Where tfdbg's events go, unless the user says."""
        with suppress(ValueError):
            if self.kind == "url" and (host := urlsplit(self.address).hostname):
                port = config.DEFAULT_GRPC.rpartition(":")[2]
                return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return config.DEFAULT_GRPC

    def listener_token(self) -> str | None:
        """The tfdbg port has no TLS, so a token that travels under TLS is not shown there."""
        return None if self.address.lower().startswith("https:") else self.token


def choose_destination(sources: list[dict[str, Any]]) -> Destination:
    """The strongest source that names any wins. Within one: Kafka, then a URL, then a folder."""
    values = config.merge(sources)
    token = _read_token(values)
    prefix = str(values.get("topic_prefix", config.DEFAULT_TOPIC_PREFIX))
    for source in sources:
        for kind in KINDS:
            if address := str(source.get(kind, "")):
                if kind == "url":
                    return Destination(kind, address.rstrip("/"), token=token)
                if kind == "kafka":
                    settings = {k: v for k, v in values.items() if k.startswith("kafka_")}
                    return Destination(kind, address, prefix, token, settings, _read_shards(values))
                return Destination(kind, str(Path(address).expanduser().absolute()), prefix, token)
    return Destination("url", config.DEFAULT_URL, token=token)


def _read_shards(values: dict[str, Any]) -> int:
    text = str(values.get("shards", 1))
    if text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MOST_SHARDS:
        return int(text)
    warn_once("shards", f"shards must be from 1 to {MOST_SHARDS}, not {text!r}; 1 is used instead")
    return 1


def _read_token(values: dict[str, Any]) -> str | None:
    name = next((name for name in TOKENS if values.get(name)), None)
    try:
        return name and config.clean_token(values[name])
    except ValueError as error:
        warn_once("token", f"{name} is ignored: {error}")
        return None
