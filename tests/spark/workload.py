"""A lake that two shards' stores publish, in which every cookbook question has a long answer.

Beside the tests' two histories it has noisy runs, whose medians and orders depend on every row,
recorded traces, and the cases where engines differ: NULLs, ties, zeros, NaN and infinity.
"""

import math
import random
from contextlib import ExitStack, closing
from datetime import timedelta

from stepwatch.importers.files import read_file
from stepwatch.importers.traces.placement import Labels
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.lake.place import Place, list_tables
from stepwatch.store.lake.publisher import LakePublisher
from stepwatch.wire.envelope import Origin
from stepwatch.wire.shards import find_shard
from stepwatch.wire.v1 import envelope_pb2 as topics
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, Payload
from tests.support.fleet_history import GIB, fill_fleet_history, make_loop
from tests.support.history import END, MIB, fill_history, make_debug
from tests.support.pipeline import Pipeline, make_log, make_step
from tests.support.programs import DATA

SHARDS = 2
NOISY_JOBS = ["asr", "Bart", "clip", "détr", "gan", "o'clock", "unet", "yolo"]
# Each job's launches: the name, the first step, and the commit.
LAUNCHES = [("a", 0, "c1"), ("b", 0, "c1"), ("b-restart1", 50, "c2"), ("c", 0, "c3")]


def fill_lake(lake, folder):
    """Returns each shard's jobs. The stores are left in `folder`, as `shard-0` and `shard-1`."""
    with ExitStack() as stack:
        pipelines, publishers = [], []
        for shard in range(SHARDS):
            pipeline = stack.enter_context(closing(Pipeline(folder / f"shard-{shard}")))
            pipelines.append(pipeline)
            publisher = LakePublisher(pipeline.store, lake, shard, SHARDS)
            publishers.append(stack.enter_context(closing(publisher)))
        fill_history(pipelines[0])
        fill_fleet_history(pipelines[1])
        for publisher in publishers:
            publisher.publish()
        # As in an older lake, Spark has to read a checkpoint, and then commits that replace files.
        for table in filter(None, map(Place(lake).open_table, list_tables())):
            table.create_checkpoint()
        _add_runs(pipelines, folder)
        for publisher in publishers:
            publisher.publish()
        return [{job for (job,) in p.tuples("SELECT job FROM runs")} for p in pipelines]


def _add_runs(pipelines, folder):
    noise = random.Random(1)
    messages = [
        *(message for job in NOISY_JOBS for message in _make_noisy_job(job, noise)),
        *(_make_leak(job, noise) for job in NOISY_JOBS),
        *_make_odd_jobs(),
        *_read_imports(folder),
    ]
    for shard, pipeline in enumerate(pipelines):
        own = [message for message in messages if find_shard(message[0].job, SHARDS) == shard]
        pipeline.send(*(pipeline.sealer.seal(*message) for message in own))
        refresh_rollups(pipeline.store)
        pipeline.evaluate(END + timedelta(seconds=5))
        assert not pipeline.rows("FROM dead_letters")
    # The only column of bytes is a dead letter's.
    pipelines[0].put_raw(b"\xff\x00 no envelope")
    pipelines[0].drain()


def _make_noisy_job(job, noise):
    limit, size = noise.choice([8, 16, 64]) * GIB, noise.choice([1, 2, 3, 4])
    ms = noise.uniform(200, 400)
    for place, (run, first_step, commit) in enumerate(LAUNCHES):
        ms *= noise.uniform(0.9, 1.4)
        is_live = place == len(LAUNCHES) - 1
        # The last launch is still running at `END`.
        seconds = 290 * place + noise.uniform(0, 20) + (230 if is_live else 0)
        context = {"git_commit": commit, "gpu_model": "A100" if size > 2 else ""}
        for worker in range(size):
            origin = Origin(job, run, str(worker))
            status = "RUNNING" if is_live else noise.choice(["FINISHED"] * 5 + ["FAILED"])
            steps = _make_noisy_steps(noise, first_step, seconds, ms, limit)
            yield _report(
                origin, steps, noise, status, host=f"node-{noise.randrange(6)}", **context
            )
            if worker == 0:
                yield from _make_details(origin, steps, noise)


def _make_noisy_steps(noise, first_step, seconds, ms, limit):
    ms *= noise.choice([1, 1, 1.3])
    gap_ms, slows_at = noise.choice([5, 5, 90]), noise.randrange(400)
    numbers = [*range(first_step, first_step + noise.randrange(70, 80))]
    numbers += range(numbers[-1] - noise.randrange(8), numbers[-1] + 40)
    steps, base = [], noise.randrange(500, 1500) * MIB
    for place, number in enumerate(numbers):
        duration = ms * noise.lognormvariate(0, 0.05) * (1.6 if place > slows_at else 1)
        gap = gap_ms * noise.lognormvariate(0, 0.2) + (4000 if noise.random() < 0.004 else 0)
        seconds += (duration + gap) / 1000 + 0.3
        held = base + noise.randrange(MIB)
        memory = [
            {"allocator": "host", "held_bytes": held, "peak_bytes": held + noise.randrange(MIB)},
            {"allocator": "cuda:0", "peak_bytes": base, "reserved_bytes": 2 * base},
            {"allocator": "cuda:1", "held_bytes": base + noise.randrange(MIB)},
        ]
        times = {
            "duration_nanos": round(duration * 1e6),
            "gap_nanos": round(gap * 1e6) if place else None,
            "sync_wait_nanos": round(noise.uniform(0, 2e7)) if gap_ms == 5 else None,
        }
        kind = {"traced": place % 50 == 7, "phase": PHASE_INFER if place > 105 else "PHASE_TRAIN"}
        memory = [reading | {"limit_bytes": limit} for reading in memory]
        steps.append(make_step(number, seconds, memory=memory, **times, **kind))
    return steps


