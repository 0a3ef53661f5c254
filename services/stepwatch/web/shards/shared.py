"""What every shard holds a copy of: the silences and the logouts.

Of two versions of a silence, the one created later wins, and then the one that ends sooner. Saving
a silence again renews `created_at`, and ending one only moves `ends_at`. So shards agree, in
whatever order and however often they hear of the changes.
"""

import hashlib
import json
import threading
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from stepwatch.alerts.silences import Silence, save_silence
from stepwatch.http.sessions import Sessions
from stepwatch.store.database import Store, append
from stepwatch.web.api.status import Ingest

_WITH_IDS = "id IN (SELECT unnest($ids::VARCHAR[]))"
# A shard that still has an older one in force will offer it, and is then told that it has ended.
_RECENT = "ends_at > now() - INTERVAL 1 DAY"
_IN_SCOPE = "job = $job AND run = $run AND rule = $rule AND worker = $worker"


class Offer(BaseModel):
    silences: list[Silence]
    logouts: list[str]


class Reply(Offer):
    ingest: Ingest
    shards: int


class SharedState:
    def __init__(self, store: Store, sessions: Sessions) -> None:
        self._store, self._sessions = store, sessions
        self._lock = threading.Lock()

    def offer(self, answering: Offer | None = None) -> Offer:
        """As an answer, it has only what the other shard lacks."""
        theirs = answering or Offer(silences=[], logouts=[])
        versions = {silence.id: _version(silence) for silence in theirs.silences}
        ours = self._select(f"{_RECENT} OR {_WITH_IDS}", ids=list(versions))
        return Offer(
            silences=[silence for silence in ours if _version(silence) != versions.get(silence.id)],
            logouts=sorted({*self._sessions.list_logouts(time.time())} - {*theirs.logouts}),
        )

    def take(self, offer: Offer) -> None:
        self._sessions.add_logouts(offer.logouts, time.time())
        if offer.silences:
            self._take_silences(offer.silences)

    def _take_silences(self, offered: Sequence[Silence]) -> None:
        with self._lock:
            stored = self._select(_WITH_IDS, ids=[silence.id for silence in offered])
            # The sort is stable, so a stored silence stays if the offered one is the same.
            latest = {s.id: s for s in sorted([*offered, *stored], key=_version)}
            for silence in stored:
                if latest[silence.id] is silence:
                    del latest[silence.id]
            if latest:
                rows = [_in_utc(silence) for silence in latest.values()]
                with self._store.silences_lock, self._store.transaction() as db:
                    db.execute(f"DELETE FROM silences WHERE {_WITH_IDS}", {"ids": list(latest)})
                    append(db, "silences", pa.Table.from_pylist(rows))

    def save(self, silence: Silence) -> Silence:
        """As `save_silence`, and in a version that wins over the stored one."""
        with self._lock:
            if "id" not in silence.model_fields_set:
                silence = self._give_id(silence)
            for stored in self._select(_WITH_IDS, ids=[silence.id]):
                if _version(silence) < _version(stored):
                    later = stored.created_at + timedelta(microseconds=1)
                    silence = silence.model_copy(update={"created_at": later})
            return save_silence(self._store, silence)

    def _give_id(self, silence: Silence) -> Silence:
        same = sorted(self._select(_IN_SCOPE, **silence.scope._asdict()), key=lambda s: s.ends_at)
        if same and min(same[-1].ends_at, silence.ends_at) > datetime.now(UTC):
            kept = {"id": same[-1].id, "reason": silence.reason or same[-1].reason}
            return silence.model_copy(update=kept)
        # Two shards that get the same request at once choose the same id.
        seed = json.dumps([silence.scope, sorted(earlier.id for earlier in same)])
        return silence.model_copy(update={"id": hashlib.sha256(seed.encode()).hexdigest()[:12]})

    def _select(self, condition: str, **params: object) -> list[Silence]:
        with self._store.cursor() as db:
            table = db.sql(f"FROM silences WHERE {condition}", params=params).to_arrow_table()
        return [Silence(**row) for row in table.to_pylist()]


def _version(silence: Silence) -> tuple[Any, ...]:
    length = silence.ends_at - silence.created_at
    return silence.created_at, -length, silence.scope, silence.reason or ""


def _in_utc(silence: Silence) -> dict[str, Any]:
    times = {name: getattr(silence, name).astimezone(UTC) for name in ("created_at", "ends_at")}
    return silence.model_dump() | times
