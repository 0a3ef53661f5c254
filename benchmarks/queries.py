"""The cookbook's questions about nodes, beside ClickHouse on the same rows.

    python -m benchmarks.queries [--nodes N]

The other questions read steps, rollups and alerts, whose size does not follow the number of nodes.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.archive import STEPS, fill_runs
from benchmarks.clickhouse import ClickHouse
from benchmarks.recording import as_traces, count_nodes, record_steps
from benchmarks.targets import report
from stepwatch.queries.guard import Limits, run_query
from stepwatch.web.cookbook import read_cookbook
from tests.support.pipeline import Pipeline

ROUNDS = 7
THEIRS = {
    "op_time": """
        SELECT job, run, 'host', op_type, count(), sum(all_end_rel_nanos) / 1e6 AS total_ms
        FROM nodes
        WHERE node_name NOT IN ('_SOURCE', '_SINK') AND op_type NOT IN ('_Arg', '_Retval')
        GROUP BY job, run, op_type ORDER BY total_ms DESC, job, run, op_type LIMIT 20""",
    "largest_tensors": """
        WITH sizes AS (
            SELECT DISTINCT job, run, requested_bytes FROM node_outputs
            ORDER BY requested_bytes DESC, job, run LIMIT 20
        ), large AS (
            SELECT * FROM node_outputs WHERE (job, run, requested_bytes) IN (SELECT * FROM sizes)
        )
        SELECT DISTINCT job, run, node_name, slot, dtype, shape, requested_bytes AS bytes
        FROM nodes JOIN large USING (job, run, trace_id, node_index)
        ORDER BY bytes DESC, job, run, node_name, slot, dtype, shape LIMIT 20""",
}
COPY = (
    "INSERT INTO {0} SELECT * REPLACE ('run{1}' AS run) FROM (FROM {0} SELECT * WHERE run = 'run0')"
)


def measure(ask):
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        rows = ask()
        times.append(time.perf_counter() - began)
    return statistics.median(times), [(row[1], row[3], round(float(row[-1]), 3)) for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000_000)
    wanted_nodes = parser.parse_args().nodes
    steps = record_steps(STEPS)
    copies = -(-wanted_nodes // count_nodes(steps))
    ours = {recipe.name: recipe.sql for recipe in read_cookbook()}
    ratios = []
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Pipeline(Path(folder, "data"))) as pipeline,
        closing(ClickHouse(Path(folder))) as clickhouse,
    ):
        fill_runs(pipeline, steps, copies)
        clickhouse.stage(as_traces(steps))
        clickhouse.ingest()
        for copy in range(1, copies):
            for table in ("nodes", "node_outputs"):
                clickhouse.run(COPY.format(table, copy))
        clickhouse.measure_bytes()

        def ask_ours(sql):
            table = run_query(pipeline.store, sql, {}, Limits(3600, 100)).table
            return [tuple(row.values()) for row in table.to_pylist()]

        for name, sql in THEIRS.items():
            seconds, rows = measure(lambda: ask_ours(ours[name]))  # noqa: B023
            their_seconds, their_rows = measure(lambda: clickhouse.run(sql))  # noqa: B023
            assert rows == their_rows, (rows, their_rows)
            print(f"{name}: {seconds:.2f} s, and ClickHouse {their_seconds:.2f} s", flush=True)
            ratios.append(seconds / their_seconds)
    mean = statistics.geometric_mean(ratios)
    return 0 if report("geometric mean of time over ClickHouse's", mean, most=1.5) else 1


if __name__ == "__main__":
    sys.exit(main())
