"""Tracebacks that came with no name, waiting for the graph that shows whose they are."""

import time
from collections import OrderedDict
from collections.abc import Set
from dataclasses import dataclass, field

from stepwatch.gateway.tfdbg.chunks import OVERHEAD_BYTES, Budget
from stepwatch.gateway.tfdbg.naming import Namer, Names, peer_host
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.debug_pb2 import Debug

_RETRY_SECONDS = 60


@dataclass
class _Orphan:
    origin: Origin
    came_at: float
    nodes: set[str] = field(default_factory=set)
    rows: Debug = field(default_factory=Debug)
    size: int = 0


class Orphans:
    """A traceback and its sources share a connection, and the graph then comes on another."""

    def __init__(self, namer: Namer, budget: Budget) -> None:
        self._namer = namer
        self._budget = budget
        self._by_peer: OrderedDict[str, _Orphan] = OrderedDict()

    def keep(self, peer: str, rows: Debug) -> Origin:
        """Returns a made-up origin, under which the rows are stored whatever happens next."""
        if peer not in self._by_peer:
            origin = self._namer.name(peer_host(peer), Names())
            self._by_peer[peer] = _Orphan(origin, time.monotonic())
        orphan = self._by_peer[peer]
        size = rows.ByteSize() + OVERHEAD_BYTES
        if self._budget.take(size):
            orphan.size += size
            orphan.rows.MergeFrom(rows)
            orphan.nodes.update(op.node for op in rows.op_sources)
        return orphan.origin

    def adopt(self, host: str, nodes: Set[str]) -> Debug | None:
        """The rows from this host that know most of these nodes, unless unlike ones do too."""
        # The runtime adds nodes of its own: its names start with `_`, and a rewrite's are few.
        own = {node for node in nodes if not node.startswith("_") and "/_" not in node}
        fitting = [
            (peer, orphan)
            for peer, orphan in self._by_peer.items()
            if peer_host(peer) == host and len(own & orphan.nodes) * 2 > len(own)
        ]
        if not fitting or any(
            o.rows.op_sources != fitting[0][1].rows.op_sources for _, o in fitting
        ):
            return None
        return self._forget(fitting[0][0]).rows

    def expire(self) -> None:
        cutoff = time.monotonic() - _RETRY_SECONDS
        for peer in [peer for peer, orphan in self._by_peer.items() if orphan.came_at < cutoff]:
            self._forget(peer)

    def _forget(self, peer: str) -> _Orphan:
        orphan = self._by_peer.pop(peer)
        self._budget.give(orphan.size)
        return orphan
