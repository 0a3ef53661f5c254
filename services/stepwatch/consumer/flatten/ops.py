"""Which node rows are work, counted once, and whose work each is.

TensorFlow lists a GPU kernel under its stream and again under `stream:all`, and a copy under
`memcpy` as well. From 2020 it also repeats CPU ops under `/host:CPU`.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stepwatch.consumer.flatten.devices import Source
from stepwatch.consumer.flatten.nested import Bools, Ints, bools
from stepwatch.consumer.flatten.steps import blank_to_null
from stepwatch.consumer.flatten.tree import Tree

_LANES = pa.array([None, "host", "kernel", "copy"])
_SKIPPED, _HOST, _KERNEL, _COPY = range(4)
_BOOKKEEPING_NAMES = pa.array(["_SOURCE", "_SINK"])
_BOOKKEEPING_TYPES = pa.array(["_Arg", "_Retval", "_DeviceArg", "_DeviceRetval"])

# `[allocator 4MB 4MB] name = Op(inputs)`
_EXECUTOR_LABEL = r"^(?:\[[^\]]*\] *)*\S+ = (?P<x>\w+)"
# `name:Op`, then perhaps `:MEMCPYDtoD` or `#id=5,...#::kernel`. A bare `kernel::name` is not one.
_TRACER_NODE = r"^(?:edge_\d+_)?(?P<x>[^:#\s]+):\w"
_TRACER_TYPE = r"^[^:#\s]+:(?P<x>\w+)"
_COPY_NAME = r"(?:^|:)(?P<x>(?i:memcpy) ?[HDAP]to[HDAP])"


def op_devices(tree: Tree) -> pa.Array:
    """One spelling per device: `GPU:0`, after its task if the trace has several."""
    pairs = list(zip(tree.devices.parent.tolist(), tree.parsed_devices, strict=True))
    tasks: dict[int, set[str]] = {}
    for trace, device in pairs:
        tasks.setdefault(trace, set()).update([device.task] if device.task else [])
    names = [f"{d.task}/{d.name}" if d.task and len(tasks[t]) > 1 else d.name for t, d in pairs]
    return pa.array(names, pa.string())


def op_columns(tree: Tree, devices: pa.Array) -> dict[str, pa.Array]:
    """The derived columns of `internal.name_kinds`."""
    source = np.array([d.source for d in tree.parsed_devices], np.int64)[tree.nodes.parent]
    names = tree.names
    op_type = pa.DictionaryArray.from_arrays(
        tree.labels.indices, _search(tree.labels.dictionary, _EXECUTOR_LABEL)
    )
    op_node = pa.nulls(len(names), op_type.type)
    lane = np.full(len(names), _HOST, np.int32)

    by_tracer = source != Source.EXECUTOR
    if by_tracer.any():
        named = _name_tracer_rows(tree, by_tracer, op_type.dictionary_decode())
        op_node, op_type = (texts.dictionary_encode(null_encoding="encode") for texts in named)
        executed = np.bincount(tree.node_trace[~by_tracer], minlength=len(tree.traces)) > 0
        lane[(source == Source.HOST_TRACER) & executed[tree.node_trace]] = _SKIPPED
        on_gpu = np.flatnonzero(source >= Source.COPIES)
        lane[on_gpu] = _gpu_lanes(tree, on_gpu, source[on_gpu], devices)

    lane[_is_among(names, _BOOKKEEPING_NAMES) | _is_among(op_type, _BOOKKEEPING_TYPES)] = _SKIPPED
    return {
        "lane": pa.DictionaryArray.from_arrays(lane, _LANES),
        "op_node": op_node,
        "op_type": op_type,
    }


def _is_among(texts: pa.DictionaryArray, wanted: pa.Array) -> Bools:
    places: Ints = texts.indices.to_numpy()
    return bools(pc.is_in(texts.dictionary, wanted)).take(places)


def _extract(texts: pa.Array, pattern: str) -> pa.Array:
    """Steps repeat their texts, so each is searched once."""
    encoded = texts.dictionary_encode()
    return _search(encoded.dictionary, pattern).take(encoded.indices)


def _search(texts: pa.Array, pattern: str) -> pa.Array:
    """The pattern's group, or NULL."""
    return blank_to_null(pc.struct_field(pc.extract_regex(texts, pattern), [0]))


def _name_tracer_rows(tree: Tree, rows: Bools, op_type: pa.Array) -> tuple[pa.Array, pa.Array]:
    names, texts = (tree.nodes[field].filter(rows) for field in ("node_name", "timeline_label"))
    node = pc.coalesce(_extract(names, _TRACER_NODE), _extract(texts, _TRACER_NODE), names)
    # A row that is a bare name has the type that the executor gave that node in the same trace.
    traces = pa.array(tree.node_trace).cast(pa.string())
    wanted = pc.binary_join_element_wise(traces.filter(rows), node, " ")
    offered = pc.binary_join_element_wise(traces, tree.nodes["node_name"], " ").filter(~rows)
    kind = pc.coalesce(
        _extract(names, _TRACER_TYPE),
        _extract(texts, _TRACER_TYPE),
        op_type.filter(~rows).take(pc.index_in(wanted, offered)),
        _extract(names, _COPY_NAME),
    )
    renamed = pc.if_else(pc.equal(node, names), None, node)
    return (
        pc.replace_with_mask(pa.nulls(len(rows), pa.string()), rows, renamed),
        pc.replace_with_mask(op_type, rows, kind),
    )


def _gpu_lanes(tree: Tree, rows: Ints, source: Ints, devices: pa.Array) -> Ints:
    """Rows with one GPU, name, start and duration are twins. Keep the fullest source's."""
    if not len(rows):
        return rows
    names = tree.nodes["node_name"].take(rows)
    key = np.stack(
        [
            tree.node_trace[rows],
            devices.dictionary_encode().indices.to_numpy()[tree.nodes.parent[rows]],
            names.dictionary_encode().indices.to_numpy(),
            tree.start_ns[rows],
            tree.duration_ns[rows],
        ]
    )
    order = np.lexsort(key)
    work = np.empty(len(rows), np.int64)
    work[order] = np.cumsum(np.r_[False, np.diff(key[:, order]).any(axis=0)])
    listed = np.zeros((work.max() + 1, len(Source)), np.int64)
    np.add.at(listed, (work, source), 1)
    is_copy = (listed[work, Source.COPIES] > 0) | bools(_extract(names, _COPY_NAME).is_valid())
    kept = source == listed.argmax(axis=1)[work]
    return np.where(kept, np.where(is_copy, _COPY, _KERNEL), _SKIPPED)


def allocated_bytes(tree: Tree) -> pa.Array:
    totals = np.zeros(len(tree.nodes), np.int64)
    np.add.at(totals, tree.memory.parent, tree.memory.ints("total_bytes"))
    return pa.array(totals, mask=np.bincount(tree.memory.parent, minlength=len(totals)) == 0)
