import json
import re
import subprocess
import time
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from stepwatch.errors import UnavailableError
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.server.schedule import Schedule
from stepwatch.settings import load
from stepwatch.web.api.metrics import METRICS, StatusCollector
from stepwatch.web.api.status import Ingest, Running, Task, collect_status, find_problems
from stepwatch.wire.envelope import Origin, Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import STATUS_FINISHED, STATUS_RUNNING, Memory, Payload
from tests.support.pipeline import make_step
from tests.support.programs import ROOT, need, request, wait_until
from tests.support.prometheus import DEPLOY, Prometheus
from tests.support.receivers import Webhook

ODD = 'a "b" \\n \\\nc é'


def envelope(job, status=STATUS_RUNNING, peak=600, drops=0):
    now = time.time_ns() // 1000
    memory = [Memory(allocator="host", peak_bytes=peak, limit_bytes=1000, method="test")]
    steps = [
        make_step(
            n, started_at_micros=now - (20 - n) * 10**6, duration_nanos=250 * 10**6, memory=memory
        )
        for n in range(20)
    ]
    payload = Payload(heartbeat={"at_micros": now, "status": status}, steps=steps)
    if drops:
        payload.drops.add(at_micros=now, reason="any text", count=drops)
    return Sealer().seal(Origin(job, "run", "0"), TOPIC_STEPS, payload)


