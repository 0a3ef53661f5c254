"""The fleet's figures, searches and groups, and the page of hosts."""

import html
import json
import re
import tarfile
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from playwright.sync_api import expect

from stepwatch.alerts.silences import Silence, save_silence
from stepwatch.queries.guard import Limits
from stepwatch.reports.hosts import list_hosts
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.web.api.status import Ingest
from stepwatch.web.cookbook import read_cookbook
from stepwatch.web.dashboard import fleet, hosts
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.routes import dashboard_routes
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.store.write_release import RELEASES
from tests.support.browser import open_page
from tests.support.empty_store import ensure_store
from tests.support.fleet_history import GIB, fill_fleet_history, make_loop
from tests.support.pipeline import START_MICROS, Pipeline, make_step

LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
TAGS = {
    "bert/small": {"team": "nlp", "gpus": "8", "dataset": "s3://data/imagenet"},
    "bert/large": {"team": "nlp", "gpus": "80", "dataset": "s3://data/imagenet-21k"},
    "vit/quoted": {"team": "vision & co", "note": 'say "hi" twice', "owner": "o'brien"},
    "vit/lr=0.1": {"team": "vision & co", "gpus": "8", "args": "a=b"},
    "vit/lr=0.15": {},
}


def make_pages(pipeline):
    return Pages(pipeline.store, Limits(60, 100_000), lambda: Ingest({"t": 0}, 0, None))


def get(pipeline, path="/", status=200, **params):
    app = FastAPI()
    app.include_router(dashboard_routes(make_pages(pipeline)))
    answer = TestClient(app).get(path, params=params)
    assert answer.status_code == status, answer.text
    return answer.text


def as_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def read_rows(pipeline, path="/", **params):
    """Each row's cells."""
    rows = get(pipeline, path, **params).partition("<tbody>")[2].split("</tr>")[:-1]
    return [[as_text(cell) for cell in re.findall(r"<td.*?</td>", row, re.S)] for row in rows]


def listed(pipeline, **params):
    return sorted(row[0].split()[1] for row in read_rows(pipeline, **params))


def read_pace(pipeline):
    refresh_rollups(pipeline.store)
    [row] = read_rows(pipeline)
    return row[3], row[4]


def report(pipeline, name, seconds=0, status="RUNNING", steps=(), operations=(), **beat):
    beat |= {"at_micros": START_MICROS + seconds * 10**6, "status": f"STATUS_{status}"}
    payload = Payload(steps=steps, operations=operations, heartbeat=beat)
    return pipeline.sealer.seal(Origin(*name.split("/")), TOPIC_STEPS, payload)


def pass_server_time(pipeline, minutes):
    with pipeline.store.transaction() as db:
        db.execute("DELETE FROM internal.progress")
        db.execute(
            "INSERT INTO internal.progress"
            " SELECT max(stepped_at) + ?, min(stepped_at) FROM internal.workers",
            [timedelta(minutes=minutes)],
        )


def fill_teams(pipeline):
    pipeline.send(
        *(
            report(
                pipeline,
                f"{name}/0",
                status="FAILED" if name == "bert/large" else "RUNNING",
                tags=tags,
                host=f"{name[0]}-node",
            )
            for name, tags in TAGS.items()
        )
    )


@pytest.fixture(scope="module")
def teams(tmp_path_factory):
    with closing(Pipeline(ensure_store(tmp_path_factory.mktemp("teams")))) as pipeline:
        fill_teams(pipeline)
        yield pipeline


@pytest.mark.parametrize(
    ("search", "runs"),
    [
        ("dataset=s3://data/imagenet", ["small"]),
        ("gpus=8", ["lr=0.1", "small"]),
        ("GPUS=8 bert", ["small"]),
        ("pus=8", []),
        ("imagenet", ["large", "small"]),
        ("team=vision & co", ["lr=0.1", "quoted"]),
        ('team="vision & co" gpus=8', ["lr=0.1"]),
        ("'team=vision & co' owner=o'brien", ["quoted"]),
        ('note=say "hi" twice', ["quoted"]),
        ("args=a=b", ["lr=0.1"]),
        ("lr=0.1", ["lr=0.1"]),
        ('"( {0} $now =[\\', []),
    ],
)
def test_search_matches_a_whole_tag(teams, search, runs):
    assert listed(teams, q=search) == runs


def test_rows_show_their_tags_and_filters_combine(teams):
    [row] = read_rows(teams, tag=["team=nlp", "gpus=8"])
    assert row[0] == "bert small dataset=s3://data/imagenet gpus=8 team=nlp"
    assert listed(teams, without="gpus", host="v-node") == ["lr=0.15", "quoted"]
    assert "No run matches" in get(teams, host="node")
    assert "write KEY=VALUE" in get(teams, status=400, tag="team")
    assert "at most 40 words" in get(teams, status=400, q="a " * 41)


def test_groups_count_the_runs_that_pass_the_filters(teams):
    assert (
        "team=nlp 2 runs 1 running 1 in trouble team=vision & co 2 runs 2 running 0 in trouble"
        " No team 1 run 1 running 0 in trouble"
    ) in as_text(get(teams, group="team"))
    assert "team=nlp 1 run 1 running 0 in" in as_text(get(teams, group="team", tag="gpus=8"))


