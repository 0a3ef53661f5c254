"""`make spark`: a real Spark cluster answers from a lake, and from an export, as DuckDB does."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import stepwatch
from stepwatch.store.export import MANIFEST
from stepwatch.store.lake.place import list_tables
from stepwatch.web.cookbook import read_cookbook, read_spark_queries
from tests.spark.answers import find_difference, find_weakness, list_rows
from tests.spark.cluster import open_cluster
from tests.spark.exports import check_export
from tests.spark.sessions import check_sessions
from tests.spark.workload import fill_lake
from tests.support.s3 import S3Server

LAST_LIMIT = re.compile(r"\nLIMIT \d+$")


def ask(sql, spark=None):
    return stepwatch.query(sql, lake=True, spark=spark)


def check_cookbook(address, shard_jobs):
    spark_queries = read_spark_queries()
    for recipe in read_cookbook():
        sql, spark_sql = recipe.sql, spark_queries[recipe.name]
        expected = ask(sql)
        difference = compare(expected, spark_sql, address)
        yield f"{recipe.name}: {expected.num_rows} rows", difference
        whole = ask(LAST_LIMIT.sub("", sql))
        if whole.num_rows > expected.num_rows:
            difference = compare(whole, LAST_LIMIT.sub("", spark_sql), address)
            yield f"{recipe.name} without its LIMIT: {whole.num_rows} rows", difference
        if weakness := find_weakness(whole, shard_jobs):
            yield recipe.name, f"the answer proves too little, since {weakness}"


def compare(expected, spark_sql, address):
    try:
        return find_difference(expected, ask(spark_sql, address))
    except stepwatch.StepwatchError as error:
        return str(error)


def check_tables(address):
    for name, schema in list_tables().items():
        expected, found = (ask(f"SELECT * FROM {name}", spark) for spark in (None, address))
        # Spark has no unsigned integers.
        expected = expected.cast(schema)
        ours, theirs = (Counter(map(repr, list_rows(table))) for table in (expected, found))
        difference = find_difference(expected.slice(0, 0), found.slice(0, 0))
        if ours != theirs:
            difference = f"only one engine has {next(iter((ours - theirs) + (theirs - ours)))}"
        yield f"table {name}: {expected.num_rows} rows", difference


def check_cluster(cluster, shard_jobs, export):
    """Yields each check's name, and what is wrong or None."""
    addresses = cluster.list_open_addresses()
    yield "Spark listens only on loopback", f"it listens on {addresses}" if addresses else None
    yield from check_cookbook(cluster.address, shard_jobs)
    for worker, tasks in cluster.count_tasks().items():
        yield f"{worker} ran {tasks} tasks for the cookbook", None if tasks else "it was idle"
    yield from check_sessions(cluster.address)
    yield from check_tables(cluster.address)
    yield from check_export(export, cluster.address)


def run(stack, export, on_s3):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stepwatch-spark-")))
    # Away from the user's stepwatch.toml.
    stack.callback(os.chdir, Path.cwd())
    os.chdir(folder)
    # Spark and deltalake spell a space in a path differently.
    lake, s3 = str(folder / "the lake"), None
    if on_s3:
        (folder / "s3").mkdir()
        s3 = S3Server(folder / "s3")
        stack.callback(s3.stop)
        s3.start()
        os.environ.update(s3.environment)
        lake = s3.new_lake()
    shard_jobs = fill_lake(lake, folder)
    if export is None:
        command = [sys.executable, "-m", "stepwatch", "export", "export", "--data", "shard-0"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        export = folder / "export"
    # The lake gets no more rows, and should not count as behind while Spark works.
    os.environ.update(STEPWATCH_LAKE=lake, STEPWATCH_LAKE_SECONDS="3600")
    print(f"Starting Spark over {lake}", flush=True)
    cluster = stack.enter_context(open_cluster(folder / "spark", s3))
    failures = 0
    for name, wrong in check_cluster(cluster, shard_jobs, export):
        print(f"FAILED {name}: {wrong}" if wrong else f"ok     {name}", flush=True)
        failures += bool(wrong)
    return failures


def main():
    parser = argparse.ArgumentParser(prog="make spark", description=__doc__)
    parser.add_argument("export", nargs="?", type=Path, help="the folder of an export of your own")
    parser.add_argument("--s3", action="store_true", help="keep the lake on a local S3 server")
    options = parser.parse_args()
    export = options.export and options.export.absolute()
    if export and not (export / MANIFEST).is_file():
        parser.error(f"{export} is not a finished export: it has no {MANIFEST}")
    for name in [name for name in os.environ if name.startswith(("STEPWATCH_", "SPARK_", "AWS_"))]:
        del os.environ[name]
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    # So that these stop the cluster too, as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    began = time.monotonic()
    with ExitStack() as stack:
        failures = run(stack, export, options.s3)
    if failures:
        sys.exit(f"{failures} checks failed")
    print(f"Spark gave DuckDB's answers. It took {time.monotonic() - began:.0f} seconds.")


if __name__ == "__main__":
    main()
