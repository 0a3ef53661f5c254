"""The Compare, Alerts and SQL pages and the downloads, over HTTP."""

import csv
import html
import io
import re
from contextlib import closing, contextmanager
from datetime import timedelta

import httpx
import pytest

from stepwatch.http.app import listen, local_url, make_app, serving
from stepwatch.queries.guard import Limits
from stepwatch.settings import load
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.web.api.status import Ingest
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.routes import dashboard_routes
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEP_STATS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.history import END, fill_history
from tests.support.pipeline import START_MICROS, Pipeline, make_step

MARKUP = "</textarea><img src=x>\"'"
ADD_ALERTS = """
    INSERT INTO alerts BY NAME
    SELECT $job AS job, 'r' || n AS run, '0' AS worker, 'stalled' AS rule, $state AS state,
           to_timestamp(n) AS pending_at, $summary AS summary
    FROM range($count) AS t(n)"""


@contextmanager
def browse(store):
    pages = Pages(store, Limits(60, 1000), lambda: Ingest({}, 0, None))
    app = make_app(load(), [dashboard_routes(pages)], lambda: None)
    with (
        listen("127.0.0.1:0") as listener,
        serving(app, listener),
        httpx.Client(
            base_url=local_url(listener), follow_redirects=True, trust_env=False, timeout=60
        ) as client,
    ):
        yield client


@pytest.fixture
def web(pipeline):
    with browse(pipeline.store) as client:
        yield client


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    with closing(Pipeline(tmp_path_factory.mktemp("history"))) as pipeline:
        fill_history(pipeline)
        with browse(pipeline.store) as client:
            yield client


def words(response):
    assert "<img src=x>" not in response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def add_alerts(pipeline, job, state="firing", count=1, summary="No step."):
    with pipeline.store.transaction() as db:
        db.execute(ADD_ALERTS, {"job": job, "state": state, "count": count, "summary": summary})


def test_empty_store_says_what_each_page_is_for(web):
    assert "No runs to compare yet" in words(web.get("/compare"))
    assert "No alerts so far" in words(web.get("/alerts"))
    assert "Start from an example" in words(web.get("/sql"))


@pytest.mark.parametrize("chosen", [{"b_job": "resnet", "b_run": "tuesday"}, {"b_job": "resnet"}])
def test_baseline_defaults_to_the_previous_run(history, chosen):
    text = words(history.get("/compare", params=chosen))
    assert "B is slower and uses more memory" in text
    assert "A is resnet monday" in text
    assert "+20.0% 100 ms → 120 ms" in text


@pytest.mark.parametrize(
    ("query", "status", "expected"),
    [
        ("a_run=tuesday&b_run=monday", 200, "B is faster and uses less memory"),
        ("a_run=monday&b_run=monday", 200, "No change beyond noise"),
        ("a_job=ranker&b_job=resnet", 200, "no figure in common"),
        ("b_job=resnet&b_run=<img src=x>", 400, "There is no run '<img src=x>'"),
        ("b_job=absent", 400, "There is no job 'absent'"),
        ("", 200, "latest run with the one before"),
    ],
)
def test_compare_explains_each_choice(history, query, status, expected):
    response = history.get(f"/compare?{query}")
    assert response.status_code == status
    assert expected in words(response)


def test_alert_links_only_to_a_run_that_exists(pipeline, web):
    pipeline.send_steps([make_step()], Origin("real", "r0", "0"))
    add_alerts(pipeline, "real")
    pipeline.put_raw(*[b"\xff"] * 100)
    pipeline.drain()
    pipeline.evaluate()
    page = web.get("/alerts")
    assert "dead_letters stepwatch dead_letters" in words(page)
    assert re.findall(r'href="./run\?(.*?)"', page.text) == ["job=real&amp;run=r0&amp;worker=0"]


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/silence", "run=r", "needs a job"),
        ("/silence", "job=j&length=forever", "how long"),
        ("/silence", "job=" + "j" * 1001, "The job was refused"),
        ("/silence", "job=%ff", "Cannot read the form"),
        ("/sql", "q=" + "x" * 2**20, "at most 1,048,576 bytes"),
        ("/end-silence", "id=absent", "no such silence"),
    ],
    ids=range(6),
)
def test_bad_form_is_refused_in_words(history, path, body, expected):
    response = history.post(path, content=body)
    assert response.status_code == 400
    assert expected in words(response)


