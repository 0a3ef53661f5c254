"""CPU for each envelope with four shards, over that with one.

    python -m benchmarks.shards [--workers N] [--steps N] [--rounds N]

Both fleets are a real gateway and real consumers, on one real broker, and get the same steps over
HTTP, one envelope a request. The count is the CPU time of those processes and their children, from
after a warm-up until every step is stored, rolled up and seen by the rules. The broker's is apart.

The consumers are paused while the gateway takes a round, and then work it off. So each shard is as
busy as the single store, as in a fleet that needs four. An idle consumer has a fixed cost, which is
printed too.
"""

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import psutil
import uvloop

from benchmarks.fleet_load import Fleet
from benchmarks.http_workers import Crowd
from benchmarks.targets import report
from stepwatch.server.process import allow_many_files
from stepwatch.wire.shards import find_shard
from tests.support.broker import Broker
from tests.support.programs import wait_until
from tests.support.site import Site

SHARDS, WARM_UP_STEPS, IDLE_SECONDS = 4, 3, 5


def count_cpu(pid):
    """With that of its children, whether they run or have ended."""
    root, seconds = psutil.Process(pid), 0.0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds


class Installation:
    def __init__(self, site, shards, workers):
        self.shards, self.sent, self._fleet = shards, 0, Fleet(workers, with_heartbeat=False)
        self._next_step = 0
        # One fleet's workers are silent while the other's have their turn.
        site.env |= {"STEPWATCH_SHARDS": str(shards), "STEPWATCH_LOST_SECONDS": "3600"}
        self.consumers = [
            site.start(
                "consumer",
                f"--data={site.folder / f'shard-{shard}-of-{shards}'}",
                env={"STEPWATCH_SHARD": str(shard)},
            )
            for shard in range(shards)
        ]
        self.gateway = site.start("gateway")

    def pause(self):
        for consumer in self.consumers:
            psutil.Process(consumer.process.pid).suspend()

    def count_consumers(self):
        return sum(count_cpu(consumer.process.pid) for consumer in self.consumers)

    async def _send(self, steps):
        with closing(Crowd(self.gateway.url, self._fleet, obeys_pause=False)) as crowd:
            began = time.monotonic()
            for second in range(steps):
                await crowd.run_second(self._next_step + second, began + second)
            await crowd.flush(600)
        self._next_step += steps
        self.sent += crowd.steps
        return crowd.requests

    def measure(self, steps, is_live=False):
        """Microseconds of CPU for each envelope. The consumers are paused before and after."""
        for consumer in self.consumers if is_live else ():
            psutil.Process(consumer.process.pid).resume()
        before = count_cpu(self.gateway.process.pid), self.count_consumers()
        envelopes = uvloop.run(self._send(steps))
        gateway_seconds = count_cpu(self.gateway.process.pid) - before[0]
        # In turn, since shards that share two cores would be charged for each other's cache misses.
        for consumer in self.consumers:
            process = psutil.Process(consumer.process.pid)
            process.resume()
            wait_until(lambda consumer=consumer: has_settled(consumer), 600)
            process.suspend()
        seconds = {"gateway": gateway_seconds, "consumers": self.count_consumers() - before[1]}
        return {name: spent / envelopes * 1e6 for name, spent in seconds.items()}

    def check(self):
        """Each step is stored once, on its job's shard. Returns an idle consumer's CPU share."""
        stored = Counter()
        for shard, consumer in enumerate(self.consumers):
            psutil.Process(consumer.process.pid).resume()
            for row in consumer.rows("SELECT job, count(*) AS n FROM steps GROUP BY job"):
                assert find_shard(row["job"], self.shards) == shard, (row, shard)
                stored[shard] += row["n"]
        assert stored.total() == self.sent, (stored, self.sent)
        print(
            f"{self.shards} shard(s), steps in each:", ", ".join(f"{n:,}" for n in stored.values())
        )
        before = self.count_consumers()
        time.sleep(IDLE_SECONDS)
        return (self.count_consumers() - before) / IDLE_SECONDS / self.shards


def has_settled(consumer):
    body = {"run_jobs": True, "timeout_seconds": 50}
    answer = httpx.post(f"{consumer.url}/v1/wait", json=body, timeout=600, trust_env=False)
    return answer.json()["done"]


def compare(fleets, steps, is_live=False):
    totals = []
    for fleet in fleets:
        costs = fleet.measure(steps, is_live)
        totals.append(sum(costs.values()))
        parts = ", ".join(f"{name} {cost:.1f}" for name, cost in costs.items())
        print(f"{fleet.shards} shard(s), CPU microseconds an envelope: {parts}", flush=True)
    return totals[1] / totals[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4_000, help="100 to a job")
    parser.add_argument("--steps", type=int, default=30, help="of each worker, in a round")
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    allow_many_files()
    warnings.filterwarnings("ignore", "This query sees only shard")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        broker = Broker(folder := Path(name))
        broker.start()
        stack.callback(broker.stop)
        fleets = []
        for shards in (1, SHARDS):
            site = stack.enter_context(closing(Site(folder, broker.address)))
            fleets.append(fleet := Installation(site, shards, given.workers))
            fleet.pause()
            fleet.measure(WARM_UP_STEPS)
        ratio = statistics.median(compare(fleets, given.steps) for _ in range(given.rounds))
        live = compare(fleets, given.steps // 2 + 1, is_live=True)
        print(f"with the consumers running throughout, {SHARDS} shards over 1: {live:.2f}")
        for fleet in fleets:
            print(f"{fleet.shards} shard(s), an idle consumer: {fleet.check():.1%} of a core")
    return 0 if report(f"CPU an envelope, {SHARDS} shards over 1", ratio, most=1.15) else 1


if __name__ == "__main__":
    sys.exit(main())
