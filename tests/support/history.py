"""Twenty minutes in the life of two jobs, which send no gaps and no logged numbers.

- `resnet/monday` is healthy: 100 ms a step. It redoes steps 25 to 29 after a checkpoint.
- `resnet/tuesday` takes 120 ms a step. Worker 1 leaks, nears its limit and dies. Worker 2 takes
  240 ms from its third minute. Worker 0 stalls at step 40, and has traces and a NaN.
- `ranker/live` serves at 5 ms a step.
"""

from datetime import UTC, datetime, timedelta

from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1 import envelope_pb2 as topics
from stepwatch.wire.v1.debug_pb2 import Debug
from stepwatch.wire.v1.payload_pb2 import Payload
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.pipeline import START_MICROS, make_step, seal_trace

MIB = 1 << 20
START = datetime.fromtimestamp(START_MICROS / 1e6, UTC)
END = START + timedelta(minutes=20)
POINTER = 2**64 - 4096
_TUESDAY_SECONDS = 600


def fill_history(pipeline):
    """Store it, roll it up and judge it. Every row's time is between `START` and `END`."""
    sealer, envelopes = pipeline.sealer, []

    def seal(origin, topic, **payload):
        envelopes.append(sealer.seal(origin, topic, Payload(**payload)))

    def report(origin, steps, error=""):
        beat = {
            "at_micros": steps[-1].started_at_micros + 1_000_000,
            "status": "STATUS_FAILED" if error else "STATUS_FINISHED",
            "tags": {"team": "vision" if origin.job == "resnet" else "search"},
            "error": error,
        }
        seal(origin, topics.TOPIC_STEPS, steps=steps, heartbeat=beat)

    numbers = [*range(30), *range(25, 55)]
    monday = [_step(number, 10 * tick, 100) for tick, number in enumerate(numbers)]
    report(Origin("resnet", "monday", "0"), monday)
    served = [_step(n, 10 * n, 5, phase="PHASE_INFER") for n in range(12)]
    report(Origin("ranker", "live", "0"), served)

    first, leaking, slow = (Origin("resnet", "tuesday", worker) for worker in "012")
    steps = _tuesday(lambda n: 2400 if n == 40 else 120)
    report(first, steps)
    report(leaking, _tuesday(lambda n: 120, leak_mib=16), "MemoryError")
    report(slow, _tuesday(lambda n: 120 if n < 12 else 240))

    for step in steps[10], steps[20]:
        envelopes.append(seal_trace(sealer, _trace(step.started_at_micros), step, origin=first))
    seal(first, topics.TOPIC_DEBUG_EVENTS, debug=make_debug(steps[49:52]))
    seal(leaking, topics.TOPIC_OPERATIONS, operations=list(_operations(steps)))

    pipeline.send(*envelopes)
    refresh_rollups(pipeline.store)
    pipeline.evaluate(END)


def _step(number, seconds, ms, held_mib=1000, **fields):
    memory = {
        "allocator": "host",
        "held_bytes": held_mib * MIB,
        "peak_bytes": (held_mib + 16) * MIB,
        "limit_bytes": 2000 * MIB,
        "method": "test",
    }
    return make_step(number, seconds, duration_nanos=ms * 10**6, memory=[memory], **fields)


def _tuesday(ms, leak_mib=0):
    return [_step(n, _TUESDAY_SECONDS + 10 * n, ms(n), 1000 + leak_mib * n) for n in range(60)]


def _trace(start_micros):
    def node(name, offset, micros, **fields):
        times = {"op_end_rel_micros": micros, "all_end_rel_micros": micros}
        return {"node_name": name, "all_start_micros": start_micros + offset, **times, **fields}

    def launch(name, op_type, offset, rows):
        size = rows * 1024 * 4
        buffer = {"requested_bytes": size, "allocated_bytes": size, "ptr": POINTER}
        tensor = {
            "dtype": "DT_FLOAT",
            "shape": {"dim": [{"size": rows}, {"size": 1024}]},
            "allocation_description": buffer,
        }
        records = [{"alloc_micros": start_micros + offset, "alloc_bytes": size}]
        return node(
            name,
            offset,
            20,
            timeline_label=f"{name} = {op_type}(input)",
            thread_id=2**32 - 1,
            output=[{"tensor_description": tensor}],
            referenced_tensor=[buffer],
            memory=[
                {"allocator_name": "GPU_0_bfc", "total_bytes": size, "allocation_records": records}
            ],
        )

    launches = [launch("conv", "Conv2D", 0, 512), launch("relu", "Relu", 30, 64)]
    kernels = [
        node("conv:Conv2D", 100, 6000),
        node("relu:Relu", 6100, 2000),
        node("edge_1_relu:MEMCPYDtoH", 8100, 2000),
    ]
    host = "/job:localhost/replica:0/task:0/device:GPU:0"
    return StepStats(
        dev_stats=[
            {"device": host, "node_stats": launches, "thread_names": {2**32 - 1: "compute"}},
            {"device": "/device:GPU:0/stream:all", "node_stats": kernels},
        ]
    )


def make_debug(steps, code="tf.log(p)"):
    tensors = [
        {
            "phase": "train",
            "step": step.number,
            "started_at_micros": step.started_at_micros,
            "watched_at_micros": step.started_at_micros + order,
            "node": node,
            "debug_op": "DebugIdentity",
            "dtype": "DT_FLOAT",
            "shape": {"sizes": [8]},
            "element_count": 8,
            "nan_count": nans if step.number >= 50 else 0,
            "inf_count": 0,
        }
        for step in steps
        for order, (node, nans) in enumerate([("relu", 0), ("log", 3), ("loss", 8)])
    ]
    frame = {"file": "train.py", "line": 2, "function": "loss", "code": code}
    lines = ["def loss(p):", f"    {code}"]
    return Debug(
        tensors=tensors,
        graph_nodes=[
            {"node": "log", "op_type": "Log", "inputs": ["relu"]},
            {"node": "loss", "op_type": "Neg", "inputs": ["log"]},
        ],
        stacks=[{"id": 1, "frames": [frame | {"is_user": True}]}],
        calls=[{"kind": "graph", "call_key": "loss", "stack_id": 1}],
        op_sources=[{"node": "log", "stack_id": 1}],
        source_files=[{"host": "gpu-1", "file": "train.py", "text_id": 1, "lines": lines}],
    )


def _operations(steps):
    for step in steps:
        start, held = step.started_at_micros, (1000 + 16 * step.number) * MIB
        for index, (name, ms, before) in enumerate(
            [("load_batch", 20, held - 16 * MIB), ("forward", 90, held)]
        ):
            yield {
                "id": 2 * step.id + index,
                "name": name,
                "source": f"train.py:{10 + index}",
                "phase": "PHASE_TRAIN",
                "step": step.number,
                "started_at_micros": start,
                "ended_at_micros": start + ms * 1000,
                "duration_ms": ms,
                "memory_before": before,
                "memory_after": held,
            }
            start += ms * 1000
