"""What a server under load looks like from outside: delays, memory, CPU and its jobs."""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import psutil

from benchmarks.fleet_load import STUCK_SECONDS
from stepwatch.wire.envelope import Sealer
from tests.support.pipeline import make_step, seal_steps

# So that a flat lag cannot come from rules or rollups that have fallen behind.
BEHIND = """
    SELECT (SELECT epoch(now() - min(started_at)) FROM internal.steps
            WHERE batch > (SELECT min(batch) FROM (
                FROM internal.judged UNION ALL SELECT batch - 1 FROM internal.waiting_workers))
           ) AS alerts,
           (SELECT epoch(now() - min(window_end)) FROM internal.stale_minutes) AS rollups"""


def probe(site, server, stop, delays, passes, behind, behind_sql):
    """Times a step from its publishing until it is committed. Probes do not wait for each other.

    Every five seconds it also reads as a user would, and notes each job's slowest pass and the age
    of the oldest work that waits for it.
    """
    sealer = Sealer()

    def await_one(began, position):
        (topic, number), offset = position
        wanted = {"positions": [{"topic": topic, "partition": number, "offset": offset}]}
        while not client.post("/v1/wait", json=wanted).raise_for_status().json()["done"]:
            assert time.monotonic() - began < STUCK_SECONDS, "a probe was never stored"
        delays.append(time.monotonic() - began)

    def read():
        client.get("/").raise_for_status()
        for name, seconds in server.rows(behind_sql)[0].items():
            behind[name] = max(behind[name], seconds or 0)
        for task in client.get("/v1/status").json()["running"]["tasks"]:
            if task["name"] in passes:
                assert task["failures"] == 0, task
                passes[task["name"]] = max(passes[task["name"]], task["duration_seconds"] or 0)

    with (
        closing(site.transport.publisher()) as publisher,
        httpx.Client(base_url=server.url, timeout=90, trust_env=False) as client,
        ThreadPoolExecutor(8) as waiters,
        ThreadPoolExecutor(4) as readers,
    ):
        probes, reads = [], []
        while not stop.wait(0.5):
            began, step = time.monotonic(), make_step(started_at_micros=time.time_ns() // 1000)
            [position] = publisher.publish([seal_steps(sealer, [step])])
            probes.append(waiters.submit(await_one, began, position))
            if len(probes) % 10 == 0:
                reads.append(readers.submit(read))
        for future in probes + reads:
            future.result()


def add_up(process, measure):
    """Over a process and all its descendants."""
    total = measure(process)
    for member in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += measure(member)
    return total


def count_cpu_seconds(process):
    """Those of descendants that have ended too."""
    return add_up(process, lambda member: sum(member.cpu_times()[:4]))


def watch(site, server, processes, sent, seconds, behind_sql=BEHIND):
    """The rate sent, each probe's delay, the server's memory each second, the CPU shares, the
    slowest passes, and how far each job fell behind."""
    stop, delays, sizes, passes = threading.Event(), [], [], {"rollups": 0, "alerts": 0}
    behind = dict(passes)
    before = {name: count_cpu_seconds(process) for name, process in processes.items()}
    began, sent_before = time.monotonic(), sent.value
    findings = (delays, passes, behind)
    prober = ThreadPoolExecutor(1).submit(probe, site, server, stop, *findings, behind_sql)
    while time.monotonic() < began + seconds:
        time.sleep(1)
        sizes.append(add_up(processes["consumer"], lambda p: p.memory_info().rss) / 2**20)
    spent = time.monotonic() - began
    rate = (sent.value - sent_before) / spent
    cores = {name: (count_cpu_seconds(p) - before[name]) / spent for name, p in processes.items()}
    stop.set()
    prober.result()
    return rate, delays, sizes, cores, passes, behind


def describe(name, figures, unit):
    """Prints the median and the highest of each third, and returns the medians."""
    thirds = [figures[n * len(figures) // 3 : (n + 1) * len(figures) // 3] for n in range(3)]
    medians = [statistics.median(third) for third in thirds]
    pairs = (
        f"{median:.2f}, {max(third):.2f}" for median, third in zip(medians, thirds, strict=True)
    )
    print(f"{name}, median and highest {unit} by third:", "; ".join(pairs))
    return medians
