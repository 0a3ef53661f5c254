import itertools
import threading
from unittest.mock import Mock

from stepwatch.server import supervisor


class Impatient(threading.Event):
    """Notes each pause instead of taking it, and is set after so many."""

    def __init__(self, most):
        super().__init__()
        self.pauses, self._most = [], most

    def wait(self, timeout=None):
        self.pauses.append(timeout)
        if len(self.pauses) == self._most:
            self.set()
        return self.is_set()


def test_consumer_is_started_again_through_a_whole_day_of_failures(monkeypatch):
    dead = Mock(exitcode=1, **{"is_alive.return_value": False})
    problems = itertools.chain([None], itertools.repeat("cannot reach Kafka"))
    monkeypatch.setattr(supervisor, "_start", lambda settings, listener: (dead, None))
    monkeypatch.setattr(supervisor, "_await_start", lambda news, stop: next(problems))
    stop = Impatient(3000)
    supervisor.supervise(None, None, stop)
    assert stop.pauses == [0.5, 1, 2, 4, 8, 16] + [30] * 2994
