"""A fleet's past, written into a store, and its present, sent over HTTP or through a broker."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from random import Random
from unittest.mock import patch

import psutil
import uvloop
from confluent_kafka import Producer

from benchmarks.http_workers import Crowd
from stepwatch.rollups import windows
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.server.process import allow_many_files
from stepwatch.wire.envelope import Origin, Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.broker import Broker
from tests.support.programs import ROOT
from tests.support.site import Site

RUN_WORKERS, TICKS = 100, 10
ALLOCATORS = ("host", "heap", "cuda:0")
WARM_UP_SECONDS, STUCK_SECONDS = 60, 600
COUNT_NEW = "SELECT count(*) AS n FROM steps WHERE step >= $past AND job <> 'job'"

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
    INSERT INTO internal.waiting_workers SELECT job, run, worker, 2 FROM internal.workers"""

# Run from the source under test, since a release cannot open a store that later code has written.
FILL_PAST = """
import sys, time
from contextlib import closing
from pathlib import Path
from benchmarks.fleet_load import fill_past
from tests.support.pipeline import Pipeline

with closing(Pipeline(Path(sys.argv[1]))) as pipeline:
    fill_past(pipeline, int(sys.argv[2]), int(sys.argv[3]), time.time())"""


class Sent(ctypes.Structure):
    """`value` counts steps. Over HTTP it counts only those that were acknowledged."""

    _fields_ = (
        ("value", ctypes.c_int64),
        ("requests", ctypes.c_int64),
        ("refusals", ctypes.c_int64),
        ("wait_seconds", ctypes.c_double),
    )


def fill_past(pipeline, workers, minutes, end_seconds):
    sizes = {"start": int(end_seconds) - minutes * 60, "workers": workers}
    with pipeline.store.cursor() as db:
        for first in range(0, minutes * 60, 60):
            db.execute(ADD_PAST.format(first=first, stop=first + 60, **sizes))
        db.execute(ADD_WORKERS.format(**sizes))
    # Later windows are built from the past's steps and single minutes, never from its long windows.
    with patch.object(windows, "FIND", windows.FIND.replace("(1), (5), (60)", "(1)")):
        refresh_rollups(pipeline.store)
    pipeline.evaluate(datetime.fromtimestamp(end_seconds, UTC))
    pipeline.alerts.save()


class Fleet:
    def __init__(self, workers, with_heartbeat=True):
        self._random = Random(0)
        names = [(f"job{w // RUN_WORKERS}", "run", str(w % RUN_WORKERS)) for w in range(workers)]
        self.workers = [(Origin(*name), Sealer(), "\0".join(name).encode()) for name in names]
        memory = [{"allocator": a, "limit_bytes": 2**36, "method": "counter"} for a in ALLOCATORS]
        heartbeat = {"status": "STATUS_RUNNING"} if with_heartbeat else None
        self._payload = Payload(steps=[{"memory": memory}], heartbeat=heartbeat)

    @property
    def last_step(self):
        return self._payload.steps[0]

    def seal(self, origin, sealer, number, seconds):
        [step], noise = self._payload.steps, self._random.getrandbits(62) + 1
        step.id, step.number, step.duration_nanos = noise, number, 900_000_000 + noise % 50_000_000
        step.started_at_micros = int(seconds * 1e6)
        if self._payload.HasField("heartbeat"):
            self._payload.heartbeat.at_micros = step.started_at_micros
        for memory in step.memory:
            memory.held_bytes = 2**32 + noise % 9_000_000
            memory.peak_bytes = memory.held_bytes + 2**30
        return sealer.seal(origin, TOPIC_STEPS, self._payload)


def take_one_step(site, workers, number):
    """The rules read their saved state at the first new step, which is no part of a steady load."""
    fleet = Fleet(workers)
    with closing(site.transport.publisher()) as publisher:
        steps = [fleet.seal(*worker[:2], number, time.time()) for worker in fleet.workers]
        return len(publisher.publish(steps))