def parse(text):
    families = text_string_to_metric_families(text)
    return {
        (sample.name.removeprefix("stepwatch_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def look(pipeline, most_jobs=10, later=timedelta(0)):
    now = datetime.now(UTC) + later
    running = Running(now, Ingest({"steps": 7}, 1, None), [])
    status = collect_status(pipeline.store, running, most_jobs, now)
    text = generate_latest(StatusCollector(lambda: status)).decode()
    return parse(text), list(find_problems(status))


def check(*command, text=None):
    done = subprocess.run(
        [need(command[0]), *command[1:]], cwd=DEPLOY, input=text, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def get(url, **params):
    return request("GET", url, params=params)


def test_running_job_is_described_until_it_ends_or_its_windows_are_old(pipeline):
    pipeline.send(envelope("a"))
    refresh_rollups(pipeline.store)
    found, problems = look(pipeline)
    assert problems == []
    assert found["job_memory_peak_bytes", "host", "a"] == 600
    assert found["job_memory_limit_ratio", "host", "a"] == 0.6
    assert found["job_step_p95_seconds", "a", "train"] == 0.25
    assert ("job_memory_time_to_limit_seconds", "a") not in found
    old, _ = look(pipeline, later=timedelta(minutes=10))
    assert [key for key in old if "a" in key] == [("job_firing_alerts", "a")]
    pipeline.send(envelope("a", STATUS_FINISHED))
    ended, _ = look(pipeline)
    assert [key for key in ended if "a" in key] == []
    assert (ended["runs", "running"], ended["runs", "finished"]) == (0, 1)


def test_troubled_jobs_are_kept_when_there_are_too_many(pipeline):
    pipeline.send(*map(envelope, "abcd"))
    with pipeline.store.cursor() as db:
        db.execute("""
            INSERT INTO alerts (job, run, rule, state, pending_at, limit_at, summary) VALUES
                ('c', 'run', 'stalled', 'firing', now(), NULL, ''),
                ('d', 'run', 'memory_growth', 'firing', now(), now() + INTERVAL 1 HOUR, '')""")
    found, problems = look(pipeline, most_jobs=2)
    assert [key[1] for key in found if key[0] == "job_firing_alerts"] == ["d", "c"]
    assert found[("jobs_left_out",)] == 2
    assert found["job_memory_time_to_limit_seconds", "d"] == pytest.approx(3600, abs=120)
    assert (found["alerts", "stalled", "firing"], problems) == (1, [])
    assert look(pipeline, most_jobs=0)[0][("jobs_left_out",)] == 4


def test_dead_letters_and_drops_are_problems_while_recent(pipeline):
    pipeline.put_raw(b"\xff")
    pipeline.send(envelope("a", drops=5))
    found, problems = look(pipeline)
    assert (found[("recent_dead_letters",)], found[("recent_drops",)], len(problems)) == (1, 5, 2)
    found, problems = look(pipeline, later=timedelta(minutes=20))
    assert (found[("dead_letters",)], found[("recent_drops",)], problems) == (1, 0, [])


def test_own_rules_have_a_series_before_they_fire(pipeline):
    found, _ = look(pipeline)
    assert found["alerts", "rule_failed", "firing"] == 0
    assert found["alerts", "dead_letters", "firing"] == 0


def test_scrape_says_that_the_store_is_down(pipeline):
    pipeline.store.close()
    found, problems = look(pipeline)
    assert (found[("store_up",)], found["ingest_lag_messages", "steps"]) == (0, 7)
    assert ("dead_letters",) not in found
    assert problems == ["the store is closed"]


def test_late_ingest_and_a_hung_job_are_problems(pipeline):
    now = datetime.now(UTC)
    hung = Task("rollups", 10, None, None, 0, None)
    tasks = [hung, replace(hung, name="alerts", succeeded_at=now)]
    running = Running(now - timedelta(hours=3), Ingest({}, 300, None), tasks)
    assert list(find_problems(collect_status(pipeline.store, running, 1, now))) == [
        "ingest is 5 minutes behind",
        "the rollups job has not finished a pass for 3 hours",
    ]


def test_failures_of_a_scheduled_job_stay_counted_after_it_recovers(pipeline, monkeypatch):
    faults = [UnavailableError("disk full")] * 2

    def refresh(store, now):
        if faults:
            raise faults.pop()

    monkeypatch.setattr("stepwatch.server.schedule.refresh_rollups", refresh)
    schedule = Schedule(pipeline.store, load(rollup_seconds=0.05))
    with schedule.running():
        wait_until(lambda: schedule.report()[0].succeeded_at)
    rollups = schedule.report()[0]
    assert (rollups.failures, rollups.problem) == (2, None)


def test_examples_pass_their_own_tools():
    check("promtool", "check", "config", "prometheus.yml")
    check("promtool", "check", "rules", "rules.yml")
    check("promtool", "test", "rules", "rules.test.yml")
    check("amtool", "check-config", "alertmanager.yml")
    rules = re.findall(r"alert: (\w+)", (DEPLOY / "rules.yml").read_text())
    tested = re.findall(r"alertname: (\w+)", (DEPLOY / "rules.test.yml").read_text())
    assert set(rules) == set(tested)


def test_every_metric_is_documented():
    page = (ROOT / "docs" / "monitoring.md").read_text("utf-8")
    assert [name for name in METRICS if f"`{name}`" not in page] == []


def test_prometheus_and_status_see_a_real_consumer_and_gateway(site, tmp_path):
    services = consumer, gateway = [
        site.start(name, wait=False, env={"STEPWATCH_LAKE": str(tmp_path / "lake")})
        for name in ("consumer", "gateway")
    ]
    with closing(Prometheus(tmp_path, services)) as prometheus:
        wait_until(lambda: consumer.is_ready() and gateway.is_ready())
        gateway.post("/v1/envelopes", content=envelope(ODD).SerializeToString())
        gateway.post("/v1/envelopes", content=b"\xff")
        gateway.post("/v1/operations")
        consumer.settle()
        [peak] = wait_until(lambda: prometheus.ask("stepwatch_job_memory_peak_bytes"))
        assert (peak["metric"]["job_name"], peak["value"][1]) == (ODD, "600")
        for name in set(re.findall(r"stepwatch_\w+", (DEPLOY / "rules.yml").read_text())):
            wait_until(lambda name=name: prometheus.ask(name), 10)
    for service in services:
        check("promtool", "check", "metrics", text=get(f"{service.url}/metrics").text)
    counts = parse(get(f"{gateway.url}/metrics").text)
    assert {key[1:]: n for key, n in counts.items() if key[0] == "intake_requests_total" and n} == {
        ("accepted", "/v1/envelopes"): 1,
        ("refused", "/v1/envelopes"): 1,
        ("refused", "/v1/operations"): 1,
    }

    labels = {"job_name": ODD, "allocator": "host"}
    row = {"metric": "stepwatch_job_memory_peak_bytes", "labels": labels, "value": 600}
    assert row in json.loads(site.run("status", "--format", "json").stdout)
    consumer.stop()
    stopped = site.run("status", status=1)
    assert "nothing is running" in stopped.stderr
    assert re.search(r"job memory limit ratio .* host +60%", stopped.stdout)


def test_status_makes_no_store_where_there_is_none(site):
    assert "there is no store" in site.run("status", status=1).stderr
    assert not list(site.data.glob("*.duckdb"))


def test_notification_links_to_the_servers_own_address_by_default(site, tmp_path):
    with Webhook() as hook:
        (tmp_path / "stepwatch.toml").write_text(
            f'[alerts]\ngroup_seconds = 0\nnotify = [{{type = "webhook", url = "{hook.url}"}}]'
        )
        server = site.start("consumer")
        server.post("/v1/envelopes", content=envelope("a b", peak=990).SerializeToString())
        server.settle()
        assert wait_until(lambda: hook.messages)[0]["url"] == f"{server.url}/run?job=a+b&run=run"
