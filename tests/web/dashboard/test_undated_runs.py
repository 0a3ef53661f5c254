import re
from contextlib import closing

import pytest

from tests.support.browser import open_page
from tests.support.logs import make_log, send_log
from tests.support.pipeline import Pipeline

DRAWN = "[data-measure=memory] .scatterlayer .trace"
INVENTED = re.compile(r"2000-0|Jan 1, 2000|years ago")


@pytest.mark.long
def test_logs_with_no_steps_or_dates_are_charted_by_what_they_have(site):
    leak = range(1000, 3000, 2)
    with closing(Pipeline(site.data)) as pipeline:
        for clock in ("elapsed", "none"):
            send_log(pipeline, make_log(leak, clock, apart=30, limit_mib=4000, run=clock))
        send_log(pipeline, make_log(leak, "dated", run="past"))
    server = site.start()
    server.settle()
    with open_page() as page:
        for run, label, last in (
            ("elapsed", "time since the start", 8.325),
            ("none", "reading", 999),
        ):
            page.goto(f"{server.url}/run?job=job&run={run}")
            page.wait_for_selector(DRAWN, state="attached")
            assert page.locator("select[name=axis] option").all_inner_texts() == [label]
            drawn = page.locator("[data-measure=memory]").evaluate("chart => chart.data[0].x")
            assert (drawn[0], drawn[-1]) == (0, last)
            assert not INVENTED.search(page.inner_text("body"))
            with page.expect_response("**/chart?*low=*") as zoomed:
                page.get_by_label("Zoom in").click()
            assert 450 < len(zoomed.value.json()["lines"][0]["x"]) < 650
        for path in ("/", "/alerts", "/compare?b_job=job&b_run=none", "/compare"):
            page.goto(server.url + path)
            assert not INVENTED.search(page.locator("main").text_content()), path
    listed = site.run("runs").stdout
    assert not INVENTED.search(listed)
    assert re.findall(r"(?m)^job +(\w+) +finished", listed) == ["none", "elapsed", "past"]
