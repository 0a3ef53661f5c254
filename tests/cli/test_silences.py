import json
import re
from contextlib import closing
from datetime import UTC, datetime

from stepwatch.alerts.silences import Silence, save_silence
from tests.support.pipeline import Pipeline


def test_listing_marks_a_job_whose_name_looks_like_a_glob(site):
    with closing(Pipeline(site.data, site.transport)) as pipeline, pipeline.store.cursor() as db:
        db.execute("""
            INSERT INTO alerts (job, run, rule, state, pending_at, fired_at, summary)
            SELECT unnest(['sweep[3]', 'sweep[4]']), 'r', 'mine', 'firing', now(), now(), ''""")
    site.run("silence", "--job", "sweep[3]")
    assert re.findall(
        r"^(firing.*?) +warning +mine +(\S+)", site.run("alerts").stdout, re.MULTILINE
    ) == [
        ("firing (silenced)", "sweep[3]"),
        ("firing", "sweep[4]"),
    ]


def test_ending_a_silence_that_is_over_keeps_its_end(site):
    ended_at = datetime(2020, 1, 2, tzinfo=UTC)
    with closing(Pipeline(site.data, site.transport)) as pipeline:
        save_silence(pipeline.store, Silence(id="old", job="j", ends_at=ended_at))
    [row] = json.loads(site.run("silence", "--end", "old", "--format", "json").stdout)
    assert datetime.fromisoformat(row["ends_at"]) == ended_at


def test_command_and_api_tidy_names_count_alerts_and_store_a_repeat_once(site):
    with closing(Pipeline(site.data, site.transport)) as pipeline, pipeline.store.cursor() as db:
        db.execute("""
            INSERT INTO alerts (job, run, worker, rule, state, pending_at, summary)
            SELECT 'j', 'r', unnest(['0', '1']), 'memory_growth', 'firing', now(), ''""")
    asked = ("silence", "--job", "j ", "--rule", "memory-growth", "--format", "json")
    first = site.run(*asked)
    [row] = json.loads(first.stdout)
    assert (row["job"], row["rule"]) == ("j", "memory_growth")
    assert "It covers 2 open alerts in 1 run." in first.stderr

    server = site.start("consumer")
    assert [again["id"] for again in json.loads(site.run(*asked).stdout)] == [row["id"]]
    body = {"job": " j", "rule": "Memory Growth", "ends_at": "2100-01-01T00:00:00Z"}
    assert server.post("/v1/silences", json=body).json()["id"] == row["id"]
    refused = server.post("/v1/silences", json=body | {"rule": "leak"})
    assert refused.status_code == 400
    assert "No known rule is named 'leak'" in refused.text
    heading, *_, listed = site.run("silence").stdout.splitlines()
    assert (heading.split()[-1], listed.split()[-1]) == ("open_alerts", "2")
    assert len(server.rows("FROM silences")) == 1
