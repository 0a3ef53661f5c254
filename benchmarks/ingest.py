"""Stepwatch beside ClickHouse, on the same real steps: the cost of ingest, and the bytes stored.

python -m benchmarks.ingest [--steps N]
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.clickhouse import ClickHouse
from benchmarks.recording import as_traces, record_steps
from benchmarks.targets import report
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.database import FILE_NAME
from tests.support.pipeline import Pipeline, seal_trace

ROUNDS = 3
LATER = datetime(2100, 1, 1, tzinfo=UTC)
# For each table, its name here and in ClickHouse, and what must add up to the same in both.
SUMS = {
    ("node_stats", "nodes"): (
        "length(node_name) + length(timeline_label) + node_index",
        "all_start_nanos % 1000003 + scheduled_micros % 1000003 + all_start_micros % 1000003",
        "op_start_rel_micros + op_end_rel_micros + all_end_rel_micros + all_end_rel_nanos",
    ),
    ("node_memory", "node_memory"): ("total_bytes + peak_bytes + live_bytes",),
    ("node_allocations", "node_allocations"): ("alloc_micros % 1000003 + alloc_bytes",),
    ("node_outputs", "node_outputs"): ("requested_bytes", "length(shape)", "ptr % 1000003"),
    ("node_references", "node_references"): ("requested_bytes",),
}


def add_up(ask, side):
    answers = []
    for names, terms in SUMS.items():
        sums = ", ".join(f"coalesce(sum({term}), 0)" for term in terms)
        answers.append([int(n) for n in ask(f"SELECT count(*), {sums} FROM {names[side]}")[0]])
    return answers


def run_stepwatch(traces, folder):
    """From the embedded topic to committed, checkpointed rows, and then into the archive."""
    with closing(Pipeline(folder)) as pipeline:
        pipeline.publisher.publish(
            [seal_trace(pipeline.sealer, t.step_stats, t.step) for t in traces]
        )
        began = time.process_time()
        pipeline.drain()
        with pipeline.store.cursor() as db:
            db.execute("CHECKPOINT")
        cpu = time.process_time() - began
        in_duckdb = (folder / FILE_NAME).stat().st_size
        refresh_rollups(pipeline.store)
        Retention(pipeline.store).run(Ages(0, 0), LATER)
        archived = sum(file.stat().st_size for file in folder.rglob("*.parquet"))
        return add_up(pipeline.tuples, 0), cpu, archived, in_duckdb


def run_clickhouse(traces, folder):
    with closing(ClickHouse(folder)) as clickhouse:
        clickhouse.stage(traces)
        began = time.process_time()
        clickhouse.ingest()
        cpu = time.process_time() - began
        return add_up(clickhouse.run, 1), cpu, clickhouse.measure_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    traces = as_traces(record_steps(parser.parse_args().steps))
    rounds = {run_stepwatch: [], run_clickhouse: []}
    for _ in range(ROUNDS):
        for side, results in rounds.items():
            with tempfile.TemporaryDirectory() as folder:
                results.append(side(traces, Path(folder)))
    sums = [result[0] for results in rounds.values() for result in results]
    assert all(each == sums[0] for each in sums), f"the rows differ: {sums[0]}, {sums[-1]}"
    nodes = sums[0][0][0]
    (cpu, archived, in_duckdb), (their_cpu, theirs) = (
        [statistics.median(column) / nodes for column in list(zip(*results, strict=True))[1:]]
        for results in rounds.values()
    )
    print(f"{nodes:,} nodes, medians of {ROUNDS} rounds")
    print(f"nodes per CPU-second: {1 / cpu:,.0f}, and ClickHouse {1 / their_cpu:,.0f}")
    print(f"ClickHouse's bytes a node: {theirs:.1f}")
    met = [
        report("nodes per CPU-second, over ClickHouse's", their_cpu / cpu, least=0.8),
        report("archived bytes a node, all tables", archived, most=24),
        report("the same, over ClickHouse's", archived / theirs, most=1.2),
        report("bytes a node in DuckDB", in_duckdb, most=50),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
