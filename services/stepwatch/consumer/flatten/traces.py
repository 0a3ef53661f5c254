"""StepStats into the node tables, field for field."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stepwatch.consumer.flatten.kinds import set_apart
from stepwatch.consumer.flatten.nested import Ints, Level, copy_rows, copy_values
from stepwatch.consumer.flatten.operations import profiled_op_rows
from stepwatch.consumer.flatten.ops import allocated_bytes, op_columns, op_devices
from stepwatch.consumer.flatten.tree import Tree
from stepwatch.wire.ids import derived_id
from stepwatch.wire.v1.tensor_pb2 import DataType

_TIMINGS = ("all_start", "op_start_rel", "op_end_rel", "all_end_rel", "scheduled")
_MEMORY_STATS = [
    prefix + name
    for prefix in ("", "device_")
    for name in ("temp_memory_size", "persistent_memory_size", "persistent_tensor_alloc_ids")
]
_BUFFER_KIND = ("requested_bytes", "allocated_bytes", "allocator_name", "has_single_reference")
_OUTPUT_BUFFER = "tensor_description.allocation_description."
_DTYPES = {number: name for name, number in DataType.items()}


def trace_ids(traces: Level, keys: pa.Table) -> Ints:
    names = (keys[name].to_pylist() for name in ("job", "run", "worker", "step_id"))
    identities = zip(*names, traces["index"].to_pylist(), strict=True)
    return np.array([derived_id(*identity) for identity in identities], np.int64)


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
        return of_traces(trace, node_index=(node - first_node[trace]).astype(np.int32), **columns)

    device_names = op_devices(tree)
    node_names, name_kinds = set_apart(
        node_name=tree.names, timeline_label=tree.labels, **op_columns(tree, device_names)
    )
    node_sizes, size_kinds = set_apart(
        **nodes.columns(*_MEMORY_STATS, under="memory_stats."),
        allocated_bytes=allocated_bytes(tree),
    )
    memory_kind, memory_kinds = set_apart(
        memory_index=memory.index,
        allocator_name=tree.allocators,
        **memory.columns("total_bytes", "peak_bytes", "live_bytes"),
    )
    allocation_kind, allocation_kinds = set_apart(
        memory_index=memory.index[allocations.parent],
        allocation_index=allocations.index,
        allocator_name=tree.allocators.take(allocations.parent),
        alloc_bytes=allocations["alloc_bytes"],
    )
    ptr = outputs[_OUTPUT_BUFFER + "ptr"]
    output_kind, output_kinds = set_apart(
        output_index=outputs.index,
        slot=outputs["slot"],
        dtype=_dtype_names(outputs["tensor_description.dtype"]),
        unknown_rank=outputs["tensor_description.shape.unknown_rank"],
        **_shapes(outputs["tensor_description.shape.dim"]),
        **outputs.columns(*_BUFFER_KIND, under=_OUTPUT_BUFFER),
        ptr_high=pc.shift_right(ptr, pa.scalar(32, pa.uint64())),
    )
    copied = {
        "internal.traces": keys.append_column("trace_id", pa.array(ids)),
        "internal.profiled_ops": profiled_op_rows(tree.traces, keys, ids),
        "internal.devices": of_traces(
            devices.parent,
            device_index=devices.index,
            device=devices["device"],
            thread_names=devices.mapping("thread_names"),
            op_device=device_names,
        ),
        "internal.node_references": of_nodes(
            references.parent,
            reference_index=references.index,
            **references.columns(*_BUFFER_KIND, "allocation_id", "ptr"),
        ),
    }
    return {name: copy_rows(rows) for name, rows in copied.items()} | {
        "internal.name_kinds": name_kinds,
        "internal.size_kinds": size_kinds,
        "internal.nodes": of_nodes(
            np.arange(len(nodes)),
            device_index=devices.index.astype(np.int32)[nodes.parent],
            name_kind=node_names,
            size_kind=node_sizes,
            thread_id=copy_values(nodes["thread_id"]),
            **_timings(nodes),
        ),
        "internal.memory_kinds": memory_kinds,
        "internal.node_memory": of_nodes(
            memory.parent,
            kind=memory_kind,
            allocator_bytes_in_use=copy_values(memory["allocator_bytes_in_use"]),
        ),
        "internal.allocation_kinds": allocation_kinds,
        "internal.node_allocations": of_nodes(
            memory.parent[allocations.parent],
            kind=allocation_kind,
            alloc_micros=copy_values(allocations["alloc_micros"]),
        ),
        "internal.output_kinds": output_kinds,
        "internal.node_outputs": of_nodes(
            outputs.parent,
            kind=output_kind,
            allocation_id=copy_values(outputs[_OUTPUT_BUFFER + "allocation_id"]),
            ptr_low=ptr.cast(pa.uint32(), safe=False),
        ),
    }


def without_traces(tables: dict[str, pa.Table], ids: pa.ChunkedArray) -> dict[str, pa.Table]:
    return {
        name: rows.filter(pc.invert(pc.is_in(rows["trace_id"], ids)))
        if len(ids) and "trace_id" in rows.column_names
        else rows
        for name, rows in tables.items()
    }


def _timings(nodes: Level) -> dict[str, Ints]:
    """The microseconds are kept as their difference from `internal.micros` of the nanoseconds."""
    past_mark = np.maximum(nodes.ints("all_start_nanos"), 0) % 1000
    columns = {}
    for name in _TIMINGS:
        columns[f"{name}_nanos"] = nanos = nodes.ints(f"{name}_nanos").copy()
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
    return pa.DictionaryArray.from_arrays(encoded.indices, pa.array(names, pa.string()))


def _shapes(lists: pa.ListArray) -> dict[str, pa.Array]:
    dims = Level.of(lists)
    offsets = pc.subtract(lists.offsets, lists.offsets[0]).cast(pa.int32())
    named = dims.parent[pc.binary_length(dims["name"]).to_numpy() > 0]
    unnamed = pa.array(np.bincount(named, minlength=len(lists)) == 0)
    return {
        "shape": pa.ListArray.from_arrays(offsets, dims["size"], mask=lists.is_null()),
        "dim_names": pa.ListArray.from_arrays(offsets, dims["name"], mask=unnamed),
    }
