"""Gaps, logged numbers, utilization and context, from the wire to their tables."""

import math

import pytest

from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import (
    PHASE_INFER,
    STATUS_RUNNING,
    Heartbeat,
    Log,
    Metric,
    Payload,
    Step,
    Utilization,
)
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.pipeline import ORIGIN, START_MICROS, make_log, make_step


def seal(pipeline, **fields):
    return pipeline.sealer.seal(ORIGIN, TOPIC_STEPS, Payload(**fields))


def reading(**fields):
    return Utilization(**{"at_micros": START_MICROS, "device": "cpu", "percent": 50} | fields)


def test_gap_and_sync_wait_are_null_unless_they_are_sent(pipeline):
    pipeline.send_steps(
        [
            make_step(0, 0),
            make_step(1, 1, gap_nanos=0),
            make_step(2, 2, gap_nanos=2_500_000, sync_wait_nanos=750_000),
        ]
    )
    stored = pipeline.tuples("SELECT gap_ms, sync_wait_ms FROM steps ORDER BY step")
    assert stored == [(None, None), (0, None), (2.5, 0.75)]


@pytest.mark.parametrize("trace_first", [False, True])
def test_step_merged_with_its_trace_keeps_its_gap(pipeline, trace_first):
    bare = make_step(7)
    timed = make_step(7, id=bare.id, gap_nanos=3_000_000, sync_wait_nanos=1_000_000)
    sends = [lambda: pipeline.send_steps([timed]), lambda: pipeline.send_trace(StepStats(), bare)]
    for send in sends[:: -1 if trace_first else 1]:
        send()
    assert pipeline.tuples("SELECT traced, gap_ms, sync_wait_ms FROM steps") == [(True, 3, 1)]


def test_every_logged_number_is_a_row_and_a_copy_of_its_envelope_adds_none(pipeline):
    step, outside = make_step(3, phase=PHASE_INFER), make_step(None, 5)
    logs = [
        make_log(step, loss=1.5, samples=8),
        make_log(step, samples=8),
        make_log(step),
        make_log(outside, a=math.nan, b=-math.inf),
    ]
    envelope = seal(pipeline, logs=logs)
    pipeline.send(envelope)
    pipeline.send(envelope)
    assert pipeline.tuples("SELECT phase, step, step_id, name, value::TEXT FROM metrics") == [
        ("infer", 3, step.id, "loss", "1.5"),
        ("infer", 3, step.id, "samples", "8.0"),
        ("infer", 3, step.id, "samples", "8.0"),
        ("train", None, outside.id, "a", "nan"),
        ("train", None, outside.id, "b", "-inf"),
    ]
    assert pipeline.rows("FROM steps") == []
    assert pipeline.tuples("SELECT epoch(last_seen_at - started_at) FROM workers") == [(5,)]


def test_metrics_that_come_after_their_step_are_new_to_the_rules(pipeline):
    pipeline.send_steps([step := make_step()])
    pipeline.send(seal(pipeline, logs=[make_log(step, loss=1)]))
    steps, metrics, workers = (
        pipeline.value(f"SELECT batch FROM internal.{table}")
        for table in ("steps", "metrics", "workers")
    )
    assert steps < metrics == workers


def test_utilization_and_context_are_stored(pipeline):
    context = {"command": "python 'my train.py'", "git_commit": "1f3a", "gpu_model": "NVIDIA L4"}
    beat = Heartbeat(at_micros=START_MICROS, status=STATUS_RUNNING, **context)
    readings = [reading(percent=340.5), reading(device="cuda:0", percent=0)]
    pipeline.send(seal(pipeline, heartbeat=beat))
    pipeline.send(seal(pipeline, utilization=readings))
    assert pipeline.rows("SELECT command, git_commit, gpu_model FROM workers") == [context]
    assert pipeline.tuples("SELECT epoch_us(started_at), device, percent FROM utilization") == [
        (START_MICROS, "cpu", 340.5),
        (START_MICROS, "cuda:0", 0),
    ]


def test_bad_messages_are_dead_letters_that_say_why_and_spare_their_batch(pipeline):
    loss = [Metric(name="loss", value=1)]
    bad = [
        ({"steps": [make_step(gap_nanos=-1)]}, "a step has a negative gap"),
        ({"steps": [make_step(gap_nanos=2**63 - 1)]}, "a gap lasts over 20 years"),
        ({"steps": [make_step(sync_wait_nanos=-1)]}, "a step has a negative wait"),
        ({"logs": [Log(metrics=loss)]}, "a log names no step"),
        ({"logs": [Log(step=make_step(id=0), metrics=loss)]}, "a step has no id"),
        (
            {"logs": [Log(step=Step(id=1), metrics=loss)]},
            "started_at_micros is not a time from 1970 to 2200",
        ),
        *(
            (
                {"logs": [make_log(make_step(), **{"fine": 1, name: 1})]},
                "a metric's name must have 1 to 256 characters",
            )
            for name in ("", "x" * 257)
        ),
        ({"utilization": [reading(device="")]}, "a device's name must have 1 to 256 characters"),
        ({"utilization": [reading(at_micros=0)]}, "at_micros is not a time from 1970 to 2200"),
        *(
            ({"utilization": [reading(percent=p)]}, "a utilization is negative or not finite")
            for p in (-1, math.nan, math.inf)
        ),
    ]
    good = {"logs": [make_log(make_step(), **{"é" * 256: 2})], "utilization": [reading()]}
    pipeline.send(*(seal(pipeline, **fields) for fields in [good, *(f for f, _ in bad), good]))
    reasons = pipeline.tuples("SELECT reason FROM dead_letters ORDER BY position")
    assert reasons == [(reason,) for _, reason in bad]
    assert pipeline.tuples("SELECT value FROM metrics") == [(2,), (2,)]
    assert pipeline.value("SELECT count(*) FROM utilization") == 2
