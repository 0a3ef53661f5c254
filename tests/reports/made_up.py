"""Runs with known figures, sent through the real pipeline."""

import itertools

import numpy as np

from stepwatch.reports.runs import find_run
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_OPERATIONS, TOPIC_STEP_STATS, TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import (
    LANE_HOST,
    LANE_KERNEL,
    PHASE_TRAIN,
    Op,
    Operation,
    Payload,
    Trace,
)
from tests.support.pipeline import START_MICROS, make_log, make_step, seal_steps

_ids = itertools.count(1)


def timed(durations_ms, peaks=None, **fields):
    peaks = [None] * len(durations_ms) if peaks is None else peaks
    return [
        make_step(n, n, peak, duration_nanos=round(ms * 1e6), **fields)
        for n, (ms, peak) in enumerate(zip(durations_ms, peaks, strict=True))
    ]


def looped(durations_ms, gaps_ms, wait_ms=None, seconds=0, **fields):
    """Steps one after another, as a client reports them: the first has no gap."""
    steps = []
    for n, (ms, gap, wait) in enumerate(np.broadcast(durations_ms, gaps_ms, wait_ms)):
        times = {"duration_nanos": ms, "gap_nanos": gap if n else None, "sync_wait_nanos": wait}
        nanos = {name: round(time * 1e6) for name, time in times.items() if time is not None}
        seconds += gap / 1000 if n else 0
        steps.append(make_step(n, seconds, **nanos, **fields))
        seconds += ms / 1000
    return steps


def op(node, ms, size=None, kernel=False):
    lane = LANE_KERNEL if kernel else LANE_HOST
    nanos = round(ms * 1e6)
    return Op(node=node, op_type="Kind", lane=lane, duration_nanos=nanos, allocated_bytes=size)


def operation(name, ms, step=None, seconds=0):
    start = step.started_at_micros if step else START_MICROS + seconds * 1_000_000
    where = {"step": step.number, "phase": PHASE_TRAIN} if step else {}
    times = {"started_at_micros": start, "ended_at_micros": start + round(ms * 1000)}
    return Operation(id=next(_ids), name=name, duration_ms=ms, **times, **where)


def send(pipeline, query, run, steps=(), ops=(), operations=(), worker="0", job="job", logs=()):
    """`ops` has a list for each of the first steps. Each of `logs` is logged in every step."""
    origin, sealer = Origin(job, run, worker), pipeline.sealer
    envelopes = [seal_steps(sealer, steps, origin)] if steps else []
    if logs:
        logged = [make_log(step, **numbers) for step in steps for numbers in logs]
        envelopes.append(sealer.seal(origin, TOPIC_STEPS, Payload(logs=logged)))
    if ops:
        traces = [Trace(step=step, ops=work) for step, work in zip(steps, ops, strict=False)]
        envelopes.append(sealer.seal(origin, TOPIC_STEP_STATS, Payload(traces=traces)))
    if operations:
        envelopes.append(sealer.seal(origin, TOPIC_OPERATIONS, Payload(operations=operations)))
    pipeline.send(*envelopes)
    return find_run(query, run, job)


def send_workers(pipeline, query, run, steps, job="job"):
    """`steps` has each worker's, by its name."""
    sealer = pipeline.sealer
    pipeline.send(*(seal_steps(sealer, own, Origin(job, run, name)) for name, own in steps.items()))
    return find_run(query, run, job)
