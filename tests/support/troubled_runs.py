"""Runs of the job `job` whose trouble is known. Each function gives the envelopes of its run."""

from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.reports.made_up import looped
from tests.support.fleet_history import make_loop
from tests.support.pipeline import START_MICROS, make_step

MIB = 1 << 20
GIB = 1 << 30
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 40\nCUDA out of memory'


def beat(first_seconds, last_seconds, status="RUNNING", **fields):
    first, last = (START_MICROS + round(at * 1e6) for at in (first_seconds, last_seconds))
    return {"started_at_micros": first, "at_micros": last, "status": f"STATUS_{status}", **fields}


def seal(pipeline, run, worker, topic=TOPIC_STEPS, **payload):
    return pipeline.sealer.seal(Origin("job", run, str(worker)), topic, Payload(**payload))


def memory(**gib_and_limit):
    return [
        {"allocator": name, "peak_bytes": size * GIB, "limit_bytes": limit * GIB}
        for name, (size, limit) in gib_and_limit.items()
    ]


def leak(pipeline, workers=14):
    """Training is flat. In inference, `host` grows by 1 MiB a step while `card` is the fuller."""
    frames = [
        {"file": "train.py", "line": 80, "function": "main", "code": "evaluate(model)"},
        {"file": "probe.py", "line": 12, "function": "hook", "code": "self.outputs.append(out)"},
    ]
    site = {"kind": "SITE_KIND_KEEPS", "stack": [frame | {"is_user": True} for frame in frames]}
    site |= {"holder": "Probe.outputs", "contents": "a list of 300 tensors"}
    site |= {"held_bytes": 300 * MIB, "bytes_per_step": MIB, "bytes_per_second": MIB}
    diagnosis = {"at_micros": START_MICROS + 290 * 10**6, "allocator": "host", "sites": [site]}
    for worker in range(workers):
        steps = [make_step(n, n, memory=memory(card=(12, 16))) for n in range(5)]
        for n in range(300):
            host = {"allocator": "host", "held_bytes": (1000 + n) * MIB, "limit_bytes": 4 * GIB}
            host["peak_bytes"] = host["held_bytes"]
            steps.append(
                make_step(n, 5 + n, phase="PHASE_INFER", duration_nanos=10**8, memory=[host])
            )
        yield seal(
            pipeline, "leak", worker, steps=steps, diagnoses=[diagnosis], heartbeat=beat(0, 305)
        )


def death(pipeline):
    """Worker 1 fills its card at step 19, and that brings down worker 0."""
    for worker, at, ending in (
        (0, 22, {"error": "NCCL error", "exit_code": 1}),
        (
            1,
            21,
            {"error": "CUDA out of memory", "traceback": TRACEBACK, "exit_code": 134, "signal": 6},
        ),
    ):
        used = memory(host=(30, 64), card=(15 if worker else 4, 16))
        steps = make_loop(range(20), 0, 900, 100, memory=used)
        heartbeat = beat(0, at, "FAILED", host=f"node-{worker}", pid=77, **ending)
        yield seal(pipeline, "death", worker, steps=steps, heartbeat=heartbeat)


def straggler(pipeline):
    """From step 3,000, worker 2 waits 150 ms for its data, and the others wait for it.

    Those steps are still so few that the run's pace takes them for pauses.
    """
    for worker in range(4):
        late = [0] * 3000 + [150] * 72
        times = ([50] * len(late), [1 + ms for ms in late], 5)
        if worker != 2:
            times = ([50 + ms for ms in late], 1, [5 + ms for ms in late])
        yield seal(pipeline, "straggler", worker, steps=looped(*times), heartbeat=beat(0, 168))


def name_host(number):
    return f"gpu-node-{number:02}.cluster.internal"


def uneven(pipeline, workers=32, seconds=1, run="uneven"):
    """The last worker is always 30% slower. Each of the others has one step of 20 times as long."""
    for worker in range(workers):
        is_slow = worker == workers - 1
        ms = [130 if is_slow else 2000 if n == 2 * (worker % 32) else 100 for n in range(64)]
        steps = [make_step(n, n * seconds, duration_nanos=ms[n] * 10**6) for n in range(64)]
        yield seal(pipeline, run, name_host(worker), steps=steps)


def preempted(pipeline):
    """Four attempts: lost and stopped under one name, then a third that fails, and a requeue."""
    for run, numbers, first, status, ending in (
        ("preempted", range(10), 0, "RUNNING", {}),
        ("preempted", range(5, 20), 100, "STOPPED", {}),
        ("preempted", range(20, 30), 200, "FAILED", {"error": "ValueError: bad batch"}),
        ("preempted-restart1", range(25, 40), 300, "FINISHED", {}),
    ):
        steps = make_loop(numbers, first + 1, 900, 100)
        heartbeat = beat(first, first + 1 + len(numbers), status, **ending)
        yield seal(pipeline, run, 0, steps=steps, heartbeat=heartbeat)
