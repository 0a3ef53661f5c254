"""The archive's size, the DuckDB file under steady ingest, and queries over 100 million nodes.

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

from benchmarks.recording import record_steps
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store import archive
from stepwatch.store.database import FILE_NAME
from stepwatch.store.guard import Limits, run_query
from stepwatch.store.retention import Ages, Retention
from stepwatch.wire.envelope import Origin
from stepwatch.wire.times import first_start_micros
from tests.support.pipeline import START_MICROS, Pipeline, make_step, seal_trace

STEPS, DAY_SECONDS = 400, 86_400
MOST_BYTES, MOST_GROWTH, MOST_MS = 24, 1.1, 300
START = datetime.fromtimestamp(START_MICROS / 1e6, UTC)
LATER = datetime(2100, 1, 1, tzinfo=UTC)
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


def report(name, figure, most):
    print(f"{name}: {figure:,.2f} (target {most:g} or less)", flush=True)
    return figure <= most


def measure_size(steps, nodes):
    with tempfile.TemporaryDirectory() as folder, closing(Pipeline(Path(folder))) as pipeline:
        timed = [make_step(n, started_at_micros=first_start_micros(s)) for n, s in enumerate(steps)]
        pipeline.send(*map(seal_trace, [pipeline.sealer] * len(steps), steps, timed))
        refresh_rollups(pipeline.store)
        Retention(pipeline.store).run(Ages(0, 0), LATER)
        assert pipeline.value("SELECT count(*) FROM archive.nodes") == nodes
        size = sum(file.stat().st_size for file in Path(folder).rglob("*.parquet"))
    return report("archived bytes a node, all tables", size / nodes, MOST_BYTES)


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
    return report("largest size in the last third, over the middle third", growth, MOST_GROWTH)


def send_run(pipeline, steps, run, seconds):
    origin = Origin("job", run, "0")
    pipeline.send(
        *(
            seal_trace(pipeline.sealer, stats, make_step(n, seconds + n), origin=origin)
            for n, stats in enumerate(steps)
        )
    )


def measure_queries(steps, nodes, wanted_nodes):
    """Each day's runs go on side by side. The last two days stay in DuckDB."""
    copies = -(-wanted_nodes // nodes)
    names = [table.name for table in archive.DETAIL[0]]
    with tempfile.TemporaryDirectory() as folder, closing(Pipeline(Path(folder))) as pipeline:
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
                    params = {"copy": copy, "seconds": day * DAY_SECONDS + place}
                    db.execute(COPY.format(name=name, names=renamed), params)
            if place == RUNS_A_DAY - 1:
                retention.run(Ages(1.5, 1000), START + timedelta(days=day))
        stored = pipeline.value("SELECT count(*) FROM node_stats")
        print(f"{stored:,} node rows, {nodes:,} a run")
        assert stored >= wanted_nodes
        met = []
        for tier, run in (("archived", f"run{copies // 2}"), ("recent", f"run{copies - 1}")):
            for name, sql in QUERIES.items():
                times = [time_query(pipeline.store, sql, run) for _ in range(5)]
                label = f"{name} of one {tier} run, median ms (first {times[0]:.0f})"
                met.append(report(label, statistics.median(times), MOST_MS))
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
    nodes = sum(len(device.node_stats) for step in steps for device in step.dev_stats)
    met = [
        measure_size(steps, nodes),
        measure_level(steps[:150]),
        measure_queries(steps, nodes, wanted_nodes),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
