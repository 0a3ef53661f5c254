"""A run's page in real Chromium. The tests share a store and a server."""

import re
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect

from stepwatch.consumer.write.workers import mark_lost
from stepwatch.queries.guard import Limits
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.web.api.status import Ingest
from stepwatch.web.dashboard.pages import Pages, link
from stepwatch.web.dashboard.routes import dashboard_routes
from stepwatch.wire.v1.envelope_pb2 import TOPIC_DEBUG_EVENTS, TOPIC_OPERATIONS, TOPIC_STEP_STATS
from tests.reports.made_up import op, operation
from tests.support import troubled_runs as runs
from tests.support.browser import open_page
from tests.support.empty_store import ensure_store
from tests.support.fleet_history import make_loop
from tests.support.history import START, make_debug
from tests.support.pipeline import START_MICROS, Pipeline, make_log
from tests.support.programs import free_port, wait_until
from tests.support.troubled_runs import beat, memory, name_host, seal

NOW = START + timedelta(minutes=6)
START_MS = START_MICROS // 1000

expect.set_options(timeout=90_000)


def detailed(pipeline):
    """Every panel has something, and worker 1's ops and operations differ by phase and by step."""
    for worker in range(2):
        steps = make_loop(range(60), 0, 900, 100, 100 * worker, memory=memory(host=(1, 8)))
        served = make_loop(range(3), 60, 10, 10, phase="PHASE_INFER")
        named = {"early": steps[10], "late": steps[50], "served": served[1]}
        traces = [
            {"step": step, "ops": [op(f"{name}_op_{worker}", 5, 1024)]}
            for name, step in named.items()
        ]
        timed = [operation(f"{name}_call_{worker}", 5, named[name]) for name in ("early", "late")]
        use = [
            {"at_micros": step.started_at_micros, "device": "cpu", "percent": percent}
            for step, percent in ((steps[10], 100), (steps[50], 300))
        ]
        yield seal(
            pipeline,
            "detailed",
            worker,
            steps=steps + served,
            logs=[make_log(step, loss=1) for step in steps],
            utilization=use,
            heartbeat=beat(0, 61, "FINISHED", host=f"node-{worker}"),
        )
        yield seal(pipeline, "detailed", worker, TOPIC_STEP_STATS, traces=traces)
        yield seal(pipeline, "detailed", worker, TOPIC_OPERATIONS, operations=timed)
    yield seal(pipeline, "detailed", 1, TOPIC_DEBUG_EVENTS, debug=make_debug(steps[49:52]))


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    with closing(Pipeline(ensure_store(tmp_path_factory.mktemp("run") / "data"))) as pipeline:
        makers = (runs.leak, runs.death, runs.straggler, runs.uneven, runs.preempted, detailed)
        pipeline.send(
            *(envelope for make in makers for envelope in make(pipeline)),
            *runs.uneven(pipeline, workers=40, seconds=60, run="long"),
        )
        refresh_rollups(pipeline.store)
        pipeline.evaluate(NOW)
        yield pipeline


@pytest.fixture(scope="module")
def url(pipeline):
    app = FastAPI()
    pages = Pages(pipeline.store, Limits(60, 10_000), lambda: Ingest({}, 0, None))
    app.include_router(dashboard_routes(pages))
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, log_config=None))
    thread = threading.Thread(target=server.run)
    thread.start()
    wait_until(lambda: server.started)
    yield f"http://127.0.0.1:{port}/"
    server.should_exit = True
    thread.join()


@pytest.fixture(scope="module")
def scripted(url):
    with open_page(base_url=url) as page:
        yield page


@pytest.fixture
def live(scripted):
    yield scripted
    scripted.goto("about:blank")


@pytest.fixture
def page(scripted, url):
    """Without JavaScript, which only the charts need."""
    with closing(
        scripted.context.browser.new_page(base_url=url, java_script_enabled=False)
    ) as page:
        yield page


