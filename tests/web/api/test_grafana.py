"""The Grafana dashboard's queries, as a real Prometheus answers them for a real server.

Grafana is not run. Its variables are filled in here, by the rules in its manual.
"""

import json
import re
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from stepwatch.wire.envelope import Origin, Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import STATUS_RUNNING, Memory, Payload
from tests.support.pipeline import make_step
from tests.support.programs import ROOT, free_port, wait_until
from tests.support.prometheus import Prometheus
from tests.support.site import Site

DASHBOARD = json.loads((ROOT / "deploy" / "grafana" / "stepwatch.json").read_text("utf-8"))
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
MIB = 1 << 20
LEAKY, STEADY = "leaky", "sweep[3] (é)"
STEPS = 200


def envelope(job, step_ms, peak_mib):
    """A step a second until now, on a card of 1,000 MiB."""
    now = time.time_ns() // 1000
    steps = [
        make_step(
            n,
            started_at_micros=now - (STEPS - n) * 10**6,
            duration_nanos=step_ms * 10**6,
            memory=[
                Memory(
                    allocator="cuda:0",
                    peak_bytes=peak_mib(n) * MIB,
                    limit_bytes=1000 * MIB,
                    method="test",
                )
            ],
        )
        for n in range(STEPS)
    ]
    payload = Payload(heartbeat={"at_micros": now, "status": STATUS_RUNNING}, steps=steps)
    return Sealer().seal(Origin(job, "run", "0"), TOPIC_STEPS, payload).SerializeToString()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with closing(Site(tmp_path_factory.mktemp("site"))) as site:
        yield site.start(wait=False)


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    with closing(Prometheus(tmp_path_factory.mktemp("prometheus"), [server])) as prometheus:
        wait_until(server.is_ready)
        server.post("/v1/envelopes", content=envelope(LEAKY, 500, lambda n: 202 + 2 * n))
        server.post("/v1/envelopes", content=envelope(STEADY, 250, lambda n: 100))
        server.settle()
        # A rate needs two scrapes, and a chart's last point may be a second old.
        scraped = "count_over_time(stepwatch_job_memory_time_to_limit_seconds[1m]) >= 3"
        wait_until(lambda: prometheus.ask(scraped))
        yield prometheus


def fill(query, job=None):
    chosen = VARIABLES["job_name"]["allValue"]
    if job:
        chosen = re.sub(r"[$^*{}\[\]+?.()|]", r"\\\\\g<0>", job)
    values = {"scrape_job": "stepwatch", "job_name": chosen, "__rate_interval": "1m"}
    return re.sub(r"\$(\w+)", lambda found: values[found[1]], query)


def run_target(prometheus, target, job=None):
    """Each series' labels, with its latest value."""
    query, now = fill(target["expr"], job), time.time()
    if target["instant"]:
        return [(series["metric"], float(series["value"][1])) for series in prometheus.ask(query)]
    data = prometheus.call("query_range", query=query, start=now - 60, end=now, step=1)
    return [(series["metric"], float(series["values"][-1][1])) for series in data["result"]]


def read_panel(prometheus, title, job=None):
    """The latest values, by their names in the legend."""
    return {
        target.get("legendFormat", "").replace("{{", "{").replace("}}", "}").format(**labels): value
        for target in PANELS[title]["targets"]
        for labels, value in run_target(prometheus, target, job)
    }


def test_variables_list_the_scrape_job_and_the_running_jobs(prometheus):
    found = {}
    for name, variable in VARIABLES.items():
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            found[name] = prometheus.call(f"label/{label}/values", **{"match[]": fill(series)})
    assert found == {"scrape_job": ["stepwatch"], "job_name": [LEAKY, STEADY]}


@pytest.mark.parametrize("title", PANELS)
def test_each_query_returns_series_that_its_legend_tells_apart(prometheus, title):
    panel = PANELS[title]
    answers = [run_target(prometheus, target) for target in panel["targets"]]
    assert answers
    assert all(answers)
    if panel["type"] != "table":
        assert len(read_panel(prometheus, title)) == sum(map(len, answers))


@pytest.mark.parametrize(
    ("title", "unit", "expected"),
    [
        ("Firing alerts", "short", {"": 1}),
        ("Fullest memory", "percentunit", {"": 0.6}),
        ("Stepwatch", "none", {"": 1}),
        ("Jobs not shown", "short", {"": 0}),
        ("Memory as a share of its limit", "percentunit", {LEAKY: 0.6, STEADY: 0.1}),
        ("Peak memory", "bytes", {f"{LEAKY} cuda:0": 600 * MIB, f"{STEADY} cuda:0": 100 * MIB}),
        ("Median step time", "s", {f"{LEAKY} train": 0.5, f"{STEADY} train": 0.25}),
        ("Step time, p95", "s", {f"{LEAKY} train": 0.5, f"{STEADY} train": 0.25}),
        ("Open alerts by rule", "short", {"memory_growth firing": 1}),
        ("Runs by status", "short", {"running": 2, "stopped": 0, "failed": 0, "lost": 0}),
    ],
)
def test_panel_shows_what_the_jobs_sent_in_its_unit(prometheus, title, unit, expected):
    assert read_panel(prometheus, title) == pytest.approx(expected)
    assert PANELS[title]["fieldConfig"]["defaults"]["unit"] == unit


def test_forecast_is_the_time_that_the_leak_needs_to_fill_the_card(prometheus):
    # 400 MiB were left, at 2 MiB a second, and the test has taken some of that time.
    assert 100 < read_panel(prometheus, "Nearest memory limit")[""] <= 205


def test_choosing_a_job_narrows_every_panel_about_jobs(prometheus):
    assert read_panel(prometheus, "Firing alerts", STEADY) == {"": 0}
    for title, panel in PANELS.items():
        for target in panel["targets"]:
            if "stepwatch_job_" in target["expr"]:
                assert run_target(prometheus, target, "absent") == [], title


def test_table_columns_are_named_after_their_queries(prometheus):
    table = PANELS["Running jobs"]
    names = table["transformations"][-1]["options"]["renameByName"]
    row = {
        names[f"Value #{target['refId']}"]: value
        for target in table["targets"]
        for _, value in run_target(prometheus, target, STEADY)
    }
    assert row == pytest.approx({"Firing alerts": 0, "Memory used": 0.1, "Step p95": 0.25})
    styled = {override["matcher"]["options"] for override in table["fieldConfig"]["overrides"]}
    assert styled == set(names.values())


def test_panels_use_the_chosen_data_source_and_do_not_overlap():
    users = [*PANELS.values(), *(t for panel in PANELS.values() for t in panel["targets"])]
    assert {user["datasource"]["uid"] for user in users} == {"${datasource}"}
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    cells = [
        (box["x"] + x, box["y"] + y)
        for box in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(box["w"])
        for y in range(box["h"])
    ]
    assert len(set(cells)) == len(cells)
    assert max(x for x, _ in cells) == 23


def test_a_target_that_does_not_answer_shows_as_down(prometheus, server, tmp_path):
    absent = SimpleNamespace(port=free_port())
    with closing(Prometheus(tmp_path, [server, absent])) as watching:
        wait_until(lambda: len(watching.ask("up")) == 2)
        assert read_panel(watching, "Stepwatch") == {"": 0}