def generate(brokers, topic, workers, first_step, stop, sent):
    """With librdkafka, so that one process can stand for a fleet and leave the cores to others."""
    fleet = Fleet(workers)
    producer = Producer({"bootstrap.servers": brokers, "linger.ms": 20, "enable.idempotence": True})
    began, tick = time.monotonic(), 0
    while not stop.wait(max(began + tick / TICKS - time.monotonic(), 0)):
        for origin, sealer, key in (due := fleet.workers[tick % TICKS :: TICKS]):
            envelope = fleet.seal(origin, sealer, first_step + tick // TICKS, time.time())
            producer.produce(topic, envelope.SerializeToString(), key)
        sent.value += len(due)
        tick += 1
        producer.poll(0)
    assert producer.flush(60) == 0


def generate_http(url, workers, first_step, stop, sent):
    async def send():
        before, began, second = sent.value, time.monotonic(), 0
        with closing(Crowd(url, Fleet(workers, with_heartbeat=False))) as crowd:
            while not stop.is_set():
                await crowd.run_second(first_step + second, began + second)
                second += 1
                sent.value, sent.wait_seconds = before + crowd.steps, crowd.measure_wait()
                sent.requests, sent.refusals = crowd.requests, crowd.refusals
            await crowd.flush(STUCK_SECONDS)
            sent.value = before + crowd.steps

    uvloop.run(send())


def check_open_files(workers):
    """The generator and the server each hold a socket for every worker."""
    allow_many_files()
    needed, limit = workers + 500, os.sysconf("SC_OPEN_MAX")
    if limit < needed:
        sys.exit(f"{workers:,} workers need {needed:,} open files, and `ulimit -Hn` is {limit:,}")


@contextmanager
def running_fleet(workers, minutes, way="kafka", source=ROOT, warm_up_seconds=WARM_UP_SECONDS):
    """Yields the site, the server, the processes by name, and a count of the steps sent.

    The way in is `kafka`, to `stepwatch consumer`, or `http`, to `stepwatch serve`. The server runs
    from the checkout at `source`. On leaving, it checks that each step was stored once.
    """
    spawn = multiprocessing.get_context("spawn")
    stop, sent, past = spawn.Event(), spawn.RawValue(Sent), minutes * 60
    if way == "http":
        check_open_files(workers)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        broker = Broker(Path(folder)) if way == "kafka" else None
        site = Site(Path(folder), broker and broker.address)
        site.env["PYTHONPATH"] = str(source / "services")
        fill = [sys.executable, "-c", FILL_PAST, site.data, str(workers), str(minutes)]
        subprocess.run(fill, cwd=source, env=site.env, check=True)
        pids = {}
        if broker:
            broker.start()
            stack.callback(broker.stop)
            pids["broker"] = broker.process.pid
        stack.enter_context(closing(site))
        server = site.start("consumer" if broker else "serve")
        sent.value = take_one_step(site, workers, past)
        server.settle()
        to = (broker.address, f"{site.prefix}.steps") if broker else (server.url,)
        load = (*to, workers, past + 1, stop, sent)
        generator = spawn.Process(target=generate if broker else generate_http, args=load)
        generator.start()
        stack.callback(generator.kill)
        time.sleep(warm_up_seconds)
        # The first is the command that was started. The server's other processes descend from it.
        pids = {"consumer": server.process.pid, "generator": generator.pid} | pids
        yield site, server, {name: psutil.Process(pid) for name, pid in pids.items()}, sent
        stop.set()
        generator.join()
        assert generator.exitcode == 0, "the generator failed"
        deadline = time.monotonic() + STUCK_SECONDS
        while not server.post("/v1/wait", json={"timeout_seconds": 50}).json()["done"]:
            assert time.monotonic() < deadline, "the consumer never caught up"
        [stored] = server.rows(COUNT_NEW, past=past)
        assert stored["n"] == sent.value, (stored, sent.value)
