"""The DuckDB file under steady ingest, and queries on one run among 100 million nodes.

python -m benchmarks.archive [--nodes N]
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.recording import count_nodes, record_steps
from benchmarks.targets import report
from stepwatch.queries.guard import Limits, run_query
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.archive import catalog
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.database import FILE_NAME
from stepwatch.wire.envelope import Origin
from tests.support.pipeline import START_MICROS, Pipeline, make_step, seal_trace

STEPS, DAY_SECONDS = 400, 86_400
MOST_GROWTH, MOST_MS = 1.1, 300
START = datetime.fromtimestamp(START_MICROS / 1e6, UTC)
RUNS_A_DAY = 4

QUERIES = {
    "costliest ops": """
        SELECT op_type, sum(duration_ns) AS ns FROM ops WHERE run = $run
        GROUP BY ALL ORDER BY ns DESC LIMIT 10""",
    "slowest nodes": """
        SELECT node_name, avg(all_end_rel_nanos) AS ns FROM node_stats WHERE run = $run
        GROUP BY ALL ORDER BY ns DESC LIMIT 10""",
    "largest tensors": """
        SELECT shape, max(allocated_bytes) AS bytes FROM node_outputs WHERE run = $run
        GROUP BY ALL ORDER BY bytes DESC LIMIT 10""",
}
# Ingesting them all would take a quarter of an hour, so one run's rows are copied under new names.
COPY = """
    INSERT INTO internal.{name} SELECT * REPLACE (
        xor(trace_id, $copy) AS trace_id, started_at + to_seconds($seconds) AS started_at {names})
    FROM original_{name}"""


def measure_level(steps, days=30):
    """A run a day through the consumer, with detail kept for two days and steps for four."""
    sizes = []
    with tempfile.TemporaryDirectory() as folder, closing(Pipeline(Path(folder))) as pipeline:
        retention = Retention(pipeline.store)
        for day in range(days):
            send_run(pipeline, steps, f"run{day}", day * DAY_SECONDS)
            refresh_rollups(pipeline.store)
            retention.run(Ages(2, 4), START + timedelta(days=day + 0.5))
            sizes.append(sum(file.stat().st_size for file in Path(folder).glob(f"{FILE_NAME}*")))
    print("MiB of DuckDB file and log, by day:", " ".join(f"{size >> 20}" for size in sizes))
    growth = max(sizes[-days // 3 :]) / max(sizes[days // 3 : -days // 3])
    return report("largest size in the last third, over the middle third", growth, most=MOST_GROWTH)


def send_run(pipeline, steps, run, seconds):
    origin = Origin("job", run, "0")
    pipeline.send(
        *(
            seal_trace(pipeline.sealer, stats, make_step(n, seconds + n), origin=origin)
            for n, stats in enumerate(steps)
        )
    )


def fill_runs(pipeline, steps, copies):
    """Each day's runs go on side by side. The last two days stay in DuckDB."""
    names = [table.name for table in catalog.DETAIL[0]]
    send_run(pipeline, steps, "run0", 0)
    retention = Retention(pipeline.store)
    with pipeline.store.cursor() as db:
        for name in names:
            db.execute(f"CREATE TABLE original_{name} AS FROM internal.{name}")
    for copy in range(1, copies):
        day, place = divmod(copy, RUNS_A_DAY)
        with pipeline.store.transaction() as db:
            for name in names:
                renamed = f", 'run{copy}' AS run" if name == "traces" else ""
                params = {"copy": copy << 32, "seconds": day * DAY_SECONDS + place}
                db.execute(COPY.format(name=name, names=renamed), params)
        if place == RUNS_A_DAY - 1:
            retention.run(Ages(1.5, 1000), START + timedelta(days=day))
    stored = pipeline.value("SELECT count(*) FROM node_stats")
    assert stored == copies * count_nodes(steps)
    print(f"{stored:,} node rows, in {copies} runs")


def measure_queries(steps, copies):
    with tempfile.TemporaryDirectory() as folder, closing(Pipeline(Path(folder))) as pipeline:
        fill_runs(pipeline, steps, copies)
        met = []
        for tier, run in (("archived", f"run{copies // 2}"), ("recent", f"run{copies - 1}")):
            for name, sql in QUERIES.items():
                times = [time_query(pipeline.store, sql, run) for _ in range(5)]
                label = f"{name} of one {tier} run, median ms (first {times[0]:.0f})"
                met.append(report(label, statistics.median(times), most=MOST_MS))
    return all(met)


def time_query(store, sql, run):
    began = time.perf_counter()
    assert run_query(store, sql, {"run": run}, Limits(60, 100)).table.num_rows == 10
    return (time.perf_counter() - began) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000_000)
    wanted_nodes = parser.parse_args().nodes
    steps = record_steps(STEPS)
    copies = -(-wanted_nodes // count_nodes(steps))
    return 0 if all([measure_level(steps[:150]), measure_queries(steps, copies)]) else 1


if __name__ == "__main__":
    sys.exit(main())
