"""What docs/sizing.md needs beyond the other benchmarks. These figures have no target.

    python -m benchmarks.sizing [--workers N] [--minutes N] [--files N...]

The bytes of a step on Kafka come from the real client, whose steps each have a message of their
own. Those in DuckDB, the archive and the lake come from the fleet of `benchmarks.fleet`, with its
rollups. The cost of a commit is for a table in a folder, whose log lists that many files.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.fleet_load import Fleet
from stepwatch.store.lake.partition import Partition
from stepwatch.store.lake.place import Place
from tests.support.broker import Broker
from tests.support.site import Site

CLIENT_STEPS = 40


def measure(folder, pattern):
    return sum(file.stat().st_size for file in folder.glob(pattern))


def measure_kafka(folder):
    """One replica's log, with the client's heartbeats, and without what it sends only at first."""
    broker = Broker(folder)
    try:
        broker.start()
        site = Site(folder, broker.address)
        site.transport.publisher().close()
        job = site.job("""
            import time, stepwatch
            with stepwatch.init("resnet50-imagenet") as run:
                while True:
                    with run.step("train"):
                        time.sleep(1)
            """)
        with closing(site):
            logs = f"logs/{site.prefix}.*/*.log"
            while not measure(folder, logs):
                assert job.poll() is None
                time.sleep(1)
            time.sleep(5)
            before = measure(folder, logs)
            time.sleep(CLIENT_STEPS)
            return (measure(folder, logs) - before) / CLIENT_STEPS
    finally:
        broker.stop()


def measure_stored(folder, workers, minutes):
    site, fleet, seconds = Site(folder), Fleet(workers), minutes * 60
    start = (time.time() // 3600 - 3) * 3600
    with closing(site.transport.publisher()) as publisher:
        for step in range(seconds):
            publisher.publish(
                [
                    fleet.seal(origin, sealer, step, start + step + index / workers)
                    for index, (origin, sealer, _) in enumerate(fleet.workers)
                ]
            )
    site.run("consumer", "--drain", env={"STEPWATCH_LAKE": str(folder / "lake")})
    steps = workers * seconds
    assert site.sql("SELECT count(*) AS n FROM steps") == [{"n": steps}]
    sizes = {"in DuckDB": measure(site.data, "stepwatch.duckdb*")}
    sizes["in the lake"] = measure(folder, "lake/*/shard=*/**/*.parquet")
    site.run("archive", "--steps-days", 0)
    sizes["in the archive"] = measure(site.data, "archive/**/*.parquet")
    assert all(sizes.values()), sizes
    return {place: size / steps for place, size in sizes.items()}


def measure_commit(folder, files):
    """The CPU seconds to open a table, list its files and commit one, as a shard's pass does."""
    rows = pa.table({"job": ["job"], "run": ["run"], "started_at": [datetime.now(UTC)]})
    pq.write_table(rows, source := folder / "rows.parquet")
    place = Place(str(folder / "lake"))
    others = Partition(place, "steps", 0, 0)
    others.fit(rows.schema)
    added = others.upload(source, "started_at")
    others.commit([replace(added, path=f"{added.path}.{n}") for n in range(files)], [], 1)
    place.open_table("steps").create_checkpoint()
    seconds = []
    # Every tenth commit writes a checkpoint.
    for number in range(1, 11):
        began = time.process_time()
        partition = Partition(place, "steps", 1, 1)
        partition.read_number()
        partition.list_files("started_at")
        partition.commit([partition.upload(source, "started_at")], [], number)
        seconds.append(time.process_time() - began)
    assert len(place.open_table("steps").file_uris()) == files + len(seconds)
    return statistics.mean(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=200)
    parser.add_argument("--minutes", type=int, default=30)
    parser.add_argument("--files", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(f"bytes a step on Kafka: {measure_kafka(Path(folder)):.0f}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for place, size in measure_stored(Path(folder), given.workers, given.minutes).items():
            print(f"bytes a step {place}: {size:.0f}", flush=True)
    for files in given.files:
        with tempfile.TemporaryDirectory() as folder:
            seconds = measure_commit(Path(folder), files)
        print(f"CPU seconds for a commit among {files:,} files: {seconds:.2f}", flush=True)


if __name__ == "__main__":
    main()
