"""All the shards, as one of them sees them: asking them at once, and saving a silence for all."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from stepwatch.alerts.silences import Silence
from stepwatch.errors import BadInputError
from stepwatch.http.tokens import Tokens
from stepwatch.queries.guard import Limits, run_fixed_query
from stepwatch.settings import Settings
from stepwatch.store.database import Store
from stepwatch.web.api.status import Ingest
from stepwatch.web.shards.peers import (
    ANSWER_SECONDS,
    HungError,
    Peer,
    PeerError,
    identify,
    make_client,
    start_thread,
)
from stepwatch.web.shards.questions import Question
from stepwatch.web.shards.shared import SharedState
from stepwatch.web.shards.snapshots import OwnSnapshot, PeerSnapshots
from stepwatch.web.shards.sync import Sync
from stepwatch.web.shards.tables import Tables, unpack

if TYPE_CHECKING:
    from stepwatch.web.shards.lists import FleetLists

ASK_PATH = "/v1/shard/ask"
# A question that is hard for this shard is hard for the others, and that is no outage.
_TIMES_OWN_TIME = 5
_TIME = pa.timestamp("us", "UTC")


@dataclass(frozen=True)
class Missing:
    """A shard that did not answer."""

    shard: int
    url: str | None
    """None if this shard's settings have no address for it."""
    problem: str
    stale_since: datetime | None = None
    """The time of the snapshot that stands in for it. None if there is none."""
    is_cut: bool = False

    def __str__(self) -> str:
        return f"shard {self.shard}{f' at {self.url}' if self.url else ''} {self.problem}"


class Fleet:
    def __init__(self, settings: Settings, store: Store, ingest: Callable[[], Ingest]) -> None:
        self.settings, self.store, self.ingest = settings, store, ingest
        self.shard, self.shards = settings.shard, settings.shards
        self.identity = identify(settings, self.shard)
        self.limits = Limits.of(settings)
        self._client = make_client()
        others = (shard for shard in range(len(settings.shard_urls)) if shard != self.shard)
        self.peers = {shard: Peer(settings, shard, self._client) for shard in others}
        self.shared = SharedState(store, Tokens(settings).sessions)
        self.snapshot = OwnSnapshot(self.query)
        self._snapshots = PeerSnapshots(settings.data / "shards")
        self._sync = Sync(list(self.peers.values()), self.shared, self._snapshots)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enter once requests are being answered, and before any notification is sent."""
        with self._client, self._sync.running():
            yield

    def query(self, sql: str, params: Mapping[str, Any]) -> pa.Table:
        """Our own SQL on this shard's store. A part of an answer must not be cut."""
        limits = replace(self.limits, rows=sys.maxsize)
        return run_fixed_query(self.store, sql, params, limits).table

    def answer(self, question: Question) -> Tables:
        return {name: self.query(*statement) for name, statement in question.for_store().items()}

    def lists(self) -> "FleetLists":
        from stepwatch.web.shards.lists import FleetLists

        return FleetLists(self)

    def gather(
        self,
        question: Question,
        missing: dict[int, Missing],
        shards: Collection[int] | None = None,
    ) -> Tables:
        """The answers of these shards, or of all, with the columns `shard` and `stale_since`.

        A shard that fails is added to `missing`, and its snapshot answers for it. One that is there
        already is not asked again. A table that no shard gave is absent.
        """
        chosen = range(self.shards) if shards is None else shards
        peers = [self.peers[shard] for shard in chosen if shard in self.peers]
        began = time.monotonic()
        asked = {p: start_thread(_ask, p, question) for p in peers if p.shard not in missing}
        parts = [_label(self.answer(question), self.shard)] if self.shard in chosen else []
        took = time.monotonic() - began
        wait(asked.values(), max(ANSWER_SECONDS, _TIMES_OWN_TIME * took) - took)
        for peer in peers:
            answer = _collect(peer, asked[peer]) if peer in asked else missing[peer.shard].problem
            if not isinstance(answer, str):
                parts.append(_label(answer, peer.shard))
                continue
            absent = Missing(peer.shard, peer.url, answer)
            if recalled := self._snapshots.recall(peer.shard, question):
                absent = replace(absent, stale_since=recalled.taken_at, is_cut=recalled.is_cut)
                parts.append(_label(recalled.tables, peer.shard, recalled.taken_at))
            missing[peer.shard] = absent
        tables = defaultdict(list)
        for part in parts:
            for name, table in part.items():
                tables[name].append(table)
        # During an upgrade, some shards may have columns that others lack.
        return {n: pa.concat_tables(t, promote_options="permissive") for n, t in tables.items()}

    def list_unlisted(self) -> list[Missing]:
        """Without `shard_urls` that is all the others. While shards are added, it is the new."""
        shards = max([self.shards, *(peer.shards for peer in self.peers.values())])
        return [
            Missing(shard, None, "is not in this shard's shard_urls")
            for shard in range(shards)
            if shard != self.shard and shard not in self.peers
        ]

    def list_failing(self) -> list[Missing]:
        """As of the latest contact. It asks nobody."""
        errors = ((peer, peer.error) for peer in self.peers.values())
        return [Missing(peer.shard, peer.url, str(error)) for peer, error in errors if error]

    def list_behind(self, seconds: float) -> list[tuple[int, Ingest]]:
        """The peers whose ingest has stopped or is further behind than this, the worst first."""
        known = [(p.shard, p.ingest) for p in self.peers.values() if p.ingest and not p.error]
        late = [(n, of) for n, of in known if of.problem or of.behind_seconds > seconds]
        return sorted(late, key=lambda pair: (not pair[1].problem, -pair[1].behind_seconds))

    def sync(self) -> list[int]:
        """Trade silences and logouts now. Returns the shards that did not answer."""
        return self._sync.now()

    def save_silence(self, silence: Silence) -> tuple[Silence, list[int]]:
        """Call `sync` first. Returns what was stored, and the shards that do not have it yet."""
        saved = self.shared.save(silence)
        return saved, self.sync() + [absent.shard for absent in self.list_unlisted()]


def _ask(peer: Peer, question: Question) -> Tables:
    peer.check_responsive()
    return unpack(peer.read(ASK_PATH, question.model_dump_json()).content)


def _collect(peer: Peer, asked: Future[Tables]) -> Tables | str:
    """Its answer, or its problem."""
    try:
        if not asked.done():
            raise HungError
        return asked.result()
    except PeerError as error:
        peer.error = error
        return str(error)
    except BadInputError as error:
        return f"cannot answer this: {error}"


def _label(tables: Tables, shard: int, stale_since: datetime | None = None) -> Tables:
    def label(table: pa.Table) -> pa.Table:
        table = table.append_column("shard", pa.repeat(pa.scalar(shard, pa.int32()), len(table)))
        since = pa.repeat(pa.scalar(stale_since, _TIME), len(table))
        return table.append_column("stale_since", since)

    return {name: label(table) for name, table in tables.items()}
