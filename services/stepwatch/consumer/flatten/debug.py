"""Debug messages into the debugger's tables."""

import pyarrow as pa
import pyarrow.compute as pc

from stepwatch.consumer.flatten.nested import TIME, Level, bools, require
from stepwatch.consumer.flatten.steps import blank_to_null, times
from stepwatch.wire.times import LATEST_MICROS

_PHASES = pa.array(["", "train", "infer"])
_AS_SENT = (
    *("step", "step_id", "node", "output_slot", "debug_op", "element_count", "size_bytes"),
    *("nan_count", "inf_count", "min", "max", "mean"),
)


def debug_tables(debug: pa.StructArray, origins: pa.Table) -> dict[str, pa.Table]:
    if debug.null_count == len(debug):
        return {}
    nodes, stacks, calls, ops, files = (
        Level.of(debug.field(name))
        for name in ("graph_nodes", "stacks", "calls", "op_sources", "source_files")
    )
    runs = origins.drop_columns("worker")
    modified = files["modified_at_micros"]
    plausible = pc.and_(pc.greater(modified, 0), pc.less(modified, LATEST_MICROS))
    return {
        "debug_tensors": _tensors(Level.of(debug.field("tensors")), origins),
        "graph_nodes": nodes.table(origins, **nodes.columns("device", "node", "op_type", "inputs")),
        "internal.stacks": pa.table({"stack_id": stacks["id"], "frames": stacks["frames"]}),
        "internal.calls": calls.table(
            origins, **calls.columns("kind", "call_key", "graph_version", "stack_id")
        ),
        "internal.op_stacks": ops.table(runs, **ops.columns("node", "stack_id")),
        "internal.files": files.table(
            runs,
            modified_at=pc.if_else(plausible, modified, None).cast(TIME),
            **files.columns("host", "file", "size_bytes", "text_id"),
        ),
        "internal.source_texts": pa.table(files.columns("text_id", "lines")).drop_null(),
    }


def _tensors(tensors: Level, origins: pa.Table) -> pa.Table:
    known = bools(pc.is_in(tensors["phase"], _PHASES))
    require(known, tensors.parent, "a tensor has an unknown phase")
    return tensors.table(
        origins,
        started_at=times(tensors, "started_at_micros"),
        watched_at=times(tensors, "watched_at_micros"),
        shape=tensors["shape.sizes"],
        **tensors.columns(*_AS_SENT),
        **{name: blank_to_null(tensors[name]) for name in ("phase", "device", "dtype", "note")},
        **{name: _empty_to_null(tensors[name]) for name in ("numbers", "texts")},
    )


def _empty_to_null(lists: pa.ListArray) -> pa.Array:
    return pc.if_else(pc.equal(pc.list_value_length(lists), 0), None, lists)
