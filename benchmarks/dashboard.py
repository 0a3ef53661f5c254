"""Each page, over HTTP, while a fleet sends steps. Exits 1 on a miss.

    python -m benchmarks.dashboard [--workers N]

The store already has 10,000 runs, and two more of a million steps.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import httpx

from benchmarks.fleet_load import Sent, check_open_files, generate_http
from benchmarks.targets import report
from stepwatch.rollups.refresh import refresh_rollups
from tests.support.pipeline import Pipeline
from tests.support.site import Site

RUNS, STEPS, LONG_STEPS, LONG_WORKERS, TARGET_MS = 10_000, 200, 1_000_000, 8, 300
ROUNDS, WARM_UP_SECONDS = 11, 15

# The past is written directly. The rollups are the real ones.
FILL = f"""
    CREATE TEMP TABLE new AS
    SELECT *, 'train' AS phase, step + 1 AS step_id, hash(job, run, worker, step) AS noise FROM (
        SELECT 'job' || r % 200 AS job, 'run' || r AS run, '0' AS worker, step,
               to_timestamp($now - {STEPS} + step) AS started_at
        FROM range({RUNS}) AS runs (r), range({STEPS}) AS steps (step)
        UNION ALL
        SELECT 'long', run, (n % {LONG_WORKERS})::VARCHAR, n // {LONG_WORKERS} AS step,
               to_timestamp($now - ({LONG_STEPS} - n) / {LONG_WORKERS} * 0.05)
        FROM unnest(['a', 'b']) AS runs (run), range({LONG_STEPS}) AS steps (n)
    ) ORDER BY started_at"""
STORE = """
    INSERT INTO internal.steps BY NAME
    SELECT * EXCLUDE (noise), 40 + noise % 1000 / 100 AS duration_ms, false AS traced,
           noise % 500 / 100 + if(step % 5000 = 4999, 9000, 0) AS gap_ms,
           if(job = 'long', noise % 300 / 100, NULL) AS sync_wait_ms FROM new;
    INSERT INTO internal.metrics BY NAME
    SELECT * EXCLUDE (noise), if(name = 'loss', noise % 1000 / (step + 1), 32) AS value
    FROM new, unnest(['loss', 'samples']) AS names (name) WHERE job = 'long' ORDER BY started_at;
    INSERT INTO internal.utilization BY NAME
    SELECT job, run, worker, started_at, device, noise % 100 AS percent
    FROM new, unnest(['cpu', 'cuda:0']) AS names (device)
    WHERE step % if(job = 'long', 200, 10) = 0 ORDER BY started_at;
    INSERT INTO internal.step_memory BY NAME
    SELECT * EXCLUDE (noise), 2 ** 32 + noise % 9000000 AS peak_bytes, 2 ** 34 AS limit_bytes
    FROM new, unnest(['host', 'heap', 'cuda:0']) AS names (allocator) ORDER BY started_at;
    INSERT INTO internal.workers BY NAME
    SELECT job, run, worker, min(started_at) AS started_at, max(started_at) AS last_seen_at,
           last_seen_at AS last_step_at, 'running' AS status, last_seen_at AS heartbeat_at,
           'node' || hash(run, worker) % 1250 AS host,
           MAP {'team': 'team' || hash(job) % 20, 'gpus': (hash(run) % 8 + 1)::VARCHAR} AS tags
    FROM new GROUP BY job, run, worker;
    INSERT INTO internal.stale_minutes BY NAME
    SELECT DISTINCT job, run, worker, phase, internal.minute_end(started_at) AS window_end,
           true AS has_steps, true AS has_memory, job = 'long' AS has_metrics FROM new;
    INSERT INTO alerts BY NAME
    SELECT job, run, worker, 'train' AS phase, 'host' AS allocator, 'memory_growth' AS rule,
           'firing' AS state, now() AS pending_at, now() AS fired_at, 100 AS onset_step,
           1e6 AS bytes_per_step, now() + INTERVAL 1 HOUR AS limit_at, 'It grows.' AS summary
    FROM internal.workers WHERE run LIKE '%00' OR job = 'long' AND worker = '3'"""

LONG = "job=long&run=a"
PAGES = {
    "fleet": "/",
    "fleet, searched": "/?q=job7+run9",
    "fleet, by team": "/?group=team",
    "hosts": "/hosts",
    "fleet, last page": f"/?show=running&page={RUNS // 50}",
    "long run": f"/run?{LONG}",
    "its memory chart": f"/chart?measure=memory&{LONG}&allocator=host",
    "its latency chart": f"/chart?measure=latency&{LONG}",
    "its gap chart": f"/chart?measure=gap&{LONG}",
    "its loss chart": f"/chart?measure=metric&{LONG}&metric=loss",
    "its GPU chart": f"/chart?measure=gpu&{LONG}",
    "its chart, zoomed": f"/chart?measure=latency&{LONG}&axis=step&low=1000&high=9000",
    "compare, two long runs": "/compare?a_job=long&a_run=a&b_job=long&b_run=b",
    "alerts": "/alerts",
    "SQL": "/sql?q=FROM+runs",
    "metrics": "/metrics",
}


def fill(folder):
    with closing(Pipeline(folder)) as pipeline:
        with pipeline.store.transaction() as db:
            db.execute(FILL, {"now": time.time()})
            db.execute(STORE)
        refresh_rollups(pipeline.store)


@contextmanager
def ingesting(server, workers):
    """Workers that take a step a second. Yields the count of their acknowledged steps."""
    check_open_files(workers)
    spawn = multiprocessing.get_context("spawn")
    stop, sent = spawn.Event(), spawn.RawValue(Sent)
    generator = spawn.Process(target=generate_http, args=(server.url, workers, 0, stop, sent))
    generator.start()
    try:
        time.sleep(WARM_UP_SECONDS)
        yield sent
        stop.set()
        generator.join()
    finally:
        generator.kill()


def time_pages(client):
    """In rounds, so that each page meets the scheduled tasks as often as the others."""
    times = {name: [] for name in PAGES}
    for _ in range(ROUNDS):
        for name, path in PAGES.items():
            began = time.perf_counter()
            client.get(path).raise_for_status()
            times[name].append((time.perf_counter() - began) * 1000)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    workers = parser.parse_args().workers
    with tempfile.TemporaryDirectory() as folder, closing(Site(Path(folder))) as site:
        fill(site.data)
        server = site.start("serve", env={"STEPWATCH_LOST_SECONDS": "3600"})
        with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
            assert f"{RUNS + 2:,}" in client.get("/").text
            with ingesting(server, workers) as sent:
                began, before = time.monotonic(), sent.value
                times = time_pages(client)
                rate = (sent.value - before) / (time.monotonic() - began)
            server.settle()
        [stored] = server.rows("SELECT count(*) AS n FROM steps WHERE run = 'run'")
        assert stored["n"] == sent.value, (stored, sent.value)
    print(f"{rate:,.0f} steps a second were ingested meanwhile")
    met = [
        report(f"{name}, median ms (slowest {max(ms):.0f})", statistics.median(ms), most=TARGET_MS)
        for name, ms in times.items()
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
