"""A process's end, as it and then its parent report it."""

import pytest

from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.pipeline import ORIGIN, START_MICROS

CONTEXT = {
    "host": "node-1",
    "pid": 7,
    "command": "python train.py",
    "git_commit": "1f3a",
    "gpu_model": "NVIDIA L4",
    "tags": {"team": "vision"},
}
CRASH = {"error": "ValueError: bad batch", "traceback": "Traceback (most recent call last): ..."}
DEATHS = "SELECT status, host, error, signal FROM internal.deaths ORDER BY heartbeat_at"


def beat(pipeline, seconds, status, process=0, **fields):
    heartbeat = {
        "at_micros": START_MICROS + seconds * 10**6,
        "started_at_micros": None if process is None else START_MICROS + process * 10**6,
        "status": f"STATUS_{status.upper()}",
        **fields,
    }
    return pipeline.sealer.seal(ORIGIN, TOPIC_STEPS, Payload(heartbeat=heartbeat))


def read_worker(pipeline):
    [row] = pipeline.rows(
        "SELECT * EXCLUDE (job, run, worker, started_at, last_seen_at) FROM workers"
    )
    return {name: value for name, value in row.items() if value not in (None, {})}


@pytest.mark.parametrize("order", [[[0, 1, 2]], [[0], [1], [2]], [[2], [1], [0]], [[0, 2], [1]]])
def test_parents_report_adds_to_the_childs_and_makes_no_second_death(pipeline, order):
    beats = [
        beat(pipeline, 1, "running", **CONTEXT),
        beat(pipeline, 2, "failed", exit_code=1, **CONTEXT, **CRASH),
        beat(pipeline, 3, "failed", signal=6, error="It was killed by SIGABRT"),
    ]
    for batch in order:
        pipeline.send(*(beats[index] for index in batch))
        pipeline.evaluate()
    assert read_worker(pipeline) == {"status": "failed", "signal": 6, **CONTEXT, **CRASH}
    assert pipeline.tuples(DEATHS) == [("failed", "node-1", CRASH["error"], 6)]
    assert pipeline.value("SELECT count(*) FROM alerts WHERE rule = 'worker_died'") == 1


@pytest.mark.parametrize("own", ["running", "finished"])
def test_child_that_reported_no_failure_dies_with_its_context(pipeline, own):
    pipeline.send(beat(pipeline, 1, own, **CONTEXT))
    pipeline.send(beat(pipeline, 2, "failed", signal=9, error="out of memory"))
    killed = {"status": "failed", "signal": 9, "error": "out of memory"}
    assert read_worker(pipeline) == killed | CONTEXT
    assert pipeline.tuples(DEATHS) == [("failed", "node-1", "out of memory", 9)]


def test_child_that_was_asked_to_end_keeps_that_signal_beside_its_exit_code(pipeline):
    pipeline.send(beat(pipeline, 1, "stopped", signal=15, **CONTEXT))
    pipeline.send(beat(pipeline, 2, "stopped", exit_code=0))
    assert read_worker(pipeline) == {"status": "stopped", "signal": 15, "exit_code": 0, **CONTEXT}
    assert pipeline.tuples(DEATHS) == []


@pytest.mark.parametrize("processes", [(0, 5), (None, None)], ids=["restarted", "unnamed"])
def test_another_process_inherits_nothing_and_dies_its_own_death(pipeline, processes):
    pipeline.send(beat(pipeline, 1, "failed", processes[0], signal=6, **CONTEXT, **CRASH))
    pipeline.send(beat(pipeline, 6, "failed", processes[1], exit_code=2))
    assert read_worker(pipeline) == {"status": "failed", "exit_code": 2}
    assert pipeline.tuples(DEATHS) == [
        ("failed", "node-1", CRASH["error"], 6),
        ("failed", None, None, None),
    ]
