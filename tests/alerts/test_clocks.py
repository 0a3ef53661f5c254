"""Workers' clocks may be wrong, and their steps late. Only the server's clock says who is alive."""

import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from stepwatch.server import schedule
from stepwatch.settings import load
from stepwatch.wire.envelope import Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_DEBUG_EVENTS, TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.history import make_debug
from tests.support.pipeline import ORIGIN, make_step
from tests.support.programs import wait_until

MIB, YEAR = 1 << 20, 365 * 86_400
FIRING = "SELECT list(rule ORDER BY rule) FROM alerts WHERE state = 'firing'"


def report(pipeline, ago, numbers=(), mib=lambda n: 100, ms=10, status="RUNNING", **beat):
    """Steps a second apart, the last of them and a heartbeat so many seconds ago."""
    end = time.time() - ago
    steps = [
        make_step(
            n,
            started_at_micros=round((end - numbers[-1] + n) * 1e6),
            duration_nanos=ms * 10**6,
            memory=[{"allocator": "host", "peak_bytes": int(mib(n) * MIB), "limit_bytes": 2**30}],
        )
        for n in numbers
    ]
    heartbeat = {"at_micros": round(end * 1e6), "status": f"STATUS_{status}", **beat}
    pipeline.serve(
        pipeline.sealer.seal(ORIGIN, TOPIC_STEPS, Payload(steps=steps, heartbeat=heartbeat))
    )
    pipeline.evaluate()


def listen(pipeline, until, since=-9999):
    """As if ingest had gone on for that many seconds from now, and had last restarted then."""
    times = [datetime.now(UTC) + timedelta(seconds=seconds) for seconds in (until, since)]
    with pipeline.store.transaction() as db:
        db.execute("DELETE FROM internal.progress")
        db.execute("INSERT INTO internal.progress VALUES (?, ?)", times)
    pipeline.evaluate()
    return pipeline.value(FIRING)


def test_step_dated_a_year_ahead_blinds_nothing(pipeline):
    report(pipeline, 500, range(200))
    report(pipeline, -YEAR, [200])
    report(pipeline, 0, range(201, 696), lambda n: 100 + (n - 200) * 1.8, ms=50)
    assert pipeline.value(FIRING) == ["latency_regression", "memory_growth", "memory_limit"]
    rate = pipeline.value("SELECT bytes_per_hour FROM alerts WHERE rule = 'memory_growth'")
    assert rate == pytest.approx(1.8 * 3600 * MIB, rel=0.1)
    report(pipeline, 0, status="FINISHED")
    assert pipeline.tuples("SELECT status, last_seen_at < now() + INTERVAL 1 MINUTE FROM runs") == [
        ("finished", True)
    ]
    assert pipeline.value(FIRING) is None


def test_long_request_that_is_stored_after_a_later_one_is_judged(pipeline):
    report(pipeline, 5, [1])
    report(pipeline, 60, [0], lambda n: 1020)
    assert pipeline.value(FIRING) == ["memory_limit"]


@pytest.mark.parametrize("behind", [0, 7200, -7200])
def test_stall_goes_by_the_servers_clock_and_only_while_it_listened(pipeline, behind):
    report(pipeline, behind + 20, range(10))
    assert listen(pipeline, until=500) is None
    assert listen(pipeline, until=700, since=690) is None
    assert listen(pipeline, until=700) == ["stalled"]
    with pipeline.store.transaction() as db:
        db.execute("UPDATE alerts SET pending_at = pending_at - INTERVAL 1 SECOND")
    report(pipeline, behind, [10])
    assert pipeline.tuples("SELECT state, resolved_step FROM alerts") == [("resolved", 10)]


@pytest.mark.parametrize(("phase", "firing"), [("PHASE_TRAIN", ["stalled"]), ("PHASE_INFER", None)])
def test_hang_in_the_first_training_step_is_a_stall(pipeline, phase, firing):
    report(pipeline, 0, phase=phase)
    assert listen(pipeline, until=700) == firing


def test_resumed_run_is_not_stalled_by_its_pause(pipeline):
    report(pipeline, 3600, range(10), status="FINISHED")
    with pipeline.store.transaction() as db:
        db.execute("UPDATE internal.workers SET stepped_at = stepped_at - INTERVAL 1 HOUR")
    report(pipeline, 0)
    assert listen(pipeline, until=10) is None


def test_run_known_only_from_the_debugger_is_running_and_then_not_lost(site):
    server = site.start(env={"STEPWATCH_LOST_SECONDS": "3"})
    payload = Payload(debug=make_debug([make_step()]))

    body = Sealer().seal(ORIGIN, TOPIC_DEBUG_EVENTS, payload).SerializeToString()
    server.post("/v1/envelopes", content=body)
    assert wait_until(lambda: server.rows("SELECT status FROM runs")) == [{"status": "running"}]
    wait_until(lambda: server.rows("FROM runs WHERE status = 'finished'"))
    server.settle()
    assert server.rows("FROM alerts") == []


def test_jobs_go_on_when_the_system_clock_is_set_back(pipeline, monkeypatch):
    jobs = schedule.Schedule(pipeline.store, load(alert_seconds=0.2))

    def last_pass():
        return next(task.succeeded_at for task in jobs.report() if task.name == "alerts")

    class Earlier(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) - timedelta(hours=1)

    with jobs.running():
        before = wait_until(last_pass)
        for module in (schedule.__name__, "apscheduler.schedulers.base"):
            monkeypatch.setattr(f"{module}.datetime", Earlier)
        first = wait_until(lambda: (at := last_pass()) < before and at)
        wait_until(lambda: last_pass() > first)


def test_slow_sql_rule_delays_no_built_in_one(pipeline, monkeypatch):
    is_running, may_end = threading.Event(), threading.Event()

    def hang(*arguments, **options):
        is_running.set()
        may_end.wait(60)
        raise TimeoutError

    monkeypatch.setattr("stepwatch.alerts.rules.sql.run_query", hang)
    rules = {"sql": [{"name": "slow", "sql": "FROM runs"}]}
    with schedule.Schedule(pipeline.store, load(alert_seconds=0.2, alerts=rules)).running():
        assert is_running.wait(30)
        memory = [{"allocator": "host", "peak_bytes": 99, "limit_bytes": 100}]
        pipeline.send_steps([make_step(memory=memory)])
        assert wait_until(lambda: pipeline.value(FIRING)) == ["memory_limit"]
        may_end.set()