def visit(page, run, **view):
    page.goto(link("run", job="job", run=run, **view))


def text(page, selector):
    return " ".join(page.locator(selector).first.inner_text().split())


def params(address):
    return dict(parse_qsl(urlsplit(address).query))


def charted(page):
    source = params(page.locator("[data-measure=memory]").get_attribute("data-source"))
    return source["phase"], source["allocator"]


def test_leak_on_many_workers_is_one_card_with_its_line_and_one_silence(page):
    visit(page, "leak")
    assert page.locator("article").count() == 1
    card = text(page, "article")
    for expected in (
        "memory_growth on worker 0 and 13 more",
        "Reaches its limit",
        "A step +1.0 MiB",
        "Probe.outputs, a list of 300 tensors",
        "train.py:80 in main evaluate(model) probe.py:12 in hook self.outputs.append(out)",
        "10, 11 and 2 more",
    ):
        assert expected in card
    assert charted(page) == ("infer", "host")

    page.get_by_role("link", name="Silence all 14").click()
    page.get_by_role("button", name="Silence", exact=True).click()
    visit(page, "leak", worker="13")
    assert "silenced memory_growth on worker 13" in text(page, "article")
    assert "of 14 silenced" not in text(page, "article")


def test_death_opens_on_its_post_mortem_even_after_the_alert_has_resolved(page, pipeline):
    def check(state):
        visit(page, "death")
        card = text(page, "article")
        assert card.startswith(state)
        for expected in (
            "worker_died on worker 1 and 1 more",
            "Out of memory certain Exit code 134 Signal SIGABRT Last step 19",
            "Last card memory 15.0 GiB 94% of 16.0 GiB",
            " ".join(runs.TRACEBACK.split()),
        ):
            assert expected in card
        assert charted(page) == ("train", "card")

    check("firing")
    with pipeline.store.transaction() as db:
        db.execute("UPDATE alerts SET state = 'resolved' WHERE run = 'death'")
    check("failed")
    visit(page, "death", worker="0")
    assert "Exit code 1 Last step 19" in text(page, "article")


@pytest.mark.parametrize("order", ["012", "021", "210"])
def test_exit_code_and_traceback_outlast_a_restart_under_the_same_name(page, pipeline, order):
    beats = (
        beat(0, 5, "FAILED", error="CUDA out of memory", traceback=runs.TRACEBACK, exit_code=1),
        # The parent's report, and the next process.
        beat(0, 6, "FAILED", exit_code=134),
        beat(10, 11),
    )
    for place in order:
        pipeline.send(seal(pipeline, f"again-{order}", 0, heartbeat=beats[int(place)]))
    visit(page, f"again-{order}")
    card = text(page, "article")
    assert card.startswith("restarted worker_died")
    assert "Exit code 134" in card
    assert " ".join(runs.TRACEBACK.split()) in card


def test_lost_worker_that_is_heard_from_again_has_no_post_mortem(page, pipeline):
    pipeline.send(seal(pipeline, "quiet", 0, heartbeat=beat(-(10**8), 10 - 10**8)))
    with pipeline.store.transaction() as db:
        mark_lost(db, START - timedelta(days=365), None)
    visit(page, "quiet")
    assert text(page, "article").startswith("lost worker_died on worker 0")
    pipeline.send(seal(pipeline, "quiet", 0, heartbeat=beat(-(10**8), 20)))
    visit(page, "quiet")
    assert page.locator("article").count() == 0


def test_slow_rank_opens_on_where_its_time_has_gone_since_it_slowed(page):
    visit(page, "straggler")
    assert "straggler on worker 2" in text(page, "article")
    table = text(page, "article table")
    assert "In its steps Between steps Waiting for ranks In all" in table
    assert "2 45.0 ms 151 ms 5.00 ms 201 ms" in table
    assert "Median of 3 others 45.0 ms 1.00 ms 155 ms 201 ms" in table


