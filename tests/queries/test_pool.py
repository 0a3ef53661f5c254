import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from stepwatch.errors import BadInputError, BusyError, UnavailableError
from stepwatch.queries.guard import Limits, run_query
from stepwatch.queries.limits import Capacity
from stepwatch.queries.pool import find_pool
from stepwatch.queries.stream import Stream
from stepwatch.store.database import Store
from tests.support.processes import find_children, has_ended, kill_all
from tests.support.programs import wait_until

LIMITS = Limits(seconds=300, rows=1000, capacity=Capacity(processes=1, memory_mb=300))
IMPATIENT = replace(LIMITS, wait_seconds=0.05)
ENDLESS = "FROM range(10000000000000)"
SLOW = f"SELECT sum(hash(range)) {ENDLESS}"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with closing(Store(tmp_path_factory.mktemp("store"))) as store:
        yield store
    find_pool(LIMITS).close_idle()


def ask(store, limits=LIMITS):
    return run_query(store, "SELECT 1 AS n", {}, limits).table["n"].to_pylist()


def is_busy(store):
    try:
        return not ask(store, IMPATIENT)
    except BusyError as error:
        return "raise query_processes" in str(error)


def kill_query_processes():
    processes = find_children(os.getpid(), "stepwatch.queries")
    kill_all(processes)
    wait_until(lambda: all(map(has_ended, processes)))
    return len(processes)


def kill_until_done(query):
    """A query whose process dies before it has begun is given another."""

    def is_done():
        # Listed first, so that the process of a query that comes after this one is spared.
        processes = find_children(os.getpid(), "stepwatch.queries")
        return query.done() or kill_all(processes)

    wait_until(is_done)


def test_query_waits_its_turn_and_a_killed_process_is_replaced(store):
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(run_query, store, SLOW, {}, LIMITS)
        wait_until(lambda: is_busy(store))
        waiting = threads.submit(ask, store)
        assert ask(store, replace(IMPATIENT, is_live_rule=True)) == [1]
        assert not waiting.done()
        kill_until_done(slow)
        with pytest.raises(UnavailableError, match="process ended"):
            slow.result()
        assert waiting.result() == [1]
    assert kill_query_processes()
    assert ask(store) == [1]


def test_idle_streams_hold_up_only_another_long_stream(store):
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        idle = [stack.enter_context(closing(Stream(store, ENDLESS, {}, LIMITS))) for _ in "12"]
        assert ask(store, IMPATIENT) == [1]
        assert sum(map(len, Stream(store, "FROM range(5)", {}, IMPATIENT))) == 5
        with pytest.raises(BusyError):
            Stream(store, ENDLESS, {}, IMPATIENT)
        waiting = threads.submit(Stream, store, "FROM range(50000)", {}, LIMITS)
        idle[0].close()
        assert sum(map(len, waiting.result())) == 50_000
        assert next(idle[1])["range"][0].as_py() == 0


def test_closing_a_stream_stops_the_batch_that_is_awaited(store):
    stream = Stream(store, f"{ENDLESS} WHERE range < 3e6 OR hash(range) = 1", {}, LIMITS)
    closer = threading.Timer(0.3, stream.close)
    closer.start()
    with pytest.raises(BadInputError, match="closed"):
        list(stream)
    closer.join()


def test_result_that_would_fill_the_stores_process_is_refused_or_sent_in_pieces(store):
    sql, limits = "SELECT repeat('x', 20000) || range FROM range(600)", replace(LIMITS, result_mb=9)
    with pytest.raises(BadInputError, match="the result is larger than 9 MiB"):
        run_query(store, sql, {}, limits)
    with pytest.raises(BadInputError, match="the result is larger"):
        run_query(store, "SELECT list(range > 1) OVER () FROM range(2000)", {}, limits)
    assert [len(batch) for batch in Stream(store, sql, {}, limits)] == [300, 300]
    with pytest.raises(BadInputError, match="a row of the result is larger"):
        Stream(store, "SELECT repeat('x', 10000000)", {}, limits)


def test_query_spills_within_its_share_of_the_disk(store):
    sql = "SELECT count(DISTINCT hash(range)) AS n FROM range(12000000)"
    assert run_query(store, sql, {}, LIMITS).table["n"].to_pylist() == [12_000_000]
    no_disk = replace(LIMITS, capacity=replace(LIMITS.capacity, disk_mb=0))
    with pytest.raises(BadInputError, match="raise query_disk_mb"):
        run_query(store, sql, {}, no_disk)
