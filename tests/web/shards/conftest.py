"""The same runs and alerts twice: spread over three shards, and in one store."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.wire.envelope import Origin, Sealer
from stepwatch.wire.shards import find_shard
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEP_STATS, TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.empty_store import ensure_store
from tests.support.fleet_history import fill_fleet_history, make_loop
from tests.support.fleet_servers import Servers
from tests.support.pipeline import Pipeline, make_step
from tests.support.programs import wait_until

# Some lie where the hash of their job would not put them, as after shards were added.
HOMES = {"bert": 1, "vit": 2, "t5": 0, "tune": 1, "gpt": 2, "<b>odd</b> & ü": 2}
ADD_ALERTS = """
    INSERT INTO alerts BY NAME
    SELECT $job AS job, $run AS run, w::VARCHAR AS worker, $rule AS rule, $state AS state,
           to_timestamp($at + w) AS pending_at, 'It grows.' AS summary
    FROM range($workers) AS t(w)"""


def find_home(job, run):
    return int(run) % 3 if job == "sweep" else HOMES[job]


@pytest.fixture(scope="package")
def stores(tmp_path_factory):
    assert any(find_shard(job, 3) != home for job, home in HOMES.items())
    folder, sealer, envelopes = tmp_path_factory.mktemp("stores"), Sealer(), []
    with ExitStack() as stack:
        *shards, whole = pipelines = [
            stack.enter_context(closing(Pipeline(ensure_store(folder / name)))) for name in "012w"
        ]
        fill_fleet_history(
            SimpleNamespace(sealer=sealer, store=whole.store, send=lambda *e: envelopes.extend(e))
        )
        names = [("sweep", str(number)) for number in range(9)] + [("<b>odd</b> & ü", "a/b?c")]
        for number, (job, run) in enumerate(names):
            steps = make_loop(range(40), 1000 + 100 * number, 100 + 20 * number, 10)
            beat = {
                "at_micros": steps[-1].started_at_micros + 10**6,
                "status": "STATUS_FAILED" if number == 4 else "STATUS_FINISHED",
                "tags": {"team": "ab"[number % 2], f"only-{number}": "x"},
            }
            payload = Payload(steps=steps, heartbeat=beat)
            envelopes.append(sealer.seal(Origin(job, run, "0"), TOPIC_STEPS, payload))
        trace = {"step": make_step(1, 60, id=777), "ops": [{"node": "matmul"}]}
        envelopes.append(
            sealer.seal(Origin("vit", "a", "0"), TOPIC_STEP_STATS, Payload(traces=[trace]))
        )
        whole.send(*envelopes)
        for number, shard in enumerate(shards):
            shard.send(*(e for e in envelopes if find_home(e.job, e.run) == number))
        alerts = [
            ("bert", "a", "memory_growth", "firing", 3),
            ("vit", "a", "straggler", "firing", 2),
            ("t5", "a", "stalled", "pending", 1),
            ("sweep", "1", "ours", "firing", 1),
            ("sweep", "2", "memory_growth", "firing", 1),
            ("gpt", "long", "memory_limit", "resolved", 30),
        ]
        for number, (job, run, rule, state, workers) in enumerate(alerts):
            row = {"job": job, "run": run, "rule": rule, "state": state, "workers": workers}
            for pipeline in (whole, shards[find_home(job, run)]):
                with pipeline.store.transaction() as db:
                    db.execute(ADD_ALERTS, row | {"at": 1_700_000_000 + number})
        for pipeline in pipelines:
            refresh_rollups(pipeline.store)
        yield [pipeline.store for pipeline in pipelines]


@pytest.fixture(autouse=True)
def no_silences(stores):
    for store in stores:
        with store.transaction() as db:
            db.execute("DELETE FROM silences")


@pytest.fixture
def make_fleet(stores, tmp_path):
    """Takes settings for all three. It starts none of them."""
    with ExitStack() as stack:
        yield lambda **given: stack.enter_context(closing(Servers(stores[:3], tmp_path, **given)))


@pytest.fixture
def fleet(make_fleet):
    """Shard 0 starts last, so it soon has a snapshot of both others."""
    fleet = make_fleet()
    for number in (2, 1, 0):
        fleet.start(number, syncs=number == 0)
    wait_until(lambda: fleet.has_snapshot(0, of=1) and fleet.has_snapshot(0, of=2))
    return fleet


@pytest.fixture(scope="package")
def healthy(stores, tmp_path_factory):
    """For tests that stop no shard. It does not sync unasked, which would disturb the others."""
    with closing(Servers(stores[:3], tmp_path_factory.mktemp("healthy"))) as healthy:
        for number in range(3):
            healthy.start(number, syncs=False)
        yield healthy


@pytest.fixture(scope="package")
def single(stores, tmp_path_factory):
    with closing(Servers(stores[3:], tmp_path_factory.mktemp("single"), shard_urls=())) as single:
        single.start(0)
        yield single
