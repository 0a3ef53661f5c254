"""The kernel's count of the processes that it has killed for lack of memory."""

import time
from collections import deque

from stepwatch.client.measure import pool
from stepwatch.client.measure.counters import read_sizes

# The count rises as the signal is sent, and a large process takes many seconds to go.
_RECENT_SECONDS = 30


class OomKills:
    """Those in our cgroup and under it. Without a cgroup's count, those on the whole machine."""

    def __init__(self) -> None:
        files = [*pool.list_oom_files(), f"{pool.ROOT}/proc/vmstat"]
        self._file = next((file for file in files if read_sizes(file, "oom_kill")), files[-1])
        self._count = read_sizes(self._file, "oom_kill").get("oom_kill", 0)
        self._unclaimed: deque[float] = deque(maxlen=1000)

    def read(self) -> None:
        count = read_sizes(self._file, "oom_kill").get("oom_kill", self._count)
        self._unclaimed.extend([time.monotonic()] * (count - self._count))
        self._count = count

    def claim(self) -> bool:
        """Whether there is a recent kill that no other death has been put down to."""
        self.read()
        while self._unclaimed:
            if self._unclaimed.popleft() > time.monotonic() - _RECENT_SECONDS:
                return True
        return False
