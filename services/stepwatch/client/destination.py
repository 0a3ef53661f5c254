"""Where a run publishes: Kafka, a gateway, or the embedded topics of a data folder."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from stepwatch import config
from stepwatch.errors import UsageError
from stepwatch.topics.contract import Publisher


@dataclass(frozen=True)
class Destination:
    kind: str
    address: str
    prefix: str = config.DEFAULT_TOPIC_PREFIX

    def open(self) -> Publisher:
        """May block and raise, so the sender's thread calls it."""
        if self.kind == "url":
            from stepwatch.client.http import GatewayPublisher

            return GatewayPublisher(self.address)
        from stepwatch.topics.transport import Transport

        kafka = self.address if self.kind == "kafka" else None
        return Transport(kafka, Path(self.address), self.prefix).publisher()


def find_destination(url: str | None, kafka: str | None) -> Destination:
    """The strongest source that names any wins. Within one: Kafka, then a URL, then a folder."""
    kinds = ("kafka", "url", "data")
    sources = config.layers({"url": url, "kafka": kafka}, (*kinds, "topic_prefix"))
    prefix = config.merge(sources).get("topic_prefix", config.DEFAULT_TOPIC_PREFIX)
    for source in sources:
        for kind in kinds:
            if address := str(source.get(kind, "")):
                if kind == "data":
                    address = str(Path(address).expanduser().absolute())
                return Destination(kind, address, prefix)
    return Destination("url", config.DEFAULT_URL)


def find_listener(destination: Destination) -> str:
    """Where tfdbg's events go."""
    with suppress(UsageError, ValueError):
        if address := config.merge(config.layers({}, ["grpc"])).get("grpc"):
            return str(address)
        if destination.kind == "url" and (host := urlsplit(destination.address).hostname):
            port = config.DEFAULT_GRPC.rpartition(":")[2]
            return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return config.DEFAULT_GRPC
