"""How often each peer may ask."""

from collections import OrderedDict
from collections.abc import Hashable

_MOST_PEERS = 65_536


class Rates:
    """A bucket per peer that holds one second's requests. For one thread."""

    def __init__(self, per_second: int, most_peers: int = _MOST_PEERS) -> None:
        self.per_second = per_second
        self._most_peers = most_peers
        self._buckets: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def admits(self, peer: Hashable, now: float) -> bool:
        left, then = self._buckets.pop(peer, (self.per_second, now))
        left = min(left + (now - then) * self.per_second, self.per_second)
        admitted = left >= 1
        self._buckets[peer] = (left - admitted, now)
        if len(self._buckets) > self._most_peers:
            # The one that has been quiet for longest, whose bucket is the likeliest to be full.
            self._buckets.popitem(last=False)
        return admitted