def test_attempts_are_listed_and_each_links_to_its_own_steps(page):
    visit(page, "preempted-restart1")
    rows = [" ".join(row.split()) for row in page.locator("#attempts tbody tr").all_inner_texts()]
    assert rows[0].startswith("1. preempted lost 0 to 9 11 seconds")
    assert rows[2].startswith("3. preempted failed ValueError: bad batch 20 to 29")
    assert text(page, "#attempts [aria-current]").startswith("4. preempted-restart1 finished")
    page.locator("#attempts a").nth(1).click()
    assert text(page, "#attempts [aria-current]").startswith("2. preempted ended 5 to 19")
    assert int(params(page.url)["low"]) == START_MS + 101_000


@pytest.mark.parametrize(("run", "workers"), [("uneven", 32), ("long", 40)])
def test_heat_map_puts_the_lasting_slowness_before_every_hiccup(page, run, workers):
    visit(page, run)
    rows = page.locator(".heatmap[data-unit=ms] a")
    assert rows.first.inner_text().split() == [name_host(workers - 1), "1.30×"]  # noqa: RUF001
    assert rows.count() == 32
    assert ("These are 32 of 40 workers" in text(page, "#details")) == (workers == 40)
    shown = set(rows.locator(".name").all_inner_texts())
    for hidden in sorted({name_host(n) for n in range(workers)} - shown)[:1]:
        visit(page, run, worker=hidden)
        assert text(page, ".heatmap [aria-current] .name") == hidden