def test_query_gets_a_link_unless_it_is_too_long(history):
    short = history.post("/sql", data={"q": "SELECT length('a\r\nb') * 14 AS answer"})
    assert short.url.params["q"] == "SELECT length('a\nb') * 14 AS answer"
    assert "answer 42" in words(short)
    long = {"q": f"SELECT length('{'x' * 100_000}') AS size"}
    assert "size 100000" in words(history.post("/sql", data=long))
    assert history.post("/sql.csv", data=long).content.endswith(b"size\r\n100000\r\n")


def test_table_says_what_it_cut_and_keeps_markup_as_text(history):
    sql = "SELECT '<img src=x>' || repeat('y', 400) AS \"<img src=x>\" FROM range(501)"
    response = history.get("/sql", params={"q": sql})
    assert "The first 500 rows" in words(response)
    assert "Cells are cut at 300 characters" in words(response)
    assert response.text.count("y…") == 500


@pytest.mark.parametrize("path", ["/sql", "/sql.csv"])
@pytest.mark.parametrize(
    ("sql", "expected"),
    [(MARKUP, "Parser Error"), ("DELETE FROM alerts", "the store is read-only")],
)
def test_error_keeps_the_query(history, path, sql, expected):
    response = history.get(path, params={"q": sql})
    assert response.status_code == 400
    assert expected in words(response)
    assert html.unescape(re.search(r"<textarea.*>\n(.*)</textarea>", response.text)[1]) == sql


def test_schema_lists_only_public_tables_with_comments(history):
    response = history.get("/sql")
    names = re.findall(r"<summary><code>(.*?)<", response.text)
    assert names.count("steps") == names.count("alerts") == 1
    assert not {"deaths", "duckdb_tables", "sqlite_master"} & set(names)
    assert "One row per episode of a rule." in words(response)


def test_csv_is_whole_and_holds_no_formula(history):
    sql = """SELECT -range AS "=1+1", '@é' AS text FROM range(40000)"""
    content = history.get("/sql.csv", params={"q": sql}).content
    assert content.startswith(b"\xef\xbb\xbf")
    head, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig")))
    assert head == ["'=1+1", "text"]
    assert rows == [[str(-n), "'@é"] for n in range(40000)]


def test_trace_keeps_nanoseconds_and_parts_overlaps_also_when_archived(pipeline, web):
    def op(node, start, nanos, device="GPU:0", lane="LANE_KERNEL"):
        times = {"start_nanos": START_MICROS * 1000 + start, "duration_nanos": nanos}
        return {"node": node, "device": device, "lane": lane, **times}

    ops = [op("a", 1, 1001), op("b", 500, 1000), op("c", 1002, 7), op("d", 3, 1, lane="LANE_COPY")]
    ops += [op("many", 10 + n, 1, "CPU:0", "LANE_HOST") for n in range(1500)]
    step, origin = make_step(7), Origin('é/"j"', "r", "0")
    payload = Payload(traces=[{"step": step, "ops": ops}])
    pipeline.send(pipeline.sealer.seal(origin, TOPIC_STEP_STATS, payload))
    key = {"job": origin.job, "run": "r", "worker": "0", "step_id": step.id}
    response = web.get("/trace", params=key)
    assert response.headers["Content-Disposition"].endswith('"trace-_j_-r-0-step-7.json"')
    events = response.json()["traceEvents"]
    names = {e.get("tid", e["pid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    slices = [
        (names[e["pid"]], names[e["tid"]], e["name"], e["ts"], e["dur"])
        for e in events
        if e["ph"] == "X"
    ]
    assert {each[:2] for each in slices[:1500]} == {("CPU:0", "host")}
    assert slices[1500:] == [
        ("GPU:0", "kernel", "a", 0, 1.001),
        ("GPU:0", "kernel", "c", 1.001, 0.007),
        ("GPU:0", "kernel (2)", "b", 0.499, 1),
        ("GPU:0", "copy", "d", 0.002, 0.001),
    ]
    assert Retention(pipeline.store).run(Ages(0, 0), END + timedelta(days=3))["profiled_ops"]
    assert web.get("/trace", params=key).content == response.content
    assert "has no trace of that step" in words(web.get("/trace", params=key | {"worker": "1"}))
