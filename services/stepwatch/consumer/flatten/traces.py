"""StepStats into the node tables, field for field."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stepwatch.consumer.flatten.nested import Ints, Level
from stepwatch.consumer.flatten.operations import profiled_op_rows
from stepwatch.consumer.flatten.ops import op_columns, op_devices
from stepwatch.consumer.flatten.tree import Tree
from stepwatch.wire.ids import derived_id
from stepwatch.wire.v1.tensor_pb2 import DataType

_TIMINGS = ("all_start", "op_start_rel", "op_end_rel", "all_end_rel", "scheduled")
_MEMORY_STATS = [
    prefix + name
    for prefix in ("", "device_")
    for name in ("temp_memory_size", "persistent_memory_size", "persistent_tensor_alloc_ids")
]
_MEMORY = ("allocator_name", "total_bytes", "peak_bytes", "live_bytes", "allocator_bytes_in_use")
_ALLOCATION = (
    *("requested_bytes", "allocated_bytes", "allocator_name"),
    *("allocation_id", "has_single_reference", "ptr"),
)
_DTYPES = {number: name for name, number in DataType.items()}


def trace_ids(traces: Level, keys: pa.Table) -> Ints:
    names = (keys[name].to_pylist() for name in ("job", "run", "worker", "step_id"))
    parts = zip(*names, traces["index"].to_pylist(), strict=True)
    return np.array([derived_id(*identity) for identity in parts], np.int64)


def trace_tables(tree: Tree, keys: pa.Table, ids: Ints) -> dict[str, pa.Table]:
    """`keys` and `ids` have a row for each trace."""
    starts = keys["started_at"].combine_chunks()
    devices, nodes, memory, allocations = tree.devices, tree.nodes, tree.memory, tree.allocations
    outputs, references = nodes.below("output"), nodes.below("referenced_tensor")
    first_node = np.searchsorted(tree.node_trace, np.arange(len(ids)))

    def of_traces(trace: Ints, **columns: object) -> pa.Table:
        return pa.table({"trace_id": ids[trace], "started_at": starts.take(trace), **columns})

    def of_nodes(node: Ints, **columns: object) -> pa.Table:
        trace = tree.node_trace[node]
        return of_traces(trace, node_index=node - first_node[trace], **columns)

    device_names = op_devices(tree)
    return {
        "internal.traces": keys.append_column("trace_id", pa.array(ids)),
        "internal.profiled_ops": profiled_op_rows(tree.traces, keys, ids),
        "internal.devices": of_traces(
            devices.parent,
            device_index=devices.index,
            device=devices["device"],
            thread_names=devices.mapping("thread_names"),
            op_device=device_names,
        ),
        "internal.nodes": of_nodes(
            np.arange(len(nodes)),
            device_index=devices.index[nodes.parent],
            **nodes.columns("node_name", "timeline_label", "thread_id"),
            **_timings(nodes),
            **nodes.columns(*_MEMORY_STATS, under="memory_stats."),
            **op_columns(tree, device_names),
        ),
        "internal.node_memory": of_nodes(
            memory.parent, memory_index=memory.index, **memory.columns(*_MEMORY)
        ),
        "internal.node_allocations": of_nodes(
            memory.parent[allocations.parent],
            memory_index=memory.index[allocations.parent],
            allocation_index=allocations.index,
            allocator_name=memory["allocator_name"].take(allocations.parent),
            **allocations.columns("alloc_micros", "alloc_bytes"),
        ),
        "internal.node_outputs": of_nodes(
            outputs.parent,
            output_index=outputs.index,
            slot=outputs["slot"],
            dtype=_dtype_names(outputs["tensor_description.dtype"]),
            unknown_rank=outputs["tensor_description.shape.unknown_rank"],
            **_shapes(outputs["tensor_description.shape.dim"]),
            **outputs.columns(*_ALLOCATION, under="tensor_description.allocation_description."),
        ),
        "internal.node_references": of_nodes(
            references.parent, reference_index=references.index, **references.columns(*_ALLOCATION)
        ),
    }


def _timings(nodes: Level) -> dict[str, Ints]:
    """The microseconds are kept as their difference from `internal.micros` of the nanoseconds."""
    past_mark = np.maximum(nodes.ints("all_start_nanos"), 0) % 1000
    columns = {}
    for name in _TIMINGS:
        columns[f"{name}_nanos"] = nanos = nodes.ints(f"{name}_nanos")
        # Unsigned, so that adding to the largest time cannot overflow.
        expected = np.maximum(nanos, 0).view(np.uint64)
        if name.endswith("_rel"):
            expected += past_mark.view(np.uint64)
        columns[f"{name}_micros_xor"] = nodes.ints(f"{name}_micros") ^ (expected // 1000).view(
            np.int64
        )
    return columns


def _dtype_names(numbers: pa.Array) -> pa.Array:
    encoded = numbers.dictionary_encode()
    names = [_DTYPES.get(number, str(number)) for number in encoded.dictionary.to_pylist()]
    return pa.array(names, pa.string()).take(encoded.indices)


def _shapes(lists: pa.ListArray) -> dict[str, pa.Array]:
    dims = Level.of(lists)
    offsets = pc.subtract(lists.offsets, lists.offsets[0]).cast(pa.int32())
    named = dims.parent[pc.binary_length(dims["name"]).to_numpy() > 0]
    unnamed = pa.array(np.bincount(named, minlength=len(lists)) == 0)
    return {
        "shape": pa.ListArray.from_arrays(offsets, dims["size"], mask=lists.is_null()),
        "dim_names": pa.ListArray.from_arrays(offsets, dims["name"], mask=unnamed),
    }
