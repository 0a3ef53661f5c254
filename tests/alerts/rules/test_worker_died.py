import time
from functools import cache

import pytest

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.backtest import backtest
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Heartbeat, Memory, Payload
from tests.support.pipeline import make_step

MIB = 1 << 20
STATES = "SELECT run, worker, state FROM alerts WHERE rule = 'worker_died' ORDER BY ALL"


@cache
def find_start():
    """Long enough ago that a worker which says no more is lost."""
    return round(time.time()) - 3000


@pytest.fixture(autouse=True)
def start_afresh():
    find_start.cache_clear()


def micros(seconds):
    return round((find_start() + seconds) * 1e6)


def live(pipeline, begin, end, status="RUNNING", run="r", worker="0", sizes=None, **fields):
    """A process that takes a step a second for 100 seconds, and then says `status` at `end`."""
    sizes = sizes or {"host": lambda n: 100}
    steps = [
        make_step(
            n,
            started_at_micros=micros(begin + n),
            memory=[
                Memory(allocator=name, held_bytes=size(n) * MIB, limit_bytes=1000 * MIB)
                for name, size in sizes.items()
            ],
        )
        for n in range(100)
    ]
    heartbeat = Heartbeat(
        at_micros=micros(end),
        started_at_micros=micros(begin),
        status=f"STATUS_{status}",
        host="gpu7",
        pid=41,
        **fields,
    )
    payload = Payload(steps=steps, heartbeat=heartbeat)
    pipeline.send(pipeline.sealer.seal(Origin("job", run, worker), TOPIC_STEPS, payload))


def judged(pipeline):
    pipeline.evaluate()
    replayed = backtest(pipeline.store, AlertSettings(), None, "worker_died").to_pylist()
    states = pipeline.tuples(STATES)
    assert sorted((row["run"], row["worker"], row["state"]) for row in replayed) == states
    return states


LEAK = {"host": lambda n: 90 + 9 * n}
NOW = 10**6


@pytest.mark.parametrize(
    ("error", "sizes", "words"),
    [
        ("", LEAK, "likely. Its last host memory was 981 MiB, 98% of its limit of 1000 MiB, and "),
        ("", LEAK, "was growing by 9.0 MiB a step."),
        ("", None, "Process 41 on gpu7 went silent after step 99, without saying why."),
        ("", None, " unlikely. Its last host memory was 100 MiB, 10% of its limit"),
        ("", {"host": lambda n: 100 + 150 * max(n - 95, 0)}, "is likely"),
        ("", {"host": lambda n: 120, "pool": lambda n: 970}, "The pool that it shares was 970"),
        ("", {"host": lambda n: 120, "pool": lambda n: 970}, "is likely"),
        ("", {"cuda:0": lambda n: 990}, "is unlikely"),
        (
            "MemoryError",
            None,
            "failed after step 99: MemoryError. Running out of memory is certain",
        ),
        ("torch.OutOfMemoryError: CUDA out of memory.", None, "is certain"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", None, "is certain"),
        ("ResourceExhaustedError: OOM when allocating tensor", None, "is certain"),
        ("RuntimeError: DataLoader worker (pid 9) is killed by signal: Killed.", LEAK, "is likely"),
        ("KeyError: 'room'", LEAK, "is unlikely"),
    ],
)
def test_post_mortem(pipeline, error, sizes, words):
    live(pipeline, 0, 100, "FAILED" if error else "RUNNING", sizes=sizes, error=error)
    assert judged(pipeline) == [("r", "0", "firing")]
    assert words in pipeline.value("SELECT summary FROM alerts WHERE rule = 'worker_died'")


@pytest.mark.parametrize("status", ["FINISHED", "STOPPED"])
def test_other_endings_are_no_death(pipeline, status):
    live(pipeline, 0, 100, status, sizes=LEAK)
    assert judged(pipeline) == []


@pytest.mark.parametrize("restart", ["r", "r-restart1"])
def test_preempted_attempt_whose_restart_runs_never_stays_firing(pipeline, restart):
    live(pipeline, 0, 100)
    live(pipeline, 0, 105, "FAILED", worker="1", error="DistNetworkError: connection reset")
    for worker in "01":
        live(pipeline, 2900, 3000 + 200, run=restart, worker=worker)
    assert judged(pipeline) == [("r", "0", "resolved"), ("r", "1", "resolved")]
    assert pipeline.value("SELECT status FROM runs WHERE run = $run", run=restart) == "running"


@pytest.mark.parametrize("restart", ["r", "r-restart1"])
def test_kill_for_memory_fires_though_it_is_restarted_until_the_restart_lasts(pipeline, restart):
    live(pipeline, 2700, 2800, sizes=LEAK)
    live(pipeline, 2900, 3300, run=restart)
    assert judged(pipeline) == [("r", "0", "firing")]
    live(pipeline, 2900, 3600, run=restart)
    assert judged(pipeline) == [("r", "0", "resolved")]


def test_neither_a_run_beside_it_nor_one_with_other_tags_is_a_restart(pipeline):
    live(pipeline, 10, 110, tags={"lr": "1"})
    live(pipeline, 0, NOW, run="beside", tags={"lr": "1"})
    live(pipeline, 200, NOW, run="next", tags={"lr": "2"})
    assert judged(pipeline) == [("r", "0", "firing")]


def test_lost_worker_that_is_heard_again_resolves(pipeline):
    live(pipeline, 0, 100)
    assert judged(pipeline) == [("r", "0", "firing")]
    live(pipeline, 0, NOW)
    assert judged(pipeline) == [("r", "0", "resolved")]


@pytest.mark.parametrize(("begin", "worker"), [(200, "0"), (2000, "new")])
def test_workers_of_an_earlier_attempt_do_not_decide_a_resumed_runs_status(pipeline, begin, worker):
    live(pipeline, 0, 100, "STOPPED")
    live(pipeline, 0, 100, "FAILED", worker="1", error="KeyError")
    assert pipeline.tuples("SELECT status, error FROM runs") == [("failed", "KeyError")]
    live(pipeline, begin, NOW, worker=worker)
    assert pipeline.tuples("SELECT status, error FROM runs") == [("running", None)]
