"""A fleet at one untraced step a second, with rollups and alerts on.

    python -m benchmarks.fleet [--way http|kafka] [--workers N] [--seconds N] [--source CHECKOUT]

Over `http`, each worker has its own connection to `stepwatch serve`, which has default settings.
With `kafka`, workers write to a real broker that `stepwatch consumer` reads. A step has three
allocators, and the store already holds some of the same. A reader keeps opening the dashboard.
The server's memory and CPU are those of all its processes. With `--seconds 1200`, it is the soak.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.fleet_load import WARM_UP_SECONDS, running_fleet
from benchmarks.targets import report
from benchmarks.watching import describe, watch
from tests.support.programs import ROOT

SOAK_SECONDS, MOST_BEHIND_SECONDS = 1200, 60
WORKERS = {"http": 2_000, "kafka": 10_000}
# The p99's target is for half of the full load.
P99_WORKERS = 5_000


def read_behind_sql(source):
    """That of the server's own checkout, since the internal tables differ between releases."""
    program = "from benchmarks.watching import BEHIND; print(BEHIND)"
    env = os.environ | {"PYTHONPATH": str(source / "services")}
    return subprocess.check_output([sys.executable, "-c", program], cwd=source, env=env, text=True)


def watch_workers(sent, seconds):
    """How long their steps wait to be acknowledged, each second, and their requests a second."""
    waits, began, requests = [], time.monotonic(), sent.requests
    while time.monotonic() < began + seconds:
        time.sleep(1)
        waits.append(sent.wait_seconds)
    return waits, (sent.requests - requests) / (time.monotonic() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=WORKERS, default="http")
    parser.add_argument("--workers", type=int, help=f"by default, {WORKERS}")
    parser.add_argument("--seconds", type=int, default=150)
    parser.add_argument("--warm-up-seconds", type=int, default=WARM_UP_SECONDS)
    parser.add_argument("--history-minutes", type=int, default=60)
    parser.add_argument("--source", type=Path, default=ROOT, help="the server's, as a checkout")
    given = parser.parse_args()
    given.workers = given.workers or WORKERS[given.way]
    behind_sql = read_behind_sql(source := given.source.resolve())
    load = (given.workers, given.history_minutes, given.way, source)
    with running_fleet(*load, given.warm_up_seconds) as fleet, ThreadPoolExecutor(1) as pool:
        sent = fleet[-1]
        watching = pool.submit(watch_workers, sent, given.seconds)
        rate, delays, sizes, cores, passes, behind = watch(*fleet, given.seconds, behind_sql)
        waits, requests = watching.result()
    cores = {"server": cores.pop("consumer")} | cores
    print(f"{given.workers:,} workers by {given.way}")
    print("cores:", ", ".join(f"{name} {share:.2f}" for name, share in cores.items()))
    print("slowest pass seen:", ", ".join(f"{name} {s:.1f} s" for name, s in passes.items()))
    first, _, last = describe("publish to queryable", delays, "seconds")
    _, middle_size, last_size = describe("the server's memory", sizes, "MiB")
    p99 = statistics.quantiles(delays, n=100, method="inclusive")[-1]
    met = [
        report("share of the load that was sent", rate / given.workers, least=0.99),
        report("seconds by which the delay grew, first third to last", last - first, most=1),
        report("server's peak MiB", max(sizes), most=1536),
        *(
            report(f"seconds that {name} fell behind", seconds, most=MOST_BEHIND_SECONDS)
            for name, seconds in behind.items()
        ),
    ]
    if given.way == "http":
        print(f"requests a second: {requests:,.0f}; refused and sent again: {sent.refusals:,}")
        first, _, last = describe("the mean worker's oldest unsent step", waits, "seconds")
        met.append(report("seconds by which that wait grew", last - first, most=1))
    if given.workers <= P99_WORKERS:
        met.append(report("publish to queryable, p99 seconds", p99, most=2))
    else:
        print(f"publish to queryable, p99: {p99:.2f} s")
    if given.seconds >= SOAK_SECONDS:
        met.append(report("its memory, last third over middle", last_size / middle_size, most=1.05))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
