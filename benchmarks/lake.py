"""What publishing to a lake costs a consumer, how soon rows are there, and how commits age.

    python -m benchmarks.lake [--workers N] [--trace-every N] [--seconds N] [--commits N]

Two consumers, one of them with a lake in a folder, read the same load from a real broker at the
same time, with default settings. Each worker sends a step a second, with three allocators, and a
real TensorFlow trace with every Nth. A consumer's CPU and memory are those of all its processes.
Compaction comes only after half an hour, so its cost for these rows is measured apart, and added.

Then one table gets commits as fast as it takes them. Each stands for a minute, so the table's
times for keeping old files and commits are shortened to match.
"""

import argparse
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from bisect import bisect
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import psutil
import pyarrow as pa
from confluent_kafka import Producer
from deltalake import DeltaTable, QueryBuilder

from benchmarks.fleet_load import TICKS, Fleet
from benchmarks.recording import count_nodes, record_steps
from benchmarks.targets import report
from benchmarks.watching import add_up, count_cpu_seconds
from stepwatch.store.lake.change import Change, write_parquet
from stepwatch.store.lake.compaction import SIZES
from stepwatch.store.lake.place import Place
from stepwatch.store.lake.writer import Writer
from stepwatch.topics.contract import topic_names
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEP_STATS, TOPIC_STEPS
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.broker import Broker
from tests.support.pipeline import seal_trace
from tests.support.programs import wait_until
from tests.support.site import Site

PASS_SECONDS = 60
COUNTED = ("steps", "step_memory", "node_stats", "node_outputs", "ops", "rollup_latency")
EARLY_COMMITS, COMPARED_COMMITS, COMMITS_AN_HOUR = 100, 64, 60
RETENTIONS = ("delta.deletedFileRetentionDuration", "delta.logRetentionDuration")
# Its first second is the last of the minute before, so every commit also replaces rows.
STEPS = """
    SELECT 'job' AS job, 'run' AS run, (n % 10)::VARCHAR AS worker, random() AS duration_ms,
           to_timestamp(1800000000 + {minute} * 60 - 1 + n // 10) AS started_at
    FROM range(610) AS steps (n)"""