@pytest.mark.parametrize("width", [1280, 390])
def test_long_worker_names_are_shown_whole(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    visit(page, "uneven")
    names = page.locator(".heatmap .name")
    assert sorted(names.all_inner_texts()) == [name_host(n) for n in range(32)]
    assert names.evaluate_all("all => all.every(name => name.scrollWidth <= name.clientWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize(
    ("view", "ops", "has_tensors"),
    [
        ({}, {"late_op_0", "late_op_1"}, True),
        ({"worker": "0"}, {"late_op_0"}, False),
        ({"worker": "1", "phase": "infer"}, {"served_op_1"}, False),
        ({"worker": "1", "axis": "step", "low": 5, "high": 20.5}, {"early_op_1"}, False),
        ({"low": START_MS + 40_000, "high": START_MS + 55_000}, {"late_op_0", "late_op_1"}, True),
        ({"low": START_MS + 20_000, "high": START_MS + 30_000}, set(), False),
    ],
)
def test_every_table_follows_the_worker_the_phase_and_the_zoom(page, view, ops, has_tensors):
    visit(page, "detailed", **view)
    assert set(re.findall(r"\w+_op_\d", text(page, "#ops"))) == ops
    calls = {name.replace("_op_", "_call_") for name in ops if "served" not in name}
    if "low" not in view:
        # Of ops, a worker's first traced step is left out as warm-up.
        calls |= {name.replace("late", "early") for name in calls}
    assert set(re.findall(r"\w+_call_\d", text(page, "#operations"))) == calls
    assert page.locator("#traces tbody tr").count() == len(calls or ops)
    assert ("log:0" in text(page, "#tensors")) == has_tensors
    assert ("in the zoomed range" in text(page, "#ops h2")) == ("low" in view)
    assert page.locator("#workers tbody tr").count() == (1 if "worker" in view else 2)


def test_form_keeps_the_zoom_for_another_worker_and_drops_it_for_another_axis(page):
    zoom = {"low": str(START_MS + 40_000), "high": str(START_MS + 55_000)}
    visit(page, "detailed", **zoom)
    page.locator("select[name=worker]").select_option("1")
    page.get_by_role("button", name="Show").click()
    assert params(page.url).items() >= (zoom | {"worker": "1"}).items()
    assert "1 finished node-1" in text(page, "#workers")
    assert text(page, "#workers").endswith("300%")
    assert "1 800 ms 100 ms 100 ms" in text(page, "#split")
    page.locator("select[name=axis]").select_option("step")
    page.get_by_role("button", name="Show").click()
    assert params(page.url).items() >= {"worker": "1", "axis": "step"}.items()
    assert "low" not in params(page.url)


def test_tables_and_links_follow_a_zoom_in_the_charts(live):
    visit(live, "detailed", axis="step", low=0, high=40)
    expect(live.locator("#operations")).to_contain_text("early_call_0")
    live.get_by_role("button", name="Later").click()
    expect(live.locator("#operations")).to_contain_text("late_call_0")
    expect(live.locator("#operations")).not_to_contain_text("early_call_0")
    live.locator(".heatmap a").first.click()
    live.wait_for_url(re.compile("worker=0.*low=20&high=60"))


def test_bad_tensors_are_listed_in_order_with_the_line_that_made_them(page):
    visit(page, "detailed")
    first, second = page.locator("#tensors tbody tr").all_inner_texts()
    assert " ".join(first.split()) == "log:0 train.py:2 tf.log(p) 50 1 3 0 2"
    assert second.startswith("loss:0")


def test_list_that_is_cut_short_says_so(page, pipeline):
    [step] = make_loop([0], 0, 900, 100)
    trace = {"step": step, "ops": [op(f"op{n}", n + 1, n + 1) for n in range(9)]}
    timed = [operation(f"call{n}", n + 1, step) for n in range(9)]
    pipeline.send(
        seal(pipeline, "many", 0, TOPIC_STEP_STATS, traces=[trace]),
        seal(pipeline, "many", 0, TOPIC_OPERATIONS, operations=timed),
    )
    visit(page, "many")
    assert text(page, "#details").count("The 8 costliest") == 3
    assert not {"op0", "call0"} & set(text(page, "#details").split())
    visit(page, "detailed")
    assert "The 8 costliest" not in text(page, "#details")


def test_run_opened_before_it_reports_says_so_and_fills_in(live, pipeline):
    live.clock.install()

    def refreshes_to(selector):
        def is_there():
            live.clock.fast_forward(5000)
            return live.locator(selector).count()

        wait_until(is_there)

    visit(live, "detailes")
    expect(live.locator("main")).to_contain_text("Nothing has arrived from this run yet")
    expect(live.locator("main")).to_contain_text("the nearest are 'job/detailed'")
    pipeline.send(seal(pipeline, "detailes", 0, heartbeat=beat(0, 1)))
    refreshes_to("text=This run has not finished a step yet")
    # No rollup has seen these steps, and they are not of the phase that the page began with.
    steps = make_loop(range(5), 1, 900, 100, phase="PHASE_INFER", memory=memory(card=(1, 8)))
    pipeline.send(seal(pipeline, "detailes", 0, steps=steps))
    refreshes_to("[data-measure=memory] .scatterlayer .trace")
    assert charted(live) == ("infer", "card")
    expect(live.locator("main")).not_to_contain_text("has not finished a step")


def test_every_panel_and_chart_is_the_same_once_archived(page, pipeline):
    def read_all():
        found = {}
        for run in ("detailed", "death", "straggler", "preempted", "long", "leak"):
            visit(page, run, worker="1" if run == "detailed" else "")
            found[run] = page.locator("main").inner_html()
            for chart in page.locator(".chart").all() if run == "detailed" else ():
                points = page.request.get(chart.get_attribute("data-source")).json()
                assert points["lines"]
                found[chart.get_attribute("data-measure")] = points
        return found

    before = read_all()
    assert before.keys() >= {"memory", "latency", "gap", "metric", "cpu"}
    Retention(pipeline.store).run(Ages(0, 0), datetime(2100, 1, 1, tzinfo=UTC))
    for table in ("steps", "step_memory", "operations", "debug_tensors", "rollup_latency"):
        assert pipeline.value(f"SELECT count(*) FROM internal.{table}") == 0
    assert read_all() == before
