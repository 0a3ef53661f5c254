"""A fleet at one untraced step a second, through a real broker, with rollups and alerts on.

    python -m benchmarks.fleet [--workers N] [--seconds N] [--history-minutes N]

Each worker sends one envelope a second with three allocators, onto a store that already holds some
of the same. A reader keeps opening the dashboard. With `--seconds 1200`, it is the soak.
"""

import argparse
import statistics
import sys

from benchmarks.fleet_load import running_fleet
from benchmarks.targets import report
from benchmarks.watching import describe, watch

SOAK_SECONDS, MOST_BEHIND_SECONDS = 1200, 60
# The p99's target is for half of the full load.
P99_WORKERS = 5_000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=10_000)
    parser.add_argument("--seconds", type=int, default=180)
    parser.add_argument("--history-minutes", type=int, default=60)
    given = parser.parse_args()
    with running_fleet(given.workers, given.history_minutes) as fleet:
        rate, delays, sizes, cores, passes, behind = watch(*fleet, given.seconds)
    print(f"{given.workers:,} workers; cores:", ", ".join(f"{n} {c:.2f}" for n, c in cores.items()))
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
    if given.workers <= P99_WORKERS:
        met.append(report("publish to queryable, p99 seconds", p99, most=2))
    else:
        print(f"publish to queryable, p99: {p99:.2f} s")
    if given.seconds >= SOAK_SECONDS:
        met.append(report("its memory, last third over middle", last_size / middle_size, most=1.05))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
