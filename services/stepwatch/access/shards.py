"""Waits for published messages at whichever shards store them."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from typing import NamedTuple

from stepwatch.access.connect import Access
from stepwatch.access.remote import RemoteAccess
from stepwatch.client.delivery.retry import with_retries
from stepwatch.errors import UnavailableError
from stepwatch.settings import Settings
from stepwatch.topics.contract import Position
from stepwatch.topics.shard_map import Run
from stepwatch.web.api.progress import Placement
from stepwatch.wire.shards import find_topic_shard


class Stored(NamedTuple):
    refused: list[str]
    """Why any became dead letters."""
    holders: list[Access]
    """The stores that have the runs."""


def prefer_shard(settings: Settings, position: Position) -> Settings:
    """Unless a server or a folder is named, the shard that a message went to."""
    if settings.url or settings.was_given("data") or not settings.shard_urls:
        return settings
    shard = find_topic_shard(settings.topic_prefix, position.partition.topic)
    urls = settings.shard_urls[shard:]
    return settings.model_copy(update={"url": urls[0]}) if urls else settings


@contextmanager
def wait_until_stored(
    access: Access, settings: Settings, positions: Sequence[Position], runs: Collection[Run] = ()
) -> Iterator[Stored]:
    """As `Access.wait`, though `access` may be any shard. `runs` are those of the messages."""
    if not isinstance(access, RemoteAccess) or not (placement := _locate(access, runs)):
        yield Stored(access.wait(positions), [access])
        return
    urls = max(settings.shard_urls, placement.urls, key=len)
    with ExitStack() as stack:

        @cache
        def reach(shard: int) -> Access:
            if shard == placement.shard:
                return access
            if shard >= len(urls):
                raise UnavailableError(
                    f"Kafka has the data, but shard {shard} stores it, and its address is not "
                    "known: set shard_urls, or name that shard with --url"
                )
            return stack.enter_context(closing(RemoteAccess(urls[shard], settings.command_token())))

        landed: dict[int, list[Position]] = defaultdict(list)
        for position in positions:
            landed[find_topic_shard(placement.prefix, position.partition.topic)].append(position)
        refused = [why for shard in sorted(landed) for why in reach(shard).wait(landed[shard])]
        if len({*landed, *placement.holders}) > 1:
            # Some may have been passed on, to positions that only the shards know.
            for shard in placement.holders:
                reach(shard).drain()
        yield Stored(refused, [reach(shard) for shard in placement.holders or landed])


def _locate(access: RemoteAccess, runs: Collection[Run]) -> Placement | None:
    """None from a single store."""
    body = json.dumps({"positions": [], "runs": list(runs)}).encode()
    headers = {"Content-Type": "application/json"}
    reply = with_retries(partial(access.server.request, "POST", "/v1/wait", body, headers))
    found = json.loads(reply.body).get("placement")
    return Placement.model_validate(found) if found else None