def test_page_past_the_end_is_the_last_and_keeps_its_filters(teams, monkeypatch):
    monkeypatch.setattr(fleet, "PAGE_RUNS", 1)
    page = get(teams, page=3, tag="team=nlp")
    assert "2 to 2 of 2" in page
    assert 'href="./?page=1&amp;tag=team%3Dnlp"' in page
    monkeypatch.setattr(hosts, "PAGE_HOSTS", 1)
    assert "2 to 2 of 2" in get(teams, "/hosts", page=9)
    assert [row[0] for row in read_rows(teams, "/hosts", page=9)] == ["v-node"]


def test_rate_falls_to_zero_by_the_servers_clock_when_steps_stop(pipeline):
    pipeline.serve(report(pipeline, "job/run/0", 400, steps=make_loop(range(2000), 0, 190, 10)))
    assert read_pace(pipeline) == ("5", "190 ms")
    pass_server_time(pipeline, 2.5)
    assert float(read_pace(pipeline)[0]) == pytest.approx(2.5, abs=0.3)
    pass_server_time(pipeline, 10)
    assert read_pace(pipeline) == ("0", "\N{EN DASH}")
    pipeline.serve(report(pipeline, "job/run/0", 1000, "FINISHED"))
    assert read_pace(pipeline) == ("5", "190 ms")


@pytest.mark.parametrize(("count", "has_gaps"), [(1, True), (3, True), (3, False), (20, False)])
def test_steps_of_seven_minutes_have_their_true_rate(pipeline, count, has_gaps):
    steps = make_loop(range(count), 10, 420_000, 0)
    for step in [] if has_gaps else steps:
        step.ClearField("gap_nanos")
    pipeline.serve(report(pipeline, "job/run/0", 10 + 420 * count, steps=steps))
    pass_server_time(pipeline, 6.9)
    assert float(read_pace(pipeline)[0]) == pytest.approx(1 / 420, rel=0.01)
    pass_server_time(pipeline, 30)
    assert read_pace(pipeline)[0] == "0"


def test_late_steps_correct_the_pace_of_a_run_that_has_ended(pipeline):
    steps = [make_step(n, n, duration_nanos=10**9) for n in range(600)]
    pipeline.send_steps(steps[:360] + steps[420:])
    assert read_pace(pipeline)[0] == "0.8"
    pipeline.send_steps(steps[360:420])
    assert read_pace(pipeline)[0] == "1"


def test_memory_is_the_highest_peak_of_the_whole_run(pipeline):
    pipeline.send_steps([make_step(n, n, (12 if n == 50 else 4) * GIB) for n in range(500)])
    refresh_rollups(pipeline.store)
    assert re.fullmatch(r"12(\.0+)? GiB host", read_rows(pipeline)[0][6])


def make_calls(count):
    """Two requests a second, of 1 to 100 ms, each with three nested operations."""
    calls = []
    for n in range(count):
        start, ms = START_MICROS + n * 500_000, 1 + n % 100
        times = {"started_at_micros": start, "ended_at_micros": start + ms * 1000}
        for name, parent in (("predict", ""), *[("lookup", "predict")] * 3):
            call = {"id": len(calls) + 1, "name": name, "parent": parent}
            calls.append(call | times | {"duration_ms": 0.1 if parent else ms})
    return calls


def test_service_with_only_operations_has_a_rate_and_a_p95(pipeline):
    pipeline.send(report(pipeline, "api/live/0", 600, operations=make_calls(1200)))
    rate, p95 = read_pace(pipeline)
    assert (rate, float(p95.removesuffix(" ms"))) == ("2 calls of predict", 95)
    pipeline.send(report(pipeline, "api/live/0", 1200))
    assert read_pace(pipeline)[0] == "0 calls of predict"


def test_silenced_alerts_are_marked(pipeline):
    pipeline.send(*(report(pipeline, f"job/run/{n}", host="node") for n in range(14)))
    with pipeline.store.transaction() as db:
        db.execute(
            """INSERT INTO alerts BY NAME SELECT job, run, worker, 'memory_growth' AS rule,
               'firing' AS state, now() AS pending_at, '' AS summary FROM workers"""
        )
    for worker, hours, expected in (
        ("*", -1, "memory_growth"),
        ("3", 1, "memory_growth, 1 of 14 silenced"),
        ("*", 1, "memory_growth, silenced"),
    ):
        ends_at = datetime.now(UTC) + timedelta(hours=hours)
        save_silence(pipeline.store, Silence(job="job", worker=worker, ends_at=ends_at))
        assert read_rows(pipeline)[0][1] == f"running {expected}"
    assert read_rows(pipeline, "/hosts")[0][:6] == (
        ["node", "Nothing to compare", "0", "14", "14 14 running", "1"]
    )


