"""How long a busy intake asks its clients to wait between requests."""

from stepwatch.wire.batches import LONGEST_PAUSE_SECONDS

# About a third of a core, which leaves room for bursts, traces and clients that do not listen.
_REQUESTS_PER_SECOND = 2_000
# A client sends twice a second at most, so a shorter pause would change nothing.
_SHORTEST_PAUSE_SECONDS = 0.5
_SHORTEST_WINDOW_SECONDS = 2


class Pace:
    """Shares a number of requests a second among the producers that were heard lately.

    It counts producers and not requests, since clients that obey would hide the load.
    """

    def __init__(
        self, lost_seconds: float, requests_per_second: float = _REQUESTS_PER_SECOND
    ) -> None:
        self._longest_seconds = min(LONGEST_PAUSE_SECONDS, lost_seconds / 4)
        self._per_second = requests_per_second
        self._producers: set[str] = set()
        self._window_ends_at = 0.0
        self._pause_seconds = 0.0

    def hear(self, producer_id: str, now: float) -> float:
        """The pause to ask of this producer, or 0 for none."""
        if now >= self._window_ends_at:
            self._start_window(now)
        if len(self._producers) < self._longest_seconds * self._per_second:
            self._producers.add(producer_id)
        return self._pause_seconds

    def _start_window(self, now: float) -> None:
        seconds = min(len(self._producers) / self._per_second, self._longest_seconds)
        was_idle = now > self._window_ends_at + self._longest_seconds
        self._pause_seconds = 0 if was_idle or seconds <= _SHORTEST_PAUSE_SECONDS else seconds
        self._producers.clear()
        # Long enough to hear every producer that obeys.
        self._window_ends_at = now + max(2 * self._pause_seconds, _SHORTEST_WINDOW_SECONDS)
