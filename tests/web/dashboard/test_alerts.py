"""The Alerts page and the form for a silence, over HTTP and in Chromium."""

import html
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from playwright.sync_api import expect

from stepwatch.alerts.silences import IN_FORCE, Scope, Silence, save_silence, unsilenced_workers
from stepwatch.http.app import listen, local_url, make_app, serving
from stepwatch.queries.guard import Limits
from stepwatch.settings import load
from stepwatch.web.api.status import Ingest
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.routes import dashboard_routes
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import STATUS_RUNNING, Payload
from tests.support.browser import open_page
from tests.support.empty_store import ensure_store
from tests.support.pipeline import START_MICROS, Pipeline, make_step

MARKUP = "</textarea><img src=x>\"'"
LEAKY = "leaky-resnet"
ADD_ALERTS = """
    INSERT INTO alerts BY NAME
    SELECT $job AS job, 'r' || n AS run, w::VARCHAR AS worker, $rule AS rule, $state AS state,
           to_timestamp(n) AS pending_at, $summary AS summary
    FROM range($runs) AS t(n), range($workers) AS u(w)"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = ensure_store(tmp_path_factory.mktemp("alerts") / "data")
    with closing(Pipeline(folder)) as pipeline:
        heartbeat = {"at_micros": START_MICROS, "status": STATUS_RUNNING}
        for job, tags in [(LEAKY, {"gpus": "8"}), ("bert", {"gpus": "80"})]:
            payload = Payload(steps=[make_step()], heartbeat=heartbeat | {"tags": tags})
            pipeline.send(pipeline.sealer.seal(Origin(job, "r0", "0"), TOPIC_STEPS, payload))
        yield pipeline


@pytest.fixture(autouse=True)
def leak(fleet):
    """Each test starts with a leak on 14 workers, a stall in another job, and no silence."""
    with fleet.store.transaction() as db:
        db.execute("DELETE FROM alerts; DELETE FROM silences")
    add_alerts(fleet, LEAKY, rule="memory_growth", workers=14)
    add_alerts(fleet, "bert")


@pytest.fixture(scope="module")
def url(fleet):
    pages = Pages(fleet.store, Limits(60, 1000), lambda: Ingest({}, 0, None))
    app = make_app(load(), [dashboard_routes(pages)], lambda: None)
    with listen("127.0.0.1:0") as listener, serving(app, listener):
        yield local_url(listener)


@pytest.fixture(scope="module")
def web(url):
    with httpx.Client(base_url=url, follow_redirects=True, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def page(url):
    with open_page(base_url=url) as page:
        yield page


def add_alerts(fleet, job, **changes):
    usual = {"rule": "stalled", "state": "firing", "runs": 1, "workers": 1, "summary": "Trouble."}
    with fleet.store.transaction() as db:
        db.execute(ADD_ALERTS, usual | changes | {"job": job})


def words(response):
    assert "<img src=x>" not in response.text
    text = re.sub(r"</?(b|time)\b[^>]*>", "", response.text)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", text)).split())


def in_force(fleet):
    return [Scope(**row) for row in fleet.rows(IN_FORCE, now=datetime.now(UTC))]


def press_silence(page):
    page.get_by_role("button", name="Silence", exact=True).click()
    page.wait_for_url(re.compile("/alerts"))


def test_alerts_are_paged_with_open_ones_first_and_a_page_past_the_end_is_the_last(fleet, web):
    add_alerts(fleet, "old", state="resolved", runs=30)
    add_alerts(fleet, MARKUP, summary=MARKUP)
    pages = [web.get("/alerts", params={"page": page}) for page in (1, 2, 3)]
    assert [page.text.count("<article") for page in pages] == [25, 21, 21]
    assert words(pages[0]).index(MARKUP) < words(pages[0]).index("old r29")
    assert "26 to 46 of 46" in words(pages[2])
    assert "26 to 30 of 30" in words(web.get("/alerts?q=old&page=9"))
    assert "./alerts?page=2&amp;q=old" in web.get("/alerts?q=old").text


@pytest.mark.parametrize(
    ("filters", "count"),
    [
        ({"q": "leak"}, 15),
        ({"q": " RESNET  growth "}, 14),
        ({"q": "leak stalled"}, 1),
        ({"q": "gpus=8"}, 14),
        ({"q": "gpus=80"}, 1),
        ({"q": "{x} %"}, 0),
        ({"q": "leak", "rule": "stalled"}, 1),
        ({"q": "leak", "state": "resolved"}, 0),
        ({"job": "leak"}, 1),
        ({"job": LEAKY, "run": "r0"}, 14),
    ],
)
def test_search_takes_words_and_tags_and_a_link_takes_exact_names(fleet, web, filters, count):
    add_alerts(fleet, "leak")
    found = web.get("/alerts", params=filters)
    assert found.text.count("<article") == count
    assert ("No alert matches" in found.text) == (count == 0)


def test_leak_on_14_workers_is_silenced_whole_and_marked_in_the_fleet(fleet, page):
    page.goto("/alerts")
    page.get_by_role("link", name="Silence all 14 workers").first.click()
    expect(page.locator("#preview")).to_contain_text("It covers 14 open alerts in 1 run now")
    press_silence(page)
    expect(page.locator("article", has_text="silenced")).to_have_count(14)
    expect(page.locator("#silences")).to_contain_text("Covers 14 open alerts in 1 run")
    page.goto("/")
    expect(page.locator("tr", has_text=LEAKY)).to_contain_text("memory_growth, silenced")
    expect(page.locator("tr", has_text="bert")).not_to_contain_text("silenced")


def test_one_worker_can_be_silenced_alone(fleet, page):
    page.goto("/alerts")
    page.locator("article", has_text="worker 13").get_by_text("Only this worker").click()
    press_silence(page)
    assert in_force(fleet) == [Scope(LEAKY, "r0", "memory_growth", "13")]
    expect(page.locator("article", has_text="silenced")).to_have_count(1)


def test_filter_is_kept_after_saving_cancelling_and_ending(page, url):
    page.goto("/alerts?state=firing")
    page.get_by_role("searchbox").fill("leak")
    page.get_by_role("searchbox").press("Enter")
    expect(page.locator("article")).to_have_count(14)
    filtered = f"{url}/alerts?q=leak&state=firing"
    page.get_by_role("link", name="New silence").click()
    page.get_by_role("link", name="Cancel").click()
    expect(page).to_have_url(filtered)
    page.get_by_role("link", name="Silence all").first.click()
    press_silence(page)
    expect(page).to_have_url(filtered)
    page.get_by_role("button", name="End").click()
    expect(page.get_by_text("Silences in force")).to_have_count(0)
    expect(page).to_have_url(filtered)


def test_double_click_then_end_leaves_no_silence(fleet, page):
    page.goto("/silence?job=bert")
    # A browser may drop the first of two quick submissions, so the first is sent beside it.
    page.request.post("/silence", form={"job": "bert", "length": "2h"})
    page.get_by_role("button", name="Silence", exact=True).dblclick()
    page.get_by_role("button", name="End").click()
    expect(page.get_by_text("Silences in force")).to_have_count(0)
    assert in_force(fleet) == []


def test_forms_sent_many_times_at_once_act_once(fleet, web):
    def send(path, **form):
        with ThreadPoolExecutor(6) as pool:
            return set(pool.map(lambda _: web.post(path, data=form).status_code, range(6)))

    assert send("/silence", job="bert") == {200}
    assert send("/end-silence", id=fleet.value("SELECT id FROM silences")) == {200}
    assert in_force(fleet) == []


def test_form_says_what_it_will_do_as_it_is_typed(fleet, page):
    page.goto("/silence")
    preview = page.locator("#preview")
    page.get_by_label("Job").fill("bret")
    expect(preview).to_contain_text("No job so far is named 'bret'")
    page.get_by_label("Job").fill("*")
    expect(preview).to_contain_text("15 open alerts in 2 runs")
    page.get_by_label("Rule").fill("memory-growth")
    expect(preview).to_contain_text("14 open alerts in 1 run")
    page.get_by_label("For", exact=True).fill("1 hour")
    press_silence(page)
    assert in_force(fleet) == [Scope("*", "*", "memory_growth", "*")]
    assert fleet.value("SELECT ends_at - created_at = INTERVAL 1 HOUR FROM silences")


def test_form_previews_and_saves_without_javascript(fleet, page, url):
    with closing(page.context.browser.new_page(base_url=url, java_script_enabled=False)) as plain:
        plain.goto("/silence")
        plain.get_by_label("Job").fill("leaky-*")
        plain.get_by_role("button", name="Preview").click()
        plain.wait_for_url(re.compile("job=leaky"))
        assert "14 open alerts" in plain.locator("#preview").inner_text()
        assert in_force(fleet) == []
        press_silence(plain)
    assert in_force(fleet) == [Scope("leaky-*", "*", "*", "*")]


@pytest.mark.parametrize(
    ("form", "covered"),
    [
        ({"job": "*"}, "15 open alerts in 2 runs"),
        ({"job": f"{LEAKY} ", "run": " r0", "worker": "3\t"}, "1 open alert in 1 run"),
        ({"job": LEAKY, "run": " ", "rule": "Memory Growth "}, "14 open alerts in 1 run"),
        ({"job": "*", "rule": "memory-*", "worker": "1?"}, "4 open alerts in 1 run"),
        ({"job": "bert", "rule": "straggler"}, "no open alert"),
    ],
)
def test_form_and_list_give_the_same_count(web, form, covered):
    assert f"It covers {covered} now" in words(web.get("/silence", params=form))
    saved = web.post("/silence", data=form)
    assert f"Covers {covered} ·" in words(saved)
    assert saved.text.count(">silenced<") == int(covered.split()[0].replace("no", "0"))


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ({"job": "brt*"}, "No job so far matches 'brt*'"),
        ({"job": "bert", "run": "r9"}, "No run of that job so far is named 'r9'"),
        ({"job": "bert", "worker": "13"}, "No worker of that run so far is named '13'"),
    ],
)
def test_form_names_the_field_that_matches_nothing(web, form, expected):
    assert expected in words(web.get("/silence", params=form))


def test_unknown_rule_is_refused_unless_it_is_said_to_be_new(fleet, web):
    refused = web.post("/silence", data={"job": "bert", "rule": "leak", "reason": "mine"})
    assert (refused.status_code, in_force(fleet)) == (400, [])
    assert "No known rule is named 'leak'. The rules are dead_letters," in words(refused)
    assert 'value="mine"' in refused.text
    saved = web.post("/silence", data={"job": "bert", "rule": "leak", "new_rule": "leak"})
    assert in_force(fleet) == [Scope("bert", "*", "leak", "*")]
    assert "No known rule is named 'leak'" in words(saved)


def test_stored_silence_that_covers_nothing_says_why(fleet, web):
    save_silence(fleet.store, Silence(job="bert ", ends_at=datetime.now(UTC) + timedelta(hours=1)))
    assert "Covers no open alert" in words(web.get("/alerts"))
    assert "No job so far is named &#39;bert &#39;" in web.get("/alerts").text


def test_same_scope_again_changes_the_length_and_says_so_first(fleet, web):
    web.post("/silence", data={"job": "bert", "length": "8h", "reason": "known"})
    assert "replaces the same silence that ends in 8 hours" in words(web.get("/silence?job=bert"))
    web.post("/silence", data={"job": "bert", "length": "3 days"})
    [row] = fleet.rows("FROM silences")
    assert (row["ends_at"] - row["created_at"], row["reason"]) == (timedelta(days=3), "known")


def test_link_from_an_odd_name_covers_only_that_name_until_it_is_ended(fleet, web):
    jobs = ["sweep[3]", "sweep3", "*", "a?", "ab", "ab ", MARKUP]
    for job in jobs:
        add_alerts(fleet, job)

    def silenced():
        scopes = in_force(fleet)
        return [job for job in jobs if not unsilenced_workers(scopes, job, "r0", "stalled", ["0"])]

    for job in ("sweep[3]", "*", "a?", "ab ", MARKUP):
        form = web.get("/silence", params={"job": job, "rule": "stalled"})
        fields = re.findall(r'<input name="(\w+)" value="(.*?)"', form.text)
        saved = web.post("/silence", data={name: html.unescape(text) for name, text in fields})
        assert silenced() == [job]
        assert f"job {job.strip()} · any run" in words(saved)
        [name] = re.findall(r'name="id" value="(.*?)"', saved.text)
        web.post("/end-silence", data={"id": name})
        assert silenced() == []


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ({"job": "  "}, "needs a job"),
        ({"job": "bert", "length": "0m"}, "'0m' is not a length of time"),
        ({"job": "bert", "length": "1 month"}, "such as 30m, 2h or 1d"),
    ],
)
def test_refused_form_says_why_and_saves_nothing(fleet, web, form, expected):
    refused = web.post("/silence", data=form)
    assert (refused.status_code, in_force(fleet)) == (400, [])
    assert expected in words(refused)