def test_slow_host_is_the_cookbooks_even_once_archived(pipeline):
    fill_fleet_history(pipeline)
    [recipe] = (recipe for recipe in read_cookbook() if recipe.name == "slow_hosts")
    [expected] = pipeline.rows(recipe.sql)
    Retention(pipeline.store).run(Ages(0, 0), datetime(2100, 1, 1, tzinfo=UTC))
    (worst, *others), total = list_hosts(make_pages(pipeline).query, "", LONG_AGO, 1, 50)
    assert {name: getattr(worst, name) for name in expected} == pytest.approx(expected, abs=0.1)
    assert (total, [host.slow_runs for host in others]) == (4, [0, 0, 0])
    row = read_rows(pipeline, "/hosts", days=0)[0]
    assert row[:2] == ["node-2", "50% slower in 3 of 4 runs, across 3 jobs"]
    assert sorted(row[6].split()[:6:2]) == ["bert", "tune", "vit"]
    assert [row[0] for row in read_rows(pipeline, "/hosts", days=0, q="NODE -3")] == ["node-3"]


def test_checkpoints_of_one_rank_do_not_make_its_host_slow(pipeline):
    saver = make_loop(range(100), 0, 100, 10, 20, pauses={50: 9010})
    waiter = make_loop(range(100), 0, 100, 10, 20)
    waiter[50].duration_nanos += 9 * 10**9
    waiter[50].sync_wait_nanos += 9 * 10**9
    pipeline.send(
        report(pipeline, "job/run/0", 30, steps=saver, host="a"),
        report(pipeline, "job/run/1", 30, steps=waiter, host="b"),
    )
    refresh_rollups(pipeline.store)
    assert [row[1] for row in read_rows(pipeline, "/hosts")] == ["No slower in 1 run"] * 2


def test_death_counts_for_its_host_after_a_restart_elsewhere(pipeline):
    assert "No worker has reported its host" in get(pipeline, "/hosts")
    for seconds, status, host in ((10, "FAILED", "bad"), (60, "RUNNING", "another")):
        began = {"started_at_micros": START_MICROS + (seconds - 5) * 10**6, "host": host}
        pipeline.send(*(report(pipeline, f"{j}/r/0", seconds, status, **began) for j in "xy"))
    rows = read_rows(pipeline, "/hosts", days=0)
    assert [(row[0], row[2]) for row in rows] == [("bad", "2 in 2 jobs"), ("another", "0")]
    assert listed(pipeline, host="bad") == ["r", "r"]


def test_hosts_that_are_gone_leave_the_period(pipeline):
    seconds = round(datetime.now(UTC).timestamp() - START_MICROS / 1e6) - 10 * 86_400
    pipeline.send(report(pipeline, "job/run/0", seconds, "FAILED", host="old"))
    assert "No host matches in this period" in get(pipeline, "/hosts")
    assert read_rows(pipeline, "/hosts", days=30)[0][0] == "old"


@pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda path: path.name)
def test_released_store_gains_the_summaries_and_keeps_its_rollups(tmp_path, release):
    with tarfile.open(release) as tar:
        tar.extractall(tmp_path, filter="data")
    with closing(Pipeline(tmp_path / "data")) as pipeline:
        tables = [f"FROM rollup_{name} ORDER BY ALL" for name in ("latency", "operations")]
        before = [pipeline.rows(table) for table in tables]
        refresh_rollups(pipeline.store)
        for table, rows in zip(tables, before, strict=True):
            after = pipeline.rows(table)
            assert [row for row in rows if row not in after] == []
        workers = "SELECT DISTINCT job, run, worker FROM internal.{} ORDER BY ALL"
        trained = pipeline.tuples(workers.format("rollup_latency WHERE phase = 'train'"))
        assert trained
        assert pipeline.tuples(workers.format("worker_paces")) == trained


def test_walk_from_a_team_to_a_tag_and_from_a_host_to_its_runs(site):
    with closing(Pipeline(site.data, site.transport)) as pipeline:
        fill_teams(pipeline)
    server = site.start("consumer")
    command = ("runs", "--tag", "gpus=8", "--host", "v-node", "--format", "json")
    found = site.run(*command, "--url", server.url).stdout
    assert [run["run"] for run in json.loads(found)] == ["lr=0.1"]
    with open_page(viewport={"width": 390, "height": 800}) as page:
        rows = page.locator("tbody tr")
        page.goto(server.url)
        with page.expect_navigation():
            page.get_by_label("Group by").select_option("team")
        page.get_by_role("heading", name="team=vision & co").get_by_role("link").click()
        expect(rows).to_have_count(2)
        rows.get_by_role("link", name="gpus=8").click()
        expect(rows).to_have_count(1)
        page.get_by_role("searchbox").fill("vit")
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect(rows).to_contain_text(["lr=0.1"])
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.get_by_role("link", name="Remove the filter gpus=8").click()
        expect(rows).to_have_count(2)
        expect(page.get_by_label("Group by")).to_have_value("team")

        page.get_by_role("link", name="Hosts", exact=True).click()
        expect(rows.first).to_contain_text("b-node")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.get_by_role("link", name="v-node").click()
        expect(rows).to_have_count(3)
