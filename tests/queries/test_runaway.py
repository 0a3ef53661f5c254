"""Queries that would take a whole server down, on a real one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import psutil
import pytest

import stepwatch
from stepwatch.wire.envelope import Sealer
from tests.support.pipeline import Pipeline, make_step, seal_steps
from tests.support.processes import find_children, has_ended
from tests.support.programs import wait_until
from tests.support.runaway import RUNAWAY_QUERIES
from tests.support.site import Site

STEPS, MEMORY_MB, DISK_MB, TOKEN = 215_000, 400, 60, "a-token-for-this-test"
ADD_STEPS = f"""
    INSERT INTO internal.steps BY NAME
    SELECT 'job' AS job, 'run' || range % 4 AS run, '0' AS worker, 'train' AS phase, range AS step,
           range AS step_id, now() AS started_at, range / 7 AS duration_ms, false AS traced
    FROM range({STEPS})"""
ADVICE = {
    "window": "raise query_memory_mb",
    "median": "raise query_memory_mb",
    "spill": "raise query_disk_mb",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with closing(Site(tmp_path_factory.mktemp("site"))) as site:
        with closing(Pipeline(site.data)) as pipeline, pipeline.store.cursor() as db:
            db.execute(ADD_STEPS)
        settings = {"QUERY_MEMORY_MB": MEMORY_MB, "QUERY_DISK_MB": DISK_MB, "QUERY_SECONDS": 200}
        env = {f"STEPWATCH_{name}": str(value) for name, value in settings.items()}
        server = site.start(env=env | {"AWS_SECRET_ACCESS_KEY": TOKEN})
        with httpx.Client(base_url=server.url, timeout=250, trust_env=False) as client:
            yield site, server, client


def watch_peaks(site, server, stop):
    """The most MiB that one query process held, and that the temporary files took."""
    memory = disk = 0
    while not stop.wait(0.05):
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            for process in find_children(server.process.pid, "stepwatch.queries"):
                memory = max(memory, process.memory_info().rss)
            disk = max(disk, sum(file.stat().st_size for file in site.data.glob("staging/*/*")))
    return memory >> 20, disk >> 20


@pytest.mark.parametrize("name", RUNAWAY_QUERIES)
def test_runaway_query_alone_is_refused(served, name):
    site, server, client = served
    sql, stop = RUNAWAY_QUERIES[name], threading.Event()
    download = stepwatch.query(
        "FROM steps, range(4) WHERE job = 'job' AND run <> 'run'", url=server.url, stream=True
    )
    with download, ThreadPoolExecutor() as threads, closing(site.transport.publisher()) as topics:
        rows = download.read_next_batch().num_rows
        peaks = threads.submit(watch_peaks, site, server, stop)
        refusal = threads.submit(client.get, "/sql", params={"q": sql})
        refusal.add_done_callback(lambda _: stop.set())
        topics.publish([seal_steps(Sealer(), [make_step()])])
        while not stop.wait(0.2):
            assert client.get("/").status_code == 200
        assert rows + sum(batch.num_rows for batch in download) == 4 * STEPS
    assert refusal.result().status_code == 400
    assert ADVICE[name] in refusal.result().text
    memory_mb, disk_mb = peaks.result()
    # The limit is looked at 50 times a second, and the system's own holds at twice as much.
    assert 0 < memory_mb < 2 * MEMORY_MB + 200
    assert disk_mb <= DISK_MB
    assert not list(site.data.glob("staging/*/*"))
    assert client.post("/v1/wait", json={}).json()["done"]
    assert client.get("/sql", params={"q": "FROM runs"}).status_code == 200


def test_refusal_is_final_through_the_api_a_stream_a_download_and_a_backtest(served):
    client, sql = served[2], "SELECT 'job' AS job, repeat('x', 2000000000)"
    rules = {"sql": [{"name": "huge", "sql": sql}]}
    for answer in (
        client.post("/v1/query", json={"sql": sql}),
        client.post("/v1/query/stream", json={"sql": sql}),
        client.get("/sql.csv", params={"q": sql}),
        client.post("/v1/backtest", json={"rule": "huge", "job": "job", "settings": rules}),
    ):
        assert (answer.status_code, "raise query_memory_mb" in answer.text) == (400, True)


def test_query_process_has_no_secrets_and_dies_with_its_server(served):
    _, server, client = served
    with ThreadPoolExecutor() as threads:
        slow = {"sql": "SELECT sum(hash(range)) FROM range(10000000000000)"}
        threads.submit(client.post, "/v1/query", json=slow)

        def find_busy():
            processes = find_children(server.process.pid, "stepwatch.queries")
            return any(p.nice() and p.cpu_percent(0.1) > 0 for p in processes) and processes

        processes = wait_until(find_busy)
        for process in processes:
            assert TOKEN not in process.environ().values()
            assert not any(name.startswith("STEPWATCH_") for name in process.environ())
            assert not process.net_connections()
        server.process.kill()
        wait_until(lambda: all(map(has_ended, processes)))
