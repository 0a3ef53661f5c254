"""Topic to committed rows: the consumer, beside a plain Python loop that fills the same tables.

The loop has the easier job. It derives no ops or peaks, keeps no offsets, and inserts with Arrow.
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from benchmarks.recording import record_steps
from stepwatch.store.database import FILE_NAME, append
from stepwatch.wire import envelope as wire
from stepwatch.wire.times import first_start_micros
from stepwatch.wire.v1.payload_pb2 import Payload
from stepwatch.wire.v1.tensor_pb2 import DataType
from tests.support.pipeline import Pipeline, make_step, seal_trace

STEPS, ROUNDS, TARGET = 400, 3, 5.0
DTYPES = {number: name for name, number in DataType.items()}
COLUMNS = {
    "nodes": """node_name timeline_label thread_id all_start_micros op_start_rel_micros
        op_end_rel_micros all_end_rel_micros scheduled_micros all_start_nanos op_start_rel_nanos
        op_end_rel_nanos all_end_rel_nanos scheduled_nanos temp_memory_size persistent_memory_size
        persistent_tensor_alloc_ids device_temp_memory_size device_persistent_memory_size
        device_persistent_tensor_alloc_ids""",
    "node_memory": "allocator_name total_bytes peak_bytes live_bytes allocator_bytes_in_use",
    "node_allocations": "allocator_name alloc_micros alloc_bytes",
    "node_outputs": """slot dtype shape unknown_rank requested_bytes allocated_bytes allocator_name
        allocation_id has_single_reference ptr""",
    "node_references": """requested_bytes allocated_bytes allocator_name allocation_id
        has_single_reference ptr""",
}


def buffer(b):
    sizes = (b.requested_bytes, b.allocated_bytes)
    return (*sizes, b.allocator_name, b.allocation_id, b.has_single_reference, b.ptr)


def add_node(rows, key, n):
    s = n.memory_stats
    # fmt: off
    rows["nodes"].append((
        *key, n.node_name, n.timeline_label, n.thread_id, n.all_start_micros, n.op_start_rel_micros,
        n.op_end_rel_micros, n.all_end_rel_micros, n.scheduled_micros, n.all_start_nanos,
        n.op_start_rel_nanos, n.op_end_rel_nanos, n.all_end_rel_nanos, n.scheduled_nanos,
        s.temp_memory_size, s.persistent_memory_size, list(s.persistent_tensor_alloc_ids),
        s.device_temp_memory_size, s.device_persistent_memory_size,
        list(s.device_persistent_tensor_alloc_ids),
    ))
    # fmt: on
    for m in n.memory:
        sizes = (m.total_bytes, m.peak_bytes, m.live_bytes, m.allocator_bytes_in_use)
        rows["node_memory"].append((*key, m.allocator_name, *sizes))
        for r in m.allocation_records:
            rows["node_allocations"].append((*key, m.allocator_name, r.alloc_micros, r.alloc_bytes))
    for output in n.output:
        t = output.tensor_description
        tensor = (DTYPES[t.dtype], [d.size for d in t.shape.dim], t.shape.unknown_rank)
        rows["node_outputs"].append((*key, output.slot, *tensor, *buffer(t.allocation_description)))
    for reference in n.referenced_tensor:
        rows["node_references"].append((*key, *buffer(reference)))


def plain_loop(pipeline):
    with closing(pipeline.transport.reader()) as reader:
        reader.seek(dict.fromkeys(reader.extents(), 0))
        while messages := reader.poll(0):
            rows = defaultdict(list)
            for message in messages:
                [trace] = Payload.FromString(wire.open_payload(wire.parse(message.value))).traces
                for device in trace.step_stats.dev_stats:
                    for index, node in enumerate(device.node_stats):
                        add_node(rows, (trace.step.id, index), node)
            with pipeline.store.transaction() as db:
                for name, tuples in rows.items():
                    names = ["trace_id", "node_index", *COLUMNS[name].split()]
                    append(db, f"internal.{name}", pa.table(list(zip(*tuples, strict=True)), names))


def measure(ingest, steps):
    """CPU seconds over all threads, wall seconds, each table's rows, and the file's bytes."""
    with tempfile.TemporaryDirectory() as folder, closing(Pipeline(Path(folder))) as pipeline:
        pipeline.publisher.publish(
            [
                seal_trace(
                    pipeline.sealer, s, make_step(n, started_at_micros=first_start_micros(s))
                )
                for n, s in enumerate(steps)
            ]
        )
        cpu, wall = time.process_time(), time.perf_counter()
        ingest(pipeline)
        with pipeline.store.cursor() as db:
            db.execute("CHECKPOINT")
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        counts = [pipeline.value(f"SELECT count(*) FROM internal.{name}") for name in COLUMNS]
        return cpu, wall, counts, Path(folder, FILE_NAME).stat().st_size


def main():
    steps = record_steps(STEPS)
    nodes = sum(len(device.node_stats) for step in steps for device in step.dev_stats)
    print(f"{STEPS} steps, {nodes:,} nodes; medians of {ROUNDS} rounds")
    contenders = {"consumer": Pipeline.drain, "plain loop": plain_loop}
    results = defaultdict(list)
    for _ in range(ROUNDS):
        for name, ingest in contenders.items():
            results[name].append(measure(ingest, steps))
    assert results["consumer"][0][2] == results["plain loop"][0][2], "the row counts differ"
    rates = {}
    for name, rounds in results.items():
        cpu, wall, size = (statistics.median(r[index] for r in rounds) for index in (0, 1, 3))
        rates[name] = (nodes / cpu, nodes / wall)
        print(
            f"{name:>10}: {nodes / cpu:9,.0f} nodes per CPU-second, "
            f"{nodes / wall:9,.0f} per second, {size / nodes:.0f} bytes a node"
        )
    by_cpu, by_wall = (ours / theirs for ours, theirs in zip(*rates.values(), strict=True))
    print(f"     ratio: {by_cpu:.1f} by CPU time, {by_wall:.1f} by wall time (target {TARGET:g})")
    return 0 if min(by_cpu, by_wall) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
