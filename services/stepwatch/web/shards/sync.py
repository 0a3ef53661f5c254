"""Keeps this shard and each other in step: silences, logouts, health and snapshots."""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager

from stepwatch.errors import BadInputError, StepwatchError
from stepwatch.web.shards.peers import ANSWER_SECONDS, Peer, PeerError, start_thread
from stepwatch.web.shards.shared import Reply, SharedState
from stepwatch.web.shards.snapshots import PeerSnapshots

log = logging.getLogger(__name__)

SYNC_PATH, SNAPSHOT_PATH = "/v1/shard/sync", "/v1/shard/snapshot"
_SECONDS = 5


class Sync:
    def __init__(
        self, peers: Sequence[Peer], shared: SharedState, snapshots: PeerSnapshots
    ) -> None:
        self._peers, self._shared, self._snapshots = peers, shared, snapshots
        # However many shards there are, each is asked at most twice a second.
        self._seconds = max(_SECONDS, len(peers) / 2)
        self._tags: dict[int, str] = {}
        self._stopped = threading.Event()

    def now(self) -> list[int]:
        """Trade silences and logouts with all at once. Returns the shards that did not answer."""

        def trade(peer: Peer) -> None:
            peer.check_responsive()
            try:
                self._trade(peer)
            except PeerError as error:
                peer.error = error
                raise

        trades = {peer.shard: start_thread(trade, peer) for peer in self._peers}
        wait(trades.values(), ANSWER_SECONDS + 1)
        return [shard for shard, trade in trades.items() if not trade.done() or trade.exception()]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Entering fetches the silences that were missed, so enter before notifying anyone."""
        self.now()
        for peer in self._peers:
            threading.Thread(target=self._follow, args=[peer], name="sync", daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()

    def _follow(self, peer: Peer) -> None:
        logged, pause = None, 0.0
        while not self._stopped.wait(pause):
            problem, fault = None, None
            try:
                self._trade(peer)
                self._fetch_snapshot(peer)
                peer.error = None
            except PeerError as error:
                peer.error, problem = error, str(error)
            except Exception as error:
                # Silences must go on spreading once the store or the disk has recovered.
                problem = f"could not be synced with: {error}"
                fault = None if isinstance(error, StepwatchError) else error
                peer.error = None
            if problem != logged and not self._stopped.is_set():
                state = problem or "answers again"
                log.warning("shard %d at %s %s", peer.shard, peer.url, state, exc_info=fault)
            logged, pause = problem, self._seconds / (5 if problem else 1)

    def _trade(self, peer: Peer) -> None:
        try:
            answer = peer.write(SYNC_PATH, self._shared.offer().model_dump_json())
        except BadInputError as error:
            raise PeerError(f"refuses this shard's silences: {error}") from error
        reply = Reply.model_validate_json(answer.content)
        self._shared.take(reply)
        peer.ingest, peer.shards = reply.ingest, reply.shards

    def _fetch_snapshot(self, peer: Peer) -> None:
        answer = peer.read(SNAPSHOT_PATH, "", {"If-None-Match": self._tags.get(peer.shard, '""')})
        if answer.status_code == 200:
            self._snapshots.keep(peer.shard, answer.content)
            self._tags[peer.shard] = answer.headers["ETag"]