def generate(brokers, prefixes, workers, trace_every, traces, stop):
    fleet, traces = Fleet(workers), [StepStats.FromString(trace) for trace in traces]
    producer = Producer({"bootstrap.servers": brokers, "linger.ms": 20, "enable.idempotence": True})
    began, tick, traced = time.monotonic(), 0, 0

    def send(envelope, topic, key):
        for prefix in prefixes:
            producer.produce(topic_names(prefix)[topic], envelope.SerializeToString(), key)

    while not stop.wait(max(began + tick / TICKS - time.monotonic(), 0)):
        number = tick // TICKS
        for place in range(tick % TICKS, workers, TICKS):
            origin, sealer, key = fleet.workers[place]
            send(fleet.seal(origin, sealer, number, time.time()), TOPIC_STEPS, key)
            if trace_every and (number + place // TICKS) % trace_every == 0:
                stats, traced = traces[traced % len(traces)], traced + 1
                envelope = seal_trace(sealer, stats, fleet.last_step, origin=origin)
                send(envelope, TOPIC_STEP_STATS, key)
        tick += 1
        producer.poll(0)
    assert producer.flush(60) == 0


def ask_lake(lake, table, sql):
    query = QueryBuilder().register("t", DeltaTable(lake / table))
    return pa.table(query.execute(sql).read_all())[0][0].as_py()


def watch_lake(lake, processes, seconds):
    """CPU seconds and peak MiB of each, and the longest that a step was not in the lake."""
    before = [count_cpu_seconds(process) for process in processes]
    peaks, ages, end = [0] * len(processes), [], time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(1)
        sizes = [add_up(process, lambda p: p.memory_info().rss) / 2**20 for process in processes]
        peaks = list(map(max, peaks, sizes))
        # By the rows themselves, and by what the status file claims for all tables.
        newest = [
            pa.table(DeltaTable(lake / table).get_add_actions(flatten=True))["max.started_at"]
            for table in ("steps", "step_memory")
        ]
        moments = [max(column.to_pylist()) for column in newest]
        ages.append(datetime.now(UTC) - min(*moments, Place(str(lake)).read_status(0).published_at))
    spent = [count_cpu_seconds(p) - earlier for p, earlier in zip(processes, before, strict=True)]
    return spent, peaks, max(ages).total_seconds()


def measure_compaction(lake):
    """The CPU seconds for rewriting each file once for each size that it has yet to grow past."""
    seconds = 0
    with duckdb.connect(config={"threads": 1}) as db:
        for log in lake.glob("*/_delta_log"):
            files = DeltaTable(log.parent).file_uris()
            merges = len(SIZES) - bisect(SIZES, max(Path(file).stat().st_size for file in files))
            with tempfile.TemporaryDirectory() as folder:
                began = time.process_time()
                write_parquet(db, f"FROM read_parquet({files})", Path(folder, "merged"))
                seconds += merges * (time.process_time() - began)
    return seconds


def measure_load(folder, workers, trace_every, seconds):
    traces, lake = record_steps(200), folder / "lake"
    spawn = multiprocessing.get_context("spawn")
    stop, broker = spawn.Event(), Broker(folder)
    with ExitStack() as stack:
        broker.start()
        stack.callback(broker.stop)
        sites, servers = [], []
        for name, env in ("plain", {}), ("publishing", {"STEPWATCH_LAKE": str(lake)}):
            (folder / name).mkdir()
            sites.append(stack.enter_context(closing(Site(folder / name, broker.address))))
            servers.append(sites[-1].start("consumer", env=env))
        load = (workers, trace_every, [trace.SerializeToString() for trace in traces], stop)
        prefixes = [site.prefix for site in sites]
        generator = spawn.Process(target=generate, args=(broker.address, prefixes, *load))
        generator.start()
        stack.callback(generator.kill)
        began = datetime.now(UTC)

        def has_published():
            status = Place(str(lake)).read_status(0)
            return status and (status.published_at or began) > began + timedelta(seconds=20)

        # From the end of one pass, over whole intervals, so that each is counted with its pass.
        wait_until(has_published, 3 * PASS_SECONDS)
        time.sleep(10)
        processes = [psutil.Process(server.process.pid) for server in servers]
        spent, peaks, age_seconds = watch_lake(lake, processes, seconds)
        stop.set()
        load_seconds = (datetime.now(UTC) - began).total_seconds()
        generator.join()
        assert generator.exitcode == 0, "the generator failed"
        for server in servers:
            server.settle()
        servers[1].post("/v1/publish").raise_for_status()
        for table in COUNTED:
            counts = [
                server.rows(f"SELECT count(*) AS n FROM {table}")[0]["n"] for server in servers
            ]
            counts.append(ask_lake(lake, table, "SELECT count(*) FROM t") if counts[0] else 0)
            assert len(set(counts)) == 1, (table, counts)
    nodes = trace_every and count_nodes(traces) / len(traces) * workers / trace_every
    print(f"{workers:,} steps and {nodes:,.0f} nodes a second")
    print(f"cores without and with a lake: {spent[0] / seconds:.2f}, {spent[1] / seconds:.2f}")
    compacting = measure_compaction(lake) / load_seconds
    print(f"cores for compaction: {compacting:.3f}")
    ratio = (spent[1] + compacting * seconds) / spent[0]
    print(f"peak MiB without and with a lake: {peaks[0]:,.0f}, {peaks[1]:,.0f}")
    return [
        report("CPU with a lake, over that without", ratio, most=1.2),
        report("the most seconds until a row was in the lake", age_seconds, most=120),
    ]


class Minutes:
    """Commits to a table of steps, as the lake's process makes them."""

    def __init__(self, lake, done=0):
        self.table, self.done = lake / "steps", done
        self._writer = Writer(Place(str(lake)), 0, 1, lambda: None)
        self._db = duckdb.connect()
        self._db.execute("SET TimeZone = 'UTC'")

    def commit(self):
        """Returns its CPU seconds, with those of any compaction and cleaning that follow it."""
        self.done += 1
        rows = STEPS.format(minute=self.done)
        schema = self._db.sql(rows).to_arrow_table().schema
        nothing = self._db.sql("SELECT 0 AS period, now() AS first_at, now() AS last_at LIMIT 0")
        with tempfile.TemporaryDirectory() as folder:
            files = write_parquet(self._db, rows, Path(folder, "new"))
            shape = (schema, "started_at", ("job", "run", "worker"), True)
            change = Change("steps", self.done, *shape, files, nothing.to_arrow_table())
            began = time.process_time()
            self._writer.open_table("steps")
            self._writer.apply(change, Path(folder))
            self._writer.compact(Path(folder))
            if self.done % COMMITS_AN_HOUR == 0:
                self._writer.clean("steps")
            return time.process_time() - began

    def count_files(self):
        return sum(path.is_file() for path in self.table.rglob("*"))


def measure_commits(folder, commits):
    old, moments, counts = Minutes(folder / "old"), [], []
    for _ in range(EARLY_COMMITS):
        moments.append(time.monotonic())
        old.commit()
    shutil.copytree(folder / "old", folder / "young")
    young = Minutes(folder / "young", EARLY_COMMITS)
    properties = DeltaTable(old.table).metadata().configuration
    kept = {name: int(properties[name].split()[1]) * COMMITS_AN_HOUR for name in RETENTIONS}
    while old.done < commits:
        moments.append(time.monotonic())
        if (old.done + 1) % COMMITS_AN_HOUR == 0:
            ages = {name: moments[-1] - moments[-n:][0] for name, n in kept.items()}
            DeltaTable(old.table).alter.set_table_properties(
                {name: f"interval {int(age) + 1} seconds" for name, age in ages.items()}
            )
        old.commit()
        if old.done % (commits // 4) == 0:
            counts.append(f"{old.count_files():,} after {old.done:,}")
    print("files in the table's folder:", ", ".join(counts))
    # In turns, so that both meet the same machine.
    costs = [(young.commit(), old.commit()) for _ in range(COMPARED_COMMITS)]
    assert ask_lake(folder / "old", "steps", "SELECT count(*) FROM t") == old.done * 600 + 10
    early, late = map(statistics.mean, zip(*costs, strict=True))
    print(f"CPU ms a commit: {early * 1000:.1f} after 100, {late * 1000:.1f} after {commits:,}")
    # Two tables of the same age differ by a few percent.
    return report("the late commit's cost over the early one's", late / early, most=1.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2000, help="0 skips the load")
    parser.add_argument("--trace-every", type=int, default=500)
    parser.add_argument("--seconds", type=int, default=2 * PASS_SECONDS, help="whole minutes")
    parser.add_argument("--commits", type=int, default=2000, help="0 skips them")
    given, met = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        if given.workers:
            met += measure_load(Path(folder), given.workers, given.trace_every, given.seconds)
        if given.commits:
            met.append(measure_commits(Path(folder), given.commits))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
