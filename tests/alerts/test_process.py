"""The rules in their own process: it is killed or hangs, and no alert is lost or repeated."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from stepwatch.alerts.live import start_here, start_in_process
from stepwatch.alerts.process.handle import MODULE, RulesProcessError
from stepwatch.alerts.state_file import FILE_NAME
from stepwatch.errors import UnavailableError
from stepwatch.wire.envelope import Sealer
from tests.alerts.rules.test_rules import MIB, at, feed
from tests.alerts.test_restarts import troubled
from tests.support.pipeline import Pipeline, make_step, seal_steps
from tests.support.processes import find_children, has_ended
from tests.support.programs import request, wait_until

NEAR_LIMIT = [{"allocator": "host", "peak_bytes": 99, "limit_bytes": 100}]
STORED = "SELECT (FROM internal.judged), (SELECT list(alerts ORDER BY alerts) FROM alerts)"


def find_rules(pid=None):
    [process] = wait_until(lambda: find_children(pid, MODULE))
    return process


class Tripwire:
    """Starts real rules, and once armed calls `action` when their pass first reads points."""

    def __init__(self, start):
        self._start, self.action = start, None

    def __call__(self, setup, failures):
        runner = self._start(setup, failures)
        run_pass = runner.run_pass
        runner.run_pass = lambda db, *rest: run_pass(self._watching(db), *rest)
        return runner

    def _watching(self, db):
        self.execute, self.register, self._sql = db.execute, db.register, db.sql
        return self

    def sql(self, query, params=None):
        if self.action and "duration_ms" in query:
            action, self.action = self.action, None
            action()
        return self._sql(query, params=params)


def test_kills_in_mid_pass_leave_the_alerts_of_an_undisturbed_run(pipeline, tmp_path):
    with closing(Pipeline(tmp_path / "undisturbed")) as undisturbed:
        for first, stop in ((0, 450), (450, 900), (900, 1600)):
            troubled(undisturbed, range(first, stop))
        expected = undisturbed.rows("FROM alerts ORDER BY ALL")
    assert len(expected) == 5

    tripwire = Tripwire(start_in_process(pipeline.store))
    pipeline.restart_alerts(start=tripwire)
    pipeline.alerts.save_start()
    troubled(pipeline, range(450))
    for first, stop in ((450, 900), (900, 1600)):
        before, tripwire.action = pipeline.rows(STORED), find_rules().kill
        with pytest.raises(RulesProcessError, match="killed by signal 9"):
            troubled(pipeline, range(first, stop))
        assert pipeline.rows(STORED) == before
        troubled(pipeline, range(first, stop))
    assert pipeline.rows("FROM alerts ORDER BY ALL") == expected


def test_pass_that_hangs_blocks_no_ingest_checkpoint_or_reopening(pipeline):
    tripwire, stopped = Tripwire(start_in_process(pipeline.store, 3600)), threading.Event()
    pipeline.restart_alerts(start=tripwire)
    pipeline.send_steps([make_step(memory=NEAR_LIMIT)])
    tripwire.action = lambda: (find_rules().suspend(), stopped.set())
    with ThreadPoolExecutor(1) as pool:
        passing = pool.submit(pipeline.alerts.run_pass, at(1))
        try:
            assert stopped.wait(60)
            with pipeline.store.cursor() as db:
                # DuckDB refuses this beside any transaction that has written.
                db.execute("CHECKPOINT")
            pipeline.send_steps([make_step(1, 1, memory=NEAR_LIMIT)])
        finally:
            pipeline.store.reopen()
        with pytest.raises(UnavailableError):
            passing.result()
    pipeline.evaluate(at(2))
    assert pipeline.tuples("SELECT rule, fired_step FROM alerts") == [("memory_limit", 0)]


def test_silent_process_is_killed(pipeline):
    start = start_in_process(pipeline.store, silent_seconds=0.01)

    def start_stopped(setup, failures):
        runner = start(setup, failures)
        find_rules().suspend()
        return runner

    pipeline.restart_alerts(start=start_stopped)
    pipeline.send_steps([make_step(peak_bytes=MIB)])
    for seconds in ("0.01", "0.02"):
        with pytest.raises(RulesProcessError, match=f"no answer for {seconds} s, and was killed"):
            pipeline.evaluate()
        assert not find_children(None, MODULE)


def test_rules_that_keep_failing_are_started_less_and_less_often(pipeline):
    now, starts = 0, []

    def start(setup, failures):
        starts.append(now)
        if now < 10:
            raise RulesProcessError("cannot start")
        return start_here(setup, failures)

    pipeline.restart_alerts(lambda: now, start)
    pipeline.send_steps([make_step(memory=NEAR_LIMIT)])
    for now in range(16):  # noqa: B007
        with pytest.raises(UnavailableError, match="cannot start"):
            pipeline.evaluate()
    now = 16
    pipeline.evaluate()
    assert starts == [0, 1, 2, 4, 8, 16]
    assert pipeline.value("SELECT rule FROM alerts") == "memory_limit"


def test_run_deleted_while_the_process_is_dead_leaves_no_saved_state(pipeline):
    pipeline.restart_alerts(start=start_in_process(pipeline.store))
    feed(pipeline, range(10))
    pipeline.alerts.save()
    assert (pipeline.store.folder / FILE_NAME).exists()
    find_rules().kill()
    pipeline.alerts.forget_run("job", "run")
    assert not (pipeline.store.folder / FILE_NAME).exists()


def test_server_reports_a_killed_process_and_takes_the_next_one_with_it(site):
    server = site.start("consumer", env={"STEPWATCH_ALERT_SECONDS": "3600"})

    def get(path):
        return request("GET", server.url + path)

    server.settle()
    assert not find_children(server.process.pid, MODULE), "an empty store needs no rules"
    steps = seal_steps(Sealer(), [make_step(memory=NEAR_LIMIT)])
    server.post("/v1/envelopes", content=steps.SerializeToString())
    server.settle()
    first = find_rules(server.process.pid)
    loaded = " ".join(mapped.path for mapped in first.memory_maps())
    assert "/pyarrow/" in loaded
    assert "/pandas/" not in loaded
    # As from a service manager, which signals every process of a service that it stops.
    first.send_signal(signal.SIGTERM)
    server.settle()
    assert find_rules(server.process.pid) == first

    first.kill()
    server.settle()
    assert "the rules process was killed by signal 9" in server.log.read_text()
    assert get("/readyz").status_code == 200
    assert server.rows("SELECT rule FROM alerts") == [{"rule": "memory_limit"}]
    second = find_rules(server.process.pid)
    server.process.kill()
    wait_until(lambda: has_ended(second))
