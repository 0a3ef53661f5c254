"""A run's charts in Chromium. One server holds a run for each test."""

import threading
from contextlib import closing
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
import uvicorn
from playwright.sync_api import expect

from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.browser import open_page
from tests.support.empty_store import ensure_store
from tests.support.pipeline import START_MICROS, Pipeline, make_step, seal_steps
from tests.support.programs import free_port, wait_until
from tests.web.dashboard.test_fleet_and_run import connect

MIB, GIB = 1 << 20, 1 << 30


class Dashboard:
    def __init__(self, pipeline, url, page):
        self.pipeline, self.url, self.page = pipeline, url, page

    def send(self, run, *workers):
        sealer = self.pipeline.sealer
        origins = (Origin("job", run, str(worker)) for worker in range(len(workers)))
        self.pipeline.send(*map(seal_steps, [sealer] * len(workers), workers, origins))
        refresh_rollups(self.pipeline.store)

    def open(self, run, **params):
        self.page.goto(f"{self.url}/run?{urlencode({'job': 'job', 'run': run, **params})}")

    def points(self, run, **params):
        params |= {"job": "job", "run": run}
        return connect(self.pipeline).get("/chart", params=params).json()

    def chart(self, measure="latency"):
        return self.page.locator(f"[data-measure={measure}]")

    def note(self, measure="latency"):
        return self.page.locator(f"[data-measure={measure}] + .chart-note")

    def traces(self, measure="latency"):
        return wait_until(lambda: self.chart(measure).evaluate("chart => chart.data"))

    def address(self):
        return dict(parse_qsl(urlsplit(self.page.url).query))


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    with closing(Pipeline(ensure_store(tmp_path_factory.mktemp("charts")))) as pipeline:
        port = free_port()
        config = uvicorn.Config(connect(pipeline).app, port=port, log_config=None)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            wait_until(lambda: server.started)
            with open_page(expected=["status of 503"]) as page:
                expect.set_options(timeout=90_000)
                yield Dashboard(pipeline, f"http://127.0.0.1:{port}", page)
        finally:
            server.should_exit = True
            thread.join()


def step(number, seconds=None, ms=100, peak=GIB, limit=None, **fields):
    memory = [{"allocator": "cuda:0", "peak_bytes": peak, "limit_bytes": limit}]
    seconds = number if seconds is None else seconds
    return make_step(number, seconds, memory=memory, duration_nanos=ms * 10**6, **fields)


def leak(count=900, after=0, **fields):
    peaks = (14 * GIB + max(n - 400, 0) * MIB for n in range(count))
    return [step(n, after + n, peak=p, limit=16 * GIB, **fields) for n, p in enumerate(peaks)]


def test_shared_zoom_shows_the_same_view_after_an_alert_in_another_phase(dashboard):
    dashboard.send("shared", [step(n, ms=100 + n % 7) for n in range(200)])
    dashboard.open("shared")
    dashboard.traces()
    dashboard.page.get_by_role("button", name="Zoom in").click()
    wait_until(lambda: len(dashboard.traces()[0]["x"]) < 150)
    shown, link = dashboard.traces(), dashboard.page.url
    assert dashboard.address().items() >= {"phase": "train", "allocator": "cuda:0"}.items()
    for name in ("low", "high"):
        field = dashboard.page.locator(f"form.controls [name={name}]")
        assert float(field.input_value()) == float(dashboard.address()[name])

    dashboard.send("shared", leak(after=1000, phase="PHASE_INFER"))
    dashboard.pipeline.evaluate()
    dashboard.open("shared")
    expect(dashboard.page.locator("select[name=phase]")).to_have_value("infer")
    dashboard.page.goto(link)
    assert dashboard.traces() == shown


