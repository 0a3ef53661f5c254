import random

import pytest

from stepwatch.gateway.pace import Pace


def simulate(pace, workers, seconds, start=0):
    """Workers that have something to send twice a second, and obey. Returns the requests and the
    last pause of each second."""
    noise, history = random.Random(1), []
    due = [start + noise.random() / 2 for _ in range(workers)]
    for second in range(start, start + seconds):
        requests = pause = 0
        for now in (second + tick / 20 for tick in range(20)):
            for worker in [worker for worker in range(workers) if due[worker] <= now]:
                pause = pace.hear(str(worker), now)
                due[worker] = now + max(pause * noise.uniform(0.8, 1.2), 0.5)
                requests += 1
        history.append((requests, pause))
    return history


def test_small_fleet_is_asked_for_nothing():
    assert {pause for _, pause in simulate(Pace(60, 100), 50, 20)} == {0}


def test_large_fleet_settles_at_the_wanted_rate_and_the_pause_ends_with_it():
    pace = Pace(60, 100)
    requests, pauses = zip(*simulate(pace, 500, 80)[20:], strict=True)
    assert set(pauses) - {0} == {5}
    assert sum(requests) / len(requests) == pytest.approx(100, rel=0.1)
    assert simulate(pace, 10, 30, start=80)[-1] == (20, 0)


@pytest.mark.parametrize(("lost_seconds", "longest"), [(600, 10), (8, 2), (1, 0)])
def test_pause_is_far_shorter_than_the_silence_that_loses_a_worker(lost_seconds, longest):
    assert max(pause for _, pause in simulate(Pace(lost_seconds, 10), 300, 30)) == longest
