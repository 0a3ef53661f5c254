import html
import re
from datetime import UTC, datetime

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from stepwatch.queries.guard import Limits
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.rollups.run_summaries import MOST_POINTS
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.web.api.status import Ingest
from stepwatch.web.dashboard import fleet
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.routes import dashboard_routes
from stepwatch.web.dashboard.run.lines import MOST_LINES, SLOTS
from stepwatch.wire.envelope import Origin
from tests.support.history import fill_history
from tests.support.pipeline import START_MICROS, make_step, seal_steps

MIB = 1 << 20
RUN = {"job": "job", "run": "run"}


def connect(pipeline, lag=0, behind=0):
    app = FastAPI()
    pages = Pages(pipeline.store, Limits(60, 100_000), lambda: Ingest({"t": lag}, behind, None))
    app.include_router(dashboard_routes(pages))
    return TestClient(app)


def read(pipeline, path, **params):
    answer = connect(pipeline).get(path, params=params)
    assert answer.status_code == 200, answer.text
    if path == "/chart":
        return answer.json()
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", answer.text)).split())


def listed(pipeline, **params):
    page = connect(pipeline).get("/", params=params).text
    return re.findall(r'href="./run\?job=\w+&amp;run=(\w+)"', page)


def test_empty_store_says_how_to_connect(pipeline):
    assert 'stepwatch.init(job="resnet50", url="http://testserver")' in read(pipeline, "/")


def test_backlog_is_shown(pipeline):
    page = connect(pipeline, lag=12_345, behind=180).get("/").text
    assert "3 minutes behind, with 12,345 messages waiting" in page


def test_trouble_comes_first_and_runs_can_be_searched_filtered_and_paged(pipeline, monkeypatch):
    fill_history(pipeline)
    pipeline.send_steps([make_step(0, 9999)], Origin("new", "newest", "0"))
    assert listed(pipeline) == ["tuesday", "newest", "live", "monday"]
    assert listed(pipeline, show="trouble") == ["tuesday"]
    assert listed(pipeline, q="VISION mon") == ["monday"]
    assert listed(pipeline, q="%") == []
    monkeypatch.setattr(fleet, "PAGE_RUNS", 3)
    assert listed(pipeline, page=2) == ["monday"]


def test_run_at_a_glance_keeps_its_spike_however_it_arrives(pipeline):
    steps = [
        make_step(n, n / 2, 900 * MIB if n == 7 else MIB, duration_nanos=(100 + n % 100) * 10**6)
        for n in range(2000)
    ]
    for part in (steps[:10], steps[500:], steps[10:500]):
        pipeline.send_steps(part)
        refresh_rollups(pipeline.store)
    peaks = pipeline.value("SELECT [p.peak_bytes FOR p IN points] FROM internal.run_curves")
    assert MOST_POINTS // 2 <= len(peaks) <= MOST_POINTS + 1
    assert peaks == [900 * MIB] + [MIB] * (len(peaks) - 1)
    [(rate, p95)] = pipeline.tuples("SELECT steps_per_second, p95_ms FROM internal.run_paces")
    assert (rate, p95) == (pytest.approx(2, rel=0.01), pytest.approx(195, abs=1))


def test_thinning_hides_no_spike_of_any_worker_and_zooming_shows_every_step(pipeline):
    def make_steps(worker):
        spike = {(0, 1234): 5 * MIB, (9, 777): 7 * MIB, (0, 1500): 1}
        return [make_step(n, n, spike.get((worker, n), MIB + n % 7)) for n in range(2000)]

    pipeline.send(
        *(
            seal_steps(pipeline.sealer, make_steps(w), Origin("job", "run", str(w)))
            for w in range(10)
        )
    )
    query = {"measure": "memory", "allocator": "host", "axis": "step", **RUN}
    lines = {line["worker"]: line for line in read(pipeline, "/chart", **query)["lines"]}
    assert len(lines) == MOST_LINES + 1
    assert len(lines["0"]["x"]) <= 2 * (SLOTS + 1)
    for worker, point in (("0", (1234, 5 * MIB)), ("0", (1500, 1)), (None, (777, 7 * MIB))):
        assert point in zip(lines[worker]["x"], lines[worker]["y"], strict=True)
    [line] = read(pipeline, "/chart", **query, worker="9", low=700, high=799)["lines"]
    assert line["x"] == list(range(700, 800))


def test_chart_has_the_onset_and_the_forecast(pipeline):
    def make_leaking(n):
        peak = (1000 + max(n - 400, 0)) * MIB
        return make_step(
            n, n, memory=[{"allocator": "host", "peak_bytes": peak, "limit_bytes": 2000 * MIB}]
        )

    pipeline.send_steps([make_leaking(n) for n in range(900)])
    refresh_rollups(pipeline.store)
    pipeline.evaluate()
    for axis, zero, unit in (("step", 0, 1), ("time", START_MICROS / 1000, 1000)):
        growth = read(pipeline, "/chart", measure="memory", allocator="host", axis=axis, **RUN)[
            "growth"
        ]
        assert (growth["onset"] - zero) / unit == pytest.approx(400, abs=15)
        assert (growth["forecast"]["ends"][1] - zero) / unit == pytest.approx(1400, abs=15)


def test_run_page_shows_the_same_causes_once_archived(pipeline):
    fill_history(pipeline)
    page = read(pipeline, "/run", job="resnet", run="tuesday")
    [(code,)] = pipeline.tuples("SELECT code FROM op_sources LIMIT 1")
    for expected in ("MemoryError", "worker_died on worker 1", code, "Costliest ops", "Download"):
        assert expected in page
    markup = connect(pipeline).get("/run?job=resnet&run=tuesday").text
    assert "Worker 2, up to 2.00 times the median" in markup
    Retention(pipeline.store).run(Ages(0, 0), datetime(2100, 1, 1, tzinfo=UTC))
    assert read(pipeline, "/run", job="resnet", run="tuesday") == page


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/run?job=job", "Run: Field required"),
        ("/?page=0", "Page: "),
        ("/chart?measure=memory&job=job&run=run&low=nan", "Low: "),
    ],
)
def test_wrong_address_gets_a_page_that_says_why(pipeline, path, reason):
    pipeline.send_steps([make_step()])
    answer = connect(pipeline).get(path)
    assert answer.status_code == 400
    assert reason in answer.text


def test_run_with_no_figures_still_has_its_pages(pipeline):
    pipeline.send_steps([make_step(number=None)])
    refresh_rollups(pipeline.store)
    assert listed(pipeline) == ["run"]
    assert "1 worker" in read(pipeline, "/run", **RUN)
    for measure in ("memory", "latency"):
        assert read(pipeline, "/chart", measure=measure, **RUN)["lines"] == []