def test_limit_and_forecast_are_those_of_the_worker_that_leaks(dashboard):
    dashboard.send("cards", [step(n, peak=20 * GIB, limit=80 * GIB) for n in range(900)], leak())
    dashboard.pipeline.evaluate()
    summary = dashboard.pipeline.value(
        "SELECT summary FROM alerts WHERE run = 'cards' AND rule = 'memory_growth'"
    )
    limit = dashboard.points("cards", measure="memory", allocator="cuda:0")["limit"]
    assert (limit["bytes"], limit["worker"]) == (16 * GIB, "1")
    assert f"limit of {limit['text']}" in summary
    chart = dashboard.points("cards", measure="memory", allocator="cuda:0", axis="step")
    assert chart["growth"]["forecast"]["ends"][1] == pytest.approx(400 + 2048, abs=30)

    dashboard.open("cards")
    expect(dashboard.chart("memory")).to_contain_text(f"limit of worker 1: {limit['text']}")
    assert dashboard.chart("memory").evaluate("chart => chart.layout.shapes[0].y0") == 16
    [forecast] = [t for t in dashboard.traces("memory") if t.get("name") == "forecast"]
    assert 14 < forecast["y"][0] < forecast["y"][1] <= 16
    chart = dashboard.points("cards", measure="memory", allocator="cuda:0", worker="0")
    assert (chart["limit"]["bytes"], chart["limit"]["worker"]) == (80 * GIB, None)


def test_forecast_keeps_the_workers_own_rate_and_ends_when_the_shared_pool_is_full(dashboard):
    """Three other ranks leak as fast, so the pool is full at step 1,400, with 2,000 MiB here."""

    def share(number):
        own = (1000 + max(number - 400, 0)) * MIB
        memory = [
            {"allocator": name, "peak_bytes": size, "held_bytes": size, "limit_bytes": 8000 * MIB}
            for name, size in (("host", own), ("pool", 4 * own))
        ]
        return make_step(number, number, memory=memory)

    dashboard.send("pool", [share(number) for number in range(1100)])
    dashboard.pipeline.evaluate()
    for axis, zero, unit in (("step", 0, 1), ("time", START_MICROS / 1000, 1000)):
        chart = dashboard.points("pool", measure="memory", allocator="host", axis=axis)
        end = chart["growth"]["forecast"]["ends"][1]
        assert (end - zero) / unit == pytest.approx(1400, abs=15)
    dashboard.open("pool", allocator="host")
    [line] = [t for t in dashboard.traces("memory") if "pool is full" in t.get("name", "")]
    assert line["y"][1] * GIB == pytest.approx(2000 * MIB, rel=0.01)


def test_without_an_alert_the_limit_is_that_of_the_fullest_worker(dashboard):
    dashboard.send(
        "calm", [step(0, peak=20 * GIB, limit=80 * GIB)], [step(0, peak=9 * GIB, limit=16 * GIB)]
    )
    limit = dashboard.points("calm", measure="memory", allocator="cuda:0")["limit"]
    assert (limit["bytes"], limit["worker"]) == (16 * GIB, "1")


def test_spike_on_the_tenth_worker_is_named_and_choosing_it_keeps_the_zoom(dashboard):
    spikes = {(9, 50): 900, (10, 5): 2000}
    workers = ([step(n, ms=spikes.get((w, n), 100 + w)) for n in range(100)] for w in range(12))
    dashboard.send("wide", *workers)
    dashboard.open("wide", axis="step")
    expect(dashboard.note()).to_contain_text("worker 10")
    dashboard.page.get_by_role("button", name="Zoom in").click()
    expect(dashboard.chart().locator(".annotation")).to_have_text("worker 9")
    zoomed = dashboard.address()
    with dashboard.page.expect_navigation():
        dashboard.note().get_by_role("link", name="worker 9").click()
    assert dashboard.address() == zoomed | {"worker": "9"}
    [line] = dashboard.traces()
    assert (line["name"], max(line["y"])) == ("worker 9", 900)
    assert len(line["x"]) < 70

    dashboard.page.get_by_role("button", name="Zoom in").click()
    zoomed = dashboard.address()
    with dashboard.page.expect_navigation():
        dashboard.page.locator("select[name=worker]").select_option("3")
    assert dashboard.address().items() >= (zoomed | {"worker": "3"}).items()


