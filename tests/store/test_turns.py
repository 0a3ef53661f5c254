import threading
from concurrent.futures import ThreadPoolExecutor

from stepwatch.store.turns import Turns


def test_work_waits_for_a_turn_to_end():
    turns, done = Turns(patience_seconds=60), threading.Event()

    def work():
        items = list(turns.between("ab"))
        done.set()
        return items

    with ThreadPoolExecutor(1) as pool:
        with turns.first():
            working = pool.submit(work)
            assert not done.wait(0.1)
        assert working.result() == ["a", "b"]


def test_work_goes_on_beside_a_turn_that_never_ends():
    turns = Turns(patience_seconds=0.05)
    with turns.first():
        # A wait before each would outlast the test's time limit.
        assert list(turns.between(range(100_000))) == list(range(100_000))


def test_work_need_not_wait_for_the_rest_of_a_turn_that_ended_early():
    turns = Turns(patience_seconds=3600)
    with turns.first():
        turns.end()
        assert list(turns.between("ab")) == ["a", "b"]
