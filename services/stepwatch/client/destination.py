"""Where a run publishes: Kafka, a gateway, or the embedded topics of a data folder."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stepwatch import config
from stepwatch.topics.contract import Publisher

KINDS = ("kafka", "url", "data")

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

    def open(self) -> Publisher:
        """May block and raise, so a background thread calls it."""
        with importing:
            if self.kind == "url":
                from stepwatch.client.http import GatewayPublisher

                import_module("encodings.idna")
                return GatewayPublisher(self.address)
            from stepwatch.topics.transport import Transport

            if self.kind == "kafka":
                import_module("stepwatch.topics.kafka")
        kafka = self.address if self.kind == "kafka" else None
        return Transport(kafka, Path(self.address), self.prefix).publisher()

    def guess_listener(self) -> str:
        """Where tfdbg's events go, unless the user says."""
        with suppress(ValueError):
            if self.kind == "url" and (host := urlsplit(self.address).hostname):
                port = config.DEFAULT_GRPC.rpartition(":")[2]
                return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return config.DEFAULT_GRPC


def choose_destination(sources: list[dict[str, Any]]) -> Destination:
    """The strongest source that names any wins. Within one: Kafka, then a URL, then a folder."""
    prefix = str(config.merge(sources).get("topic_prefix", config.DEFAULT_TOPIC_PREFIX))
    for source in sources:
        for kind in KINDS:
            if address := str(source.get(kind, "")):
                if kind == "url":
                    return Destination(kind, address.rstrip("/"))
                if kind == "data":
                    address = str(Path(address).expanduser().absolute())
                return Destination(kind, address, prefix)
    return Destination("url", config.DEFAULT_URL)
