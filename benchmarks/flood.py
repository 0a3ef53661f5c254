"""A fleet's step summaries and alerts, while traces come faster than they can be stored."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.archive import count_nodes
from benchmarks.fleet import describe, running_fleet, watch
from benchmarks.recording import record_steps
from benchmarks.targets import report
from stepwatch.wire.envelope import Origin, Sealer
from tests.support.pipeline import make_step, seal_trace

WORKERS, SECONDS = 1_000, 40
STEPS, COPIES = 100, 120
# One interval of the alert rules, so that no step misses more than one pass.
MOST_SECONDS = 10


def flood(site, steps):
    sealer = Sealer()
    with closing(site.transport.publisher()) as publisher:
        for copy in range(COPIES):
            origin, now = Origin("job", "flood", str(copy)), time.time_ns() // 1000
            timed = [(s, make_step(n, started_at_micros=now + n)) for n, s in enumerate(steps)]
            publisher.publish([seal_trace(sealer, *each, origin=origin) for each in timed])


def main():
    steps = record_steps(STEPS)
    nodes = COPIES * count_nodes(steps)
    with running_fleet(WORKERS, 1) as fleet, ThreadPoolExecutor(1) as pool:
        site, server, *_ = fleet
        flooding = pool.submit(flood, site, steps)
        _, delays, sizes, _, passes = watch(*fleet, SECONDS)
        [stored] = server.rows("SELECT count(*) AS n FROM node_stats")
        flooding.result()
    print(f"{stored['n']:,} of {nodes:,} nodes were stored by the end of the measuring")
    assert stored["n"] < nodes, "the flood ended too soon to show anything"
    describe("a summary, from publish to queryable", delays, "seconds")
    describe("the server's memory", sizes, "MiB")
    met = [
        report("slowest summary, seconds", max(delays), most=MOST_SECONDS),
        report("slowest alert pass, seconds", passes["alerts"], most=MOST_SECONDS),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