@pytest.mark.parametrize(
    ("axis", "zero", "unit"), [("step", 0, 1), ("time", START_MICROS / 1000, 1000)]
)
def test_zoom_between_two_steps_keeps_the_axes_and_both_steps(dashboard, axis, zero, unit):
    dashboard.send(f"by-{axis}", [step(n, ms=100 + n) for n in range(10)])
    dashboard.open(f"by-{axis}", axis=axis, low=zero + 4.2 * unit, high=zero + 4.8 * unit)
    [line] = dashboard.traces()
    assert line["y"] == [104, 105]
    for ticks in (".xtick:visible", ".ytick:visible"):
        expect(dashboard.chart().locator(ticks).first).to_be_visible()


def test_restored_run_by_step_has_a_line_for_each_pass(dashboard):
    first = [step(n, ms=100) for n in range(3000)]
    dashboard.send("restored", first + [step(n, 2100 + n, ms=200) for n in range(1000, 4000)])
    dashboard.open("restored", axis="step")
    latest, earlier = dashboard.traces()
    assert (set(latest["y"]), set(earlier["y"])) == ({200}, {100})
    assert (latest["x"][0], earlier["x"][0]) == (1000, 0)
    assert earlier["opacity"] < latest["opacity"]
    expect(dashboard.note()).to_contain_text("Step numbers repeat")
    zoomed = dashboard.points("restored", measure="latency", axis="step", low=1500.2, high=1500.8)
    assert [line["y"] for line in zoomed["lines"]] == [[200, 200], [100, 100]]
    assert len(dashboard.points("restored", measure="latency", axis="time")["lines"]) == 1


def test_oldest_of_many_passes_share_a_line_that_keeps_their_spike(dashboard):
    steps = [step(n % 50, n, ms=900 if n == 70 else 100) for n in range(1000)]
    dashboard.send("epochs", steps)
    lines = dashboard.points("epochs", measure="latency", axis="step")["lines"]
    assert [line["passes"] for line in lines] == [1, 1, 1, 17]
    assert (20, 900) in zip(lines[-1]["x"], lines[-1]["y"], strict=True)


def test_empty_chart_says_why_and_leads_back(dashboard):
    steps = [make_step(n, n, duration_nanos=10**8) for n in range(10)]
    beat = {"at_micros": steps[-1].started_at_micros, "status": "STATUS_RUNNING"}
    origin, payload = Origin("job", "short", "0"), Payload(steps=steps, heartbeat=beat)
    dashboard.pipeline.send(dashboard.pipeline.sealer.seal(origin, TOPIC_STEPS, payload))
    dashboard.open("short", axis="step", low=500, high=600)
    expect(dashboard.note()).to_contain_text("Nothing was recorded in this range")
    expect(dashboard.chart().locator(".xtick:visible").first).to_be_visible()
    with dashboard.page.expect_navigation():
        dashboard.note().get_by_role("link", name="Show the whole run").click()
    assert len(dashboard.traces()[0]["x"]) == 10
    dashboard.open("short", worker="1")
    expect(dashboard.note()).to_contain_text("Nothing has been recorded yet")


def test_chart_that_fails_says_so_and_the_others_are_drawn(dashboard):
    dashboard.send("failing", [step(n) for n in range(10)])
    with dashboard.page.route("**/chart?*measure=memory*", lambda route: route.fulfill(status=503)):
        dashboard.open("failing")
        expect(dashboard.note("memory")).to_contain_text("could not be loaded")
        assert len(dashboard.traces()[0]["x"]) == 10
    dashboard.note("memory").get_by_role("link", name="Try again").click()
    expect(dashboard.chart("memory").locator(".scatterlayer .trace")).to_have_count(1)
    expect(dashboard.note("memory")).to_be_hidden()
