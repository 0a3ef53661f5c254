"""A fleet at one untraced step a second, through a real broker, with rollups and alerts on.

    python -m benchmarks.fleet [--workers N] [--seconds N] [--history-minutes N]

Each worker sends one envelope a second with three allocators, onto a store that already holds some
of the same. A reader keeps opening the dashboard. With `--seconds 1200`, it is the soak.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from random import Random
from unittest.mock import patch

import httpx
import psutil
from kafka import KafkaProducer

from benchmarks.targets import report
from stepwatch.rollups import windows
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.wire.envelope import Origin, Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.broker import Broker
from tests.support.pipeline import Pipeline, make_step, seal_steps
from tests.support.site import Site

RUN_WORKERS, TICKS = 100, 10
ALLOCATORS = ("host", "heap", "cuda:0")
WARM_UP_SECONDS = 60

# The past is written directly, and then rolled up and judged by the real code.
ADD_PAST = f"""
    CREATE OR REPLACE TEMP TABLE new AS
    SELECT 'job' || w // {RUN_WORKERS} AS job, 'run' AS run, (w % {RUN_WORKERS})::VARCHAR AS worker,
           'train' AS phase, step, hash(w, step) >> 1 AS step_id,
           to_timestamp({{start}} + step + w / {{workers}}) AS started_at
    FROM range({{first}}, {{stop}}) AS steps (step), range({{workers}}) AS workers (w)
    ORDER BY started_at;
    INSERT INTO internal.steps BY NAME
    SELECT *, 900 + step_id % 50000 / 1000 AS duration_ms, false AS traced FROM new;
    INSERT INTO internal.step_memory BY NAME
    SELECT *, 2 ** 32 + step_id % 9000000 AS held_bytes, held_bytes + 2 ** 30 AS peak_bytes,
           2 ** 36 AS limit_bytes, 'counter' AS method
    FROM (SELECT *, unnest({list(ALLOCATORS)}) AS allocator FROM new);
    INSERT INTO internal.stale_minutes BY NAME
    SELECT DISTINCT job, run, worker, phase, internal.minute_end(started_at) AS window_end,
           true AS has_steps, true AS has_memory FROM new"""
ADD_WORKERS = """
    DELETE FROM internal.workers;
    INSERT INTO internal.workers BY NAME
    SELECT job, run, worker, to_timestamp({start}) AS started_at,
           max(new.started_at) AS last_seen_at, last_seen_at AS last_step_at, true AS trains
    FROM new GROUP BY job, run, worker;
    INSERT INTO internal.stale_series
    SELECT job, run, worker, 'train', last_seen_at FROM internal.workers"""


def fill_past(pipeline, workers, minutes, end_seconds):
    sizes = {"start": int(end_seconds) - minutes * 60, "workers": workers}
    with pipeline.store.cursor() as db:
        for first in range(0, minutes * 60, 60):
            db.execute(ADD_PAST.format(first=first, stop=first + 60, **sizes))
        db.execute(ADD_WORKERS.format(**sizes))
    # Later windows are built from the past's steps and single minutes, never from its long windows.
    with patch.object(windows, "FIND", windows.FIND.replace("(1), (5), (60)", "(1)")):
        refresh_rollups(pipeline.store)
    pipeline.judge(datetime.fromtimestamp(end_seconds, UTC))
    pipeline.alerts.save()


class Fleet:
    def __init__(self, workers):
        self._random = Random(0)
        names = [(f"job{w // RUN_WORKERS}", "run", str(w % RUN_WORKERS)) for w in range(workers)]
        self.workers = [(Origin(*name), Sealer(), "\0".join(name).encode()) for name in names]
        memory = [{"allocator": a, "limit_bytes": 2**36, "method": "counter"} for a in ALLOCATORS]
        self._payload = Payload(steps=[{"memory": memory}], heartbeat={"status": "STATUS_RUNNING"})

    def seal(self, origin, sealer, number, seconds):
        [step], noise = self._payload.steps, self._random.getrandbits(62) + 1
        step.id, step.number, step.duration_nanos = noise, number, 900_000_000 + noise % 50_000_000
        step.started_at_micros = self._payload.heartbeat.at_micros = int(seconds * 1e6)
        for memory in step.memory:
            memory.held_bytes = 2**32 + noise % 9_000_000
            memory.peak_bytes = memory.held_bytes + 2**30
        return sealer.seal(origin, TOPIC_STEPS, self._payload)


def generate(brokers, topic, workers, first_step, stop, sent):
    fleet = Fleet(workers)
    producer = KafkaProducer(bootstrap_servers=brokers, linger_ms=50, batch_size=256 << 10)
    began, tick = time.monotonic(), 0
    while not stop.wait(max(began + tick / TICKS - time.monotonic(), 0)):
        for origin, sealer, key in (due := fleet.workers[tick % TICKS :: TICKS]):
            envelope = fleet.seal(origin, sealer, first_step + tick // TICKS, time.time())
            producer.send(topic, envelope.SerializeToString(), key)
        sent.value += len(due)
        tick += 1
    producer.close()


def probe(site, server, stop, delays):
    """Times a step from its publishing until it is committed. Probes do not wait for each other."""
    sealer = Sealer()

    def time_one(publisher):
        began = time.monotonic()
        step = make_step(started_at_micros=time.time_ns() // 1000)
        [((topic, number), offset)] = publisher.publish([seal_steps(sealer, [step])])
        wanted = [{"topic": topic, "partition": number, "offset": offset}]
        client.post("/v1/wait", json={"positions": wanted, "timeout_seconds": 60})
        delays.append(time.monotonic() - began)

    with (
        closing(site.transport.publisher()) as publisher,
        httpx.Client(base_url=server.url, timeout=90, trust_env=False) as client,
    ):
        threads = []
        while not stop.wait(0.5):
            threads.append(threading.Thread(target=time_one, args=[publisher]))
            threads[-1].start()
            if len(threads) % 10 == 0:
                client.get("/").raise_for_status()
        for thread in threads:
            thread.join()


def watch(site, server, processes, sent, seconds):
    """The rate sent, each probe's delay, the server's memory each second, and CPU shares."""
    stop, delays, sizes = threading.Event(), [], []
    prober = threading.Thread(target=probe, args=(site, server, stop, delays))
    before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
    began, sent_before = time.monotonic(), sent.value
    prober.start()
    while time.monotonic() < began + seconds:
        time.sleep(1)
        sizes.append(processes["consumer"].memory_info().rss / 2**20)
    spent = time.monotonic() - began
    rate = (sent.value - sent_before) / spent
    cores = {name: (sum(p.cpu_times()[:2]) - before[name]) / spent for name, p in processes.items()}
    stop.set()
    prober.join()
    return rate, delays, sizes, cores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=10_000)
    parser.add_argument("--seconds", type=int, default=180)
    parser.add_argument("--history-minutes", type=int, default=60)
    given = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    stop, sent = spawn.Event(), spawn.Value("q", 0)
    with tempfile.TemporaryDirectory() as folder:
        broker = Broker(Path(folder))
        with closing(Site(Path(folder), broker.address)) as site:
            with closing(Pipeline(site.data)) as pipeline:
                fill_past(pipeline, given.workers, given.history_minutes, time.time())
            broker.start()
            try:
                server = site.start("consumer")
                server.settle()
                past = given.history_minutes * 60
                topic = f"{site.prefix}.steps"
                load = (broker.address, topic, given.workers, past, stop, sent)
                generator = spawn.Process(target=generate, args=load, daemon=True)
                generator.start()
                time.sleep(WARM_UP_SECONDS)
                pids = {
                    "consumer": server.process,
                    "broker": broker.process,
                    "generator": generator,
                }
                processes = {name: psutil.Process(each.pid) for name, each in pids.items()}
                rate, delays, sizes, cores = watch(site, server, processes, sent, given.seconds)
                status = httpx.get(f"{server.url}/metrics", timeout=60, trust_env=False).text
                stop.set()
                generator.join()
                while not server.post("/v1/wait", json={"timeout_seconds": 50}).json()["done"]:
                    pass
                [stored] = server.rows("SELECT count(*) AS n FROM steps WHERE step >= $p", p=past)
                assert stored["n"] == sent.value, (stored, sent.value)
            finally:
                stop.set()
                broker.stop()
    print(f"{given.workers:,} workers; cores:", ", ".join(f"{n} {c:.2f}" for n, c in cores.items()))
    print(*(line for line in status.splitlines() if "duration_seconds{" in line), sep="\n")
    third = len(delays) // 3
    print(f"publish to queryable, median: {statistics.median(delays):.2f} s")
    print(
        "server MiB, by third:",
        [round(max(sizes[n * len(sizes) // 3 :][: len(sizes) // 3])) for n in range(3)],
    )
    drift = statistics.median(delays[-third:]) - statistics.median(delays[:third])
    met = [
        report("share of the load that was sent", rate / given.workers, least=0.99),
        report("seconds by which the delay grew, first third to last", drift, most=1),
        report(
            "publish to queryable, p99 seconds", statistics.quantiles(delays, n=100)[-1], most=2
        ),
        report("server's peak MiB", max(sizes), most=1536),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
