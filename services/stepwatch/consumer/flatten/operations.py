"""Timed operations, and a profiler's ops."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stepwatch.consumer.flatten.nested import Ints, Level, bools, labels, require
from stepwatch.consumer.flatten.steps import blank_to_null, times

_PHASES = [None, "train", "infer"]
_LANES = ["host", "host", "kernel", "copy"]
_SIZES = ("memory_before", "memory_after", "memory_delta", "gpu_memory_used")


def operation_rows(operations: Level, origins: pa.Table) -> pa.Table:
    rows, phases = operations.parent, operations.ints("phase")
    require((phases >= 0) & (phases < len(_PHASES)), rows, "an operation has an unknown phase")
    require(operations.ints("id") != 0, rows, "an operation has no id")
    require(bools(pc.not_equal(operations["name"], "")), rows, "an operation has no name")
    sane = bools(pc.less(pc.abs(operations["duration_ms"]), 1e15))
    require(sane, rows, "an operation's duration is not a time")
    return operations.table(
        origins,
        phase=labels(_PHASES, phases),
        operation_id=operations["id"],
        operation=operations["name"],
        parent=blank_to_null(operations["parent"]),
        source=blank_to_null(operations["source"]),
        started_at=times(operations, "started_at_micros"),
        ended_at=times(operations, "ended_at_micros"),
        **operations.columns("step", "duration_ms", "heap_delta", *_SIZES),
    )


def profiled_op_rows(traces: Level, keys: pa.Table, ids: Ints) -> pa.Table:
    ops = traces.below("ops")
    lanes = ops.ints("lane")
    ok = (lanes >= 0) & (lanes < len(_LANES)) & (ops.ints("duration_nanos") >= 0)
    require(ok, traces.parent[ops.parent], "an op has an unknown lane or a negative duration")
    too_short = bools(pc.less(ops["total_nanos"], ops["duration_nanos"]))
    require(~too_short, traces.parent[ops.parent], "an op's total is less than its duration")
    return ops.table(
        pa.table({"trace_id": np.asarray(ids), "started_at": keys["started_at"]}),
        lane=labels(_LANES, lanes),
        op_type=blank_to_null(ops["op_type"]),
        start_ns=ops["start_nanos"],
        duration_ns=ops["duration_nanos"],
        total_ns=ops["total_nanos"],
        **ops.columns("device", "node", "allocated_bytes", "thread"),
    )
