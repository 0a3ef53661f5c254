"""Rows for the tables that the workload leaves empty, with their lists, maps and wide numbers."""

import math
import time

from stepwatch.wire import envelope as wire
from stepwatch.wire.v1 import envelope_pb2 as pb
from stepwatch.wire.v1 import payload_pb2
from stepwatch.wire.v1.payload_pb2 import Memory, Payload, Step
from tests.faults.workload import DEVICE, seal, summarize

RUN = "rare"
_FRAME = {"file": "träin.py", "line": 7, "function": "main", "code": "x = 'é'", "is_user": True}


def make_rare_parcels(job):
    now, sealer, origin = time.time_ns() // 1000 - 120_000_000, wire.Sealer(), wire.Origin(job, RUN)
    memory = Memory(allocator="host", peak_bytes=2, held_bytes=1)
    step = Step(id=1, number=1, started_at_micros=now, duration_nanos=10**6, traced=True)
    step.memory.append(memory)
    key = (RUN, origin.worker, now, step.number)
    topic, payload, rows = summarize([step], [key])
    payload.MergeFrom(_make_reports(step))
    traced = {"node_stats": [(*key, "node", 13)], "ops": [(*key, "Add", 1)]}
    return [
        seal(sealer, origin, topic, payload, rows),
        seal(sealer, origin, pb.TOPIC_STEP_STATS, _make_trace(step), traced),
        seal(sealer, origin, pb.TOPIC_DEBUG_EVENTS, _make_sources(), {"debug_tensors": []}),
    ]


def _make_reports(step):
    now = step.started_at_micros
    site = {"kind": payload_pb2.SITE_KIND_KEEPS, "stack": [_FRAME], "holder": "cache"}
    numbers = {"loss": 0.25, "norm": math.nan, "scale": math.inf}
    return Payload(
        heartbeat={"at_micros": now, "status": payload_pb2.STATUS_FINISHED, "tags": {"a": "b"}},
        logs=[{"step": step, "metrics": [{"name": k, "value": v} for k, v in numbers.items()]}],
        utilization=[{"at_micros": now, "device": "cpu", "percent": 50}],
        diagnoses=[{"at_micros": now, "allocator": "host", "sites": [site]}],
        drops=[{"at_micros": now, "reason": "the spool was full", "count": 3}],
    )


def _make_trace(step):
    now = step.started_at_micros
    buffer = {"requested_bytes": 8, "allocator_name": "host", "ptr": (1 << 64) - 1}
    node = {
        "node_name": "node",
        "timeline_label": "node = Add(x)",
        "all_start_micros": now,
        "all_end_rel_micros": 1000,
        "thread_id": (1 << 32) - 1,
        "memory": [
            {
                "allocator_name": "host",
                "allocation_records": [{"alloc_micros": now, "alloc_bytes": 1}],
            }
        ],
        "output": [
            {
                "tensor_description": {
                    "shape": {"dim": [{"size": 2, "name": "batch"}]},
                    "allocation_description": buffer,
                }
            }
        ],
        "referenced_tensor": [buffer],
    }
    device = {"device": DEVICE, "node_stats": [node], "thread_names": {(1 << 32) - 1: "main"}}
    return Payload(traces=[{"step": step, "step_stats": {"dev_stats": [device]}}])


def _make_sources():
    file = {"host": "here", "file": _FRAME["file"], "text_id": 1, "lines": [_FRAME["code"]]}
    return Payload(
        debug={
            "graph_nodes": [{"device": DEVICE, "node": "node", "op_type": "Add", "inputs": ["x"]}],
            "stacks": [{"id": 1, "frames": [_FRAME]}],
            "calls": [{"kind": "graph", "call_key": "x", "stack_id": 1}],
            "op_sources": [{"node": "node", "stack_id": 1}],
            "source_files": [file],
        }
    )
