"""Runaway queries, one after another and then all at once, while a fleet is ingesting.

    python -m benchmarks.runaway [--way http|kafka] [--workers N] [--seconds N]

The server has default settings. Meanwhile one user downloads the steps again and again, and another
opens pages. Memory is the sum of the resident sizes of all the server's processes.
"""

import argparse
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

import stepwatch
from benchmarks.fleet_load import running_fleet
from benchmarks.targets import report
from benchmarks.watching import add_up, watch
from stepwatch.settings import Settings
from tests.support.runaway import RUNAWAY_QUERIES

PAGES = ("/", "/run?job=job0&run=run", "/alerts", "/sql?q=FROM+runs", "/readyz")
DOWNLOAD = "FROM steps WHERE job = 'job0' AND step < $steps"
DEFAULTS = {name: field.default for name, field in Settings.model_fields.items()}


def is_refused(client, name):
    began = time.monotonic()
    answer = client.post("/v1/query", json={"sql": RUNAWAY_QUERIES[name]})
    seconds = time.monotonic() - began
    print(f"{name}: {answer.status_code} after {seconds:.1f} s, {answer.text[:75]}", flush=True)
    return answer.status_code == 400 and "was stopped at" in answer.text


def run_away(client, stop):
    refused = []
    while not (refused and stop.is_set()):
        refused += [is_refused(client, name) for name in RUNAWAY_QUERIES]
        with ThreadPoolExecutor() as threads:
            refused += threads.map(lambda name: is_refused(client, name), RUNAWAY_QUERIES)
    return refused.count(False)


def open_pages(client, stop):
    statuses = []
    while not stop.wait(1):
        statuses += [client.get(page).status_code for page in PAGES]
    print(f"{len(statuses)} pages were opened")
    return len(statuses) - statuses.count(200)


def download(url, steps, stop):
    whole = []
    while not stop.wait(2):
        try:
            with stepwatch.query(DOWNLOAD, {"steps": steps}, url=url, stream=True) as reader:
                whole.append(sum(batch.num_rows for batch in reader) == 100 * steps)
        except stepwatch.StepwatchError as error:
            print(f"a download failed: {error}")
            whole.append(False)
    print(f"{len(whole)} downloads were made")
    return whole.count(False)


def find_peaks(site, server_process, stop):
    memory = disk = 0
    while not stop.wait(0.05):
        memory = max(memory, add_up(server_process, lambda process: process.memory_info().rss))
        with suppress(FileNotFoundError):
            disk = max(disk, sum(f.stat().st_size for f in site.data.glob("staging/query-*/*")))
    return memory / 2**20, disk / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=("http", "kafka"), default="http")
    parser.add_argument("--workers", type=int, default=2000)
    parser.add_argument("--seconds", type=int, default=100)
    parser.add_argument("--warm-up-seconds", type=int, default=20)
    parser.add_argument("--history-minutes", type=int, default=10)
    given = parser.parse_args()
    load, stop = (given.workers, given.history_minutes, given.way), threading.Event()
    with running_fleet(*load, warm_up_seconds=given.warm_up_seconds) as fleet:
        site, server, processes, _ = fleet
        with (
            httpx.Client(base_url=server.url, timeout=300, trust_env=False) as client,
            ThreadPoolExecutor(4) as threads,
        ):
            done = threading.Event()
            peaks = threads.submit(find_peaks, site, processes["consumer"], done)
            unrefused = threads.submit(run_away, client, stop)
            unrefused.add_done_callback(lambda _: done.set())
            failed_pages = threads.submit(open_pages, client, done)
            broken = threads.submit(download, server.url, 60 * given.history_minutes, done)
            try:
                rate, delays, *_ = watch(*fleet, given.seconds)
            finally:
                stop.set()
    memory_mb, disk_mb = peaks.result()
    p99 = statistics.quantiles(delays, n=100, method="inclusive")[-1]
    met = [
        report("share of the load that was sent", rate / given.workers, least=0.99),
        report("runaway queries that were not refused", unrefused.result(), most=0),
        report("pages that failed", failed_pages.result(), most=0),
        report("downloads that failed", broken.result(), most=0),
        report("peak MiB of all the server's processes", memory_mb, most=2048),
        report("peak MiB of temporary files", disk_mb, most=DEFAULTS["query_disk_mb"]),
        report("publish to queryable, p99 seconds", p99, most=2),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
