"""Runs that have gaps, logged numbers and context. A step plus its gap is given in milliseconds.

- `bert/a` is synchronous, and its rank on `node-2` computes for 150 against 90. All take 200.
- `vit/a` is synchronous without sync waits. On `node-2` the loader takes 110 against 10, and on
  every rank a checkpoint takes 5 seconds before step 10. Its GPUs are mostly idle.
- `t5/a` is synchronous without sync waits, so nothing shows which of its ranks is slow.
- `tune` runs on one host at a time. Commit `bbb` slows its loader, and `ccc` doubles its memory.
  It is slow on `node-2`, and on another model of GPU. It uses a fraction of its container.
- `gpt` is preempted twice: once it comes back under its name, and once as `-restart1`.
"""

import math

from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.pipeline import make_log, make_step

GIB = 1 << 30


def make_loop(numbers, seconds, ms, gap_ms, wait_ms=None, pauses=(), **fields):
    """One process's steps, of which the first has no gap. `pauses` has longer gaps, by number."""
    steps = []
    for number in numbers:
        gap = dict(pauses).get(number, gap_ms)
        seconds += (ms + gap) / 1000 if steps else 0
        times = {
            "duration_nanos": round(ms * 1e6),
            "gap_nanos": round(gap * 1e6) if steps else None,
            "sync_wait_nanos": None if wait_ms is None else round(wait_ms * 1e6),
        }
        steps.append(make_step(number, seconds, **times, **fields))
    return steps


def fill_fleet_history(pipeline):
    envelopes = []

    def report(name, steps, host, logs=(), gpu_percent=None, **context):
        first, last = (steps[index].started_at_micros for index in (0, -1))
        beat = {"at_micros": last + 10**6, "started_at_micros": first, "status": "STATUS_FINISHED"}
        readings = [("cpu", 5), ("cuda:0", gpu_percent)] if gpu_percent else []
        payload = Payload(
            steps=steps,
            logs=logs,
            heartbeat=beat | {"host": host, **context},
            utilization=[{"at_micros": last, "device": d, "percent": p} for d, p in readings],
        )
        envelopes.append(pipeline.sealer.seal(Origin(*name.split("/")), TOPIC_STEPS, payload))

    for rank in range(3):
        host = f"node-{rank}"
        steps = make_loop(range(20), 0, 190, 10, 40 if rank == 2 else 100, memory=_memory(60, 64))
        # Two micro-batches of 16 in each step.
        logs = [make_log(step, loss=20 - step.number, samples=16) for step in steps for _ in "12"]
        report(f"bert/a/{rank}", steps, host, logs, gpu_percent=90)

        ms, gap_ms = (90, 110) if rank == 2 else (190, 10)
        steps = make_loop(range(21), 60, ms, gap_ms, pauses={10: gap_ms + 5000})
        logs = [make_log(s, loss=math.nan if s.number == 20 else 2) for s in steps]
        report(f"vit/a/{rank}", steps, host, logs, gpu_percent=20 + 10 * rank)

        report(f"t5/a/{rank}", make_loop(range(20), 120, 190, 10), host)

    launches = [
        ("aaa", "node-0", "A100", 10, 1),
        ("aaa", "node-1", "A100", 10, 1),
        ("aaa", "node-2", "A100", 60, 1),
        ("bbb", "node-0", "A100", 110, 1),
        ("ccc", "node-0", "A100", 110, 2),
        ("ddd", "node-3", "T4", 310, 2),
    ]
    for number, (commit, host, model, gap_ms, gib) in enumerate(launches):
        steps = make_loop(
            range(10), 180 + 60 * number, 90, gap_ms, memory=_memory(4 * gib, 64, gib)
        )
        report(f"tune/{number}/0", steps, host, git_commit=commit, gpu_model=model)

    report("gpt/long/0", make_loop(range(30), 600, 900, 100), "node-0")
    report("gpt/long/0", make_loop(range(20, 50), 700, 900, 100), "node-0")
    report("gpt/long-restart1/0", make_loop(range(45, 60), 900, 900, 100), "node-0")

    pipeline.send(*envelopes)
    refresh_rollups(pipeline.store)


def _memory(pool_gib, limit_gib, host_gib=1):
    return [
        {"allocator": name, "peak_bytes": gib * GIB, "limit_bytes": limit_gib * GIB}
        for name, gib in (("pool", pool_gib), ("host", host_gib))
    ]