def _make_leak(job, noise):
    """It is still growing at `END`. Without a limit, it has no forecast."""
    rate, limit = noise.randrange(4 * MIB, 9 * MIB), noise.choice([4 * GIB, 4 * GIB, None])
    steps = make_loop(range(300), 900, 900, 100)
    for step in steps:
        held = GIB + rate * step.number
        step.memory.add(allocator="host", held_bytes=held, peak_bytes=held, limit_bytes=limit)
    return _report(Origin(f"{job}-leak", "a", "0"), steps, noise, "RUNNING")


def _report(origin, steps, noise, status="FINISHED", **context):
    first, last = steps[0].started_at_micros, steps[-1].started_at_micros
    beat = {"started_at_micros": first, "at_micros": last + 10**6, "status": f"STATUS_{status}"}
    beat["error"] = "RuntimeError: 50% of 'loss'\nis NaN" if status == "FAILED" else ""

    def draw_loss(step):
        if noise.random() < 0.003:
            return noise.choice([math.nan, math.inf, -math.inf])
        return 9 / (1 + abs(step.number) / 20) + noise.random()

    payload = Payload(
        steps=steps,
        heartbeat=beat | context,
        logs=[make_log(s, loss=draw_loss(s), samples=noise.randrange(28, 33)) for s in steps],
        utilization=[
            {"at_micros": at, "device": device, "percent": noise.uniform(0, 100)}
            for at in (first, last)
            for device in ("cpu", "cuda:0")
        ],
    )
    return origin, topics.TOPIC_STEPS, payload


def _make_details(origin, steps, noise):
    if origin.run == "a":
        yield origin, topics.TOPIC_DEBUG_EVENTS, Payload(debug=make_debug(steps[48:53]))
    operations = [
        {
            "id": 2 * step.id + index,
            "name": name,
            "source": source,
            "started_at_micros": step.started_at_micros,
            "ended_at_micros": step.started_at_micros + 1000,
            "duration_ms": noise.uniform(1, 90),
            "memory_before": noise.choice([0, GIB, GIB, GIB]),
            "memory_after": GIB + noise.randrange(-3 * MIB, 4 * MIB),
        }
        for step in steps[:30]
        for index, (name, source) in enumerate([("load", "train.py:7"), ("forward", "")])
    ]
    yield origin, topics.TOPIC_OPERATIONS, Payload(operations=operations)
    lanes = [("KERNEL", "MatMul"), ("KERNEL", ""), ("COPY", "MEMCPYHtoD"), ("HOST", "MatMul")]
    ops = [
        {
            "device": "GPU:0",
            "lane": f"LANE_{lane}",
            "node": "dense",
            "op_type": op_type,
            "start_nanos": 1000 * steps[7].started_at_micros,
            "duration_nanos": noise.randrange(10**7),
        }
        for lane, op_type in noise.choices(lanes, k=6)
    ]
    yield origin, topics.TOPIC_STEP_STATS, Payload(traces=[{"step": steps[7], "ops": ops}])


def _make_odd_jobs():
    noise = random.Random(2)
    # A median of zero, as a divisor.
    instant = make_loop(range(9), 0, 0, 0) + make_loop(range(9, 14), 60, 5, 0)
    yield _report(Origin("instant", "a", "0"), instant, noise, host="node-0")
    yield _report(Origin("instant", "a", "1"), make_loop(range(9), 0, 8, 0), noise, host="node-1")
    # Equal stalls at one moment, of which one has no number.
    tied = [
        *make_loop(range(9), 0, 10, 1),
        *(make_step(n, 9, duration_nanos=10**9) for n in (None, 9)),
    ]
    yield _report(Origin("tied", "a", "0"), tied, noise)
    # It died before any step had a number or a duration.
    yield _report(Origin("crashed", "a", "0"), [make_step(None, 1150)], noise, "FAILED")
    # A sample, which has no step, is as full as a step at the same moment.
    full = [{"allocator": "host", "peak_bytes": 99 * MIB + 1, "limit_bytes": 100 * MIB}]
    step, sample = make_step(3, 5, memory=full), make_step(None, 5, memory=full)
    yield Origin("full", "a", "0"), topics.TOPIC_STEPS, Payload(steps=[step], samples=[sample])


def _read_imports(folder):
    lines = [f"{n},{900 if n == 50 else 10},{(100 + n) * MIB}" for n in range(300)]
    (untimed := folder / "steps.csv").write_text("\n".join(["step,duration_ms,peak_bytes", *lines]))
    (peaks := folder / "peaks.csv").write_text("step,peak_bytes\n0,5\n")
    mlp, cnn = (DATA / f"{name}_bfc-train-step1.pb" for name in ("mlp", "cnn"))
    jobs = {
        "traced": [mlp, cnn],
        "mixed": [untimed, mlp],
        "bare": [peaks, mlp],
        "recorded": [DATA / "gpu-quirks.pbtxt", DATA / "transformer-train-step1.pb"],
    }
    for job, paths in jobs.items():
        for run, path in zip("ab", paths, strict=True):
            for piece in read_file(path, Labels(job, run)):
                yield piece.origin, piece.topic, piece.payload
