"""The download of a traced step, as Perfetto's own trace processor reads it."""

import io
import json
import random
from contextlib import closing
from datetime import UTC, datetime

import duckdb
import pytest

from stepwatch.importers.traces.kineto import read_kineto
from stepwatch.store.archive import catalog
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.database import FILE_NAME
from stepwatch.store.migrate import migrate, read_migrations
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEP_STATS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.browser import open_page
from tests.support.pipeline import ORIGIN, START_MICROS, Pipeline, make_step
from tests.support.trace_processor import read_in_perfetto
from tests.web.dashboard.test_fleet_and_run import connect


@pytest.fixture(scope="module")
def page():
    with open_page() as page:
        yield page


def span(name, start, micros, thread=1, category="Operator"):
    times = {"ts": START_MICROS + start, "dur": micros}
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": thread, **times}


def profile(*events):
    [step] = read_kineto(io.BytesIO(json.dumps({"traceEvents": events}).encode()))
    return step.ops


def store(pipeline, ops):
    step = make_step(10)
    payload = Payload(traces=[{"step": step, "ops": ops}])
    pipeline.send(pipeline.sealer.seal(ORIGIN, TOPIC_STEP_STATS, payload))
    return {"job": "job", "run": "run", "worker": "0", "step_id": step.id}


def download(pipeline, key):
    return connect(pipeline).get("/trace", params=key).content


def read(page, trace):
    problems, slices = read_in_perfetto(page, trace)
    assert problems == {}
    return [(s["track"], s["depth"], s["name"], s["start_ns"], s["duration_ns"]) for s in slices]


def test_ops_have_their_whole_length_and_nest_within_their_thread(pipeline, page):
    ops = profile(
        span("Optimizer.step#SGD.step", 0, 35_994),
        span("aten::add_", 100, 26_578),
        span("aten::empty", 100, 8),
        span("wrapper", 40_000, 50),
        span("as long as its wrapper", 40_000, 50),
        span("outlasts both", 40_040, 30),
        span("backward", 200, 300, thread=2),
        span("gemm", 150, 20, category="Kernel"),
    )
    key = store(pipeline, ops)
    trace = download(pipeline, key)
    assert read(page, trace) == [
        ("host", 0, "Optimizer.step#SGD.step", 0, 35_994_000),
        ("host", 1, "aten::add_", 100_000, 26_578_000),
        ("host", 2, "aten::empty", 100_000, 8_000),
        ("host", 0, "wrapper", 40_000_000, 50_000),
        ("host", 1, "as long as its wrapper", 40_000_000, 50_000),
        ("host (2)", 0, "outlasts both", 40_040_000, 30_000),
        ("host (3)", 0, "backward", 200_000, 300_000),
        ("kernel", 0, "gemm", 150_000, 20_000),
    ]
    assert pipeline.value("SELECT duration_ns FROM ops WHERE node LIKE 'Optimizer%'") == 9_416_000
    assert Retention(pipeline.store).run(Ages(0, 0), datetime(2100, 1, 1, tzinfo=UTC))
    assert download(pipeline, key) == trace


def test_no_op_is_lost_or_moved_by_a_nanosecond_however_they_overlap(pipeline, page):
    rng = random.Random(1)
    times = [(0, 1)] + [(rng.randrange(3000), rng.randrange(200)) for _ in range(600)]
    ops = [
        {
            "node": f"op {n}",
            "thread": n % 3 or None,
            "start_nanos": START_MICROS * 1000 + start,
            "duration_nanos": nanos // 2 if n % 3 else nanos,
            "total_nanos": nanos if n % 3 else None,
        }
        for n, (start, nanos) in enumerate(times)
    ]
    slices = read(page, download(pipeline, store(pipeline, ops)))
    assert {each[2:] for each in slices} == {(f"op {n}", *time) for n, time in enumerate(times)}


def test_processor_reports_slices_that_overlap(page):
    events = [span("a", -START_MICROS, 10), span("b", 5 - START_MICROS, 10)]
    problems, _ = read_in_perfetto(page, json.dumps({"traceEvents": events}).encode())
    assert problems


def test_total_that_is_less_than_the_ops_own_time_is_a_dead_letter(pipeline):
    store(pipeline, [{"node": "a", "duration_nanos": 5, "total_nanos": 4}])
    assert "total is less than its duration" in pipeline.value("SELECT reason FROM dead_letters")


@pytest.mark.parametrize("is_archived", [False, True])
def test_ops_that_were_stored_without_totals_still_download(tmp_path, is_archived):
    with duckdb.connect(tmp_path / FILE_NAME) as db:
        migrate(db, [each for each in read_migrations() if each.name < "0016_nested_ops"])
        db.execute("""
            INSERT INTO internal.traces VALUES (1, 'job', 'run', '0', 'train', 7, 2, now());
            INSERT INTO internal.profiled_ops
            SELECT 1, started_at, 'CPU:0', 'host', 'add', 'add', 5000, 3000, NULL
            FROM internal.traces""")
        if is_archived:
            path = tmp_path / "archive/profiled_ops/day=2020-01-01/0a.parquet"
            path.parent.mkdir(parents=True)
            db.sql("FROM internal.named_profiled_ops").write_parquet(str(path))
            [(at,)] = db.execute(
                "DELETE FROM internal.profiled_ops RETURNING started_at"
            ).fetchall()
            name = str(path.relative_to(tmp_path / "archive"))
            file = catalog.File("profiled_ops", name, at, at, 1, path.stat().st_size)
            catalog.replace_files(db, catalog.TABLES["profiled_ops"], [], [file])
    with closing(Pipeline(tmp_path)) as pipeline:
        trace = download(pipeline, {"job": "job", "run": "run", "worker": "0", "step_id": 2})
    events = json.loads(trace)["traceEvents"]
    assert [(event["name"], event["dur"]) for event in events if event["ph"] == "X"] == [("add", 3)]
