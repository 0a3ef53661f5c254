"""Real Chromium on real servers. Any console error fails a test."""

import math
import re
import subprocess
from contextlib import closing

from playwright.sync_api import expect

from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_DEBUG_EVENTS, TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.browser import open_page
from tests.support.history import make_debug
from tests.support.pipeline import Pipeline, make_log, make_step
from tests.support.site import COMMAND

MARKUP = "<img src=x onerror=alert(1)><a href='/x'>\"&amp;</a>{{7*7}}/?#"
DRAWN = "[data-measure=latency] .scatterlayer .trace"

expect.set_options(timeout=90_000)


def test_walk_from_the_demo_fleet_to_the_cause_then_query_and_silence(site):
    command = [*COMMAND, "demo", "--http", "127.0.0.1:0", "--seconds", "200"]
    with subprocess.Popen(command, env=site.env, stdout=subprocess.PIPE, text=True) as demo:
        try:
            with open_page() as page:
                walk(page, re.search(r"http://[\d.:]+\d", demo.stdout.readline())[0])
        finally:
            demo.terminate()
            demo.stdout.read()


def walk(page, url):
    page.goto(url)
    # Nothing reloads it: the page has to find the run, and then its alert, by itself.
    first = page.locator("tbody tr").first
    expect(first).to_contain_text("memory_growth")
    first.get_by_role("link").click()
    alert = page.locator("article").first
    expect(alert).to_contain_text("memory_growth on worker 2")
    expect(alert).to_contain_text("network.activations.append(hidden)")
    expect(page.locator("[data-measure=memory]")).to_contain_text("growth from step")
    run_url = page.url

    # This chart is the last to appear, and a live page loads again when it gains one.
    page.wait_for_selector("[data-measure=cpu] .scatterlayer .trace", state="attached")
    page.locator("[data-measure=latency]").scroll_into_view_if_needed()
    box = page.locator("[data-measure=latency] .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 20, steps=5)
    with page.expect_response(re.compile(r"measure=memory.*&low=")) as zoomed:
        page.mouse.up()
    assert zoomed.value.json()["lines"]
    assert "low=" in page.url

    page.get_by_role("link", name="SQL").click()
    page.locator("textarea").fill("SELECT DISTINCT 'w' || worker AS who FROM alerts")
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.get_by_role("cell", name="w2", exact=True)).to_be_visible()

    page.goto(run_url)
    alert.get_by_role("link", name="Silence").press("Enter")
    page.get_by_role("button", name="Silence", exact=True).press("Enter")
    page.wait_for_url(re.compile("/alerts"))
    page.goto(run_url)
    expect(alert).to_contain_text("silenced")


def test_markup_in_names_and_source_stays_text_on_a_narrow_screen(site):
    memory = {"allocator": MARKUP, "limit_bytes": 2000 << 20}
    with closing(Pipeline(site.data, site.transport)) as pipeline:
        for run, worker in ((MARKUP, MARKUP), (MARKUP, "1"), ("earlier", "0")):
            origin = Origin(MARKUP, run, worker)
            peaks = [{**memory, "peak_bytes": (1000 + n) << 20} for n in range(400)]
            steps = [make_step(n, n, memory=[m], duration_nanos=9) for n, m in enumerate(peaks)]
            beat = {"at_micros": steps[-1].started_at_micros, "status": "STATUS_FAILED"}
            beat |= {"tags": {MARKUP: MARKUP}, "error": MARKUP}
            beat |= dict.fromkeys(("host", "command", "git_commit", "gpu_model"), MARKUP)
            logs = [make_log(step, loss=1, **{MARKUP: math.nan}) for step in steps]
            node = {"node_name": MARKUP, "all_start_micros": 1, "all_end_rel_micros": 5}
            debug = make_debug(steps[50:53], code=MARKUP)
            pipeline.send(
                pipeline.sealer.seal(
                    origin, TOPIC_STEPS, Payload(steps=steps, heartbeat=beat, logs=logs)
                ),
                pipeline.sealer.seal(origin, TOPIC_DEBUG_EVENTS, Payload(debug=debug)),
            )
            stats = StepStats(dev_stats=[{"device": MARKUP, "node_stats": [node]}])
            pipeline.send_trace(stats, steps[5], origin=origin)
    server = site.start("consumer")
    server.settle()

    def check(page):
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img, main a[href='/x']").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 375

    with open_page(viewport={"width": 375, "height": 700}, color_scheme="dark") as page:
        page.goto(server.url)
        check(page)
        page.get_by_role("link", name=f"{MARKUP} {MARKUP}").click()
        page.wait_for_selector(DRAWN, state="attached")
        check(page)
        expect(page.locator("[data-measure=memory] .legend")).to_contain_text(MARKUP)
        expect(page.get_by_role("row", name="log:0")).to_contain_text(MARKUP)
        with page.expect_navigation():
            page.locator("select[name=metric]").select_option(MARKUP)
        expect(page.locator("[data-measure=metric] .legend")).to_contain_text("NaN or infinite")
        check(page)
        run_url = page.url
        for name in ("Compare", "Alert history", "Silence"):
            page.goto(run_url)
            page.locator("main").get_by_role("link", name=name).first.click()
            page.wait_for_url(lambda url: url != run_url)
            assert page.locator("main img, main a[href='/x']").count() == 0
        page.goto(f"{server.url}/sql?q=FROM+runs")
        check(page)
