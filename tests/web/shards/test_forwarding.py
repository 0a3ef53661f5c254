"""A run's page, and comparisons, from any shard's address."""

import json
import re
from urllib.parse import urlencode

from typer.testing import CliRunner

from stepwatch.cli.app import app
from stepwatch.web.shards.peers import SHARD_HEADER

ODD = urlencode({"job": "<b>odd</b> & ü", "run": "a/b?c"})


def test_page_chart_and_download_come_from_the_runs_shard(healthy, single):
    for path in (f"/run?{ODD}", "/run?job=sweep&run=4", "/run?job=sweep&run=44"):
        assert healthy.read(0, path) == single.read(0, path), path
    chart = "/chart?job=bert&run=a&measure=memory&allocator=pool"
    assert healthy.get(2, chart).json() == single.get(0, chart).json()
    trace = "/trace?job=vit&run=a&worker=0&step_id=777"
    ours, theirs = healthy.get(1, trace), single.get(0, trace)
    assert ours.json() == theirs.json()
    assert ours.headers["content-disposition"] == theirs.headers["content-disposition"]
    moved = healthy.get(0, "/run?job=vit&run=a&axis=step&zoom_axis=time&low=1&high=2", 303)
    assert moved.headers["location"].startswith("./run?job=vit")
    assert "default-src 'self'" in healthy.get(0, f"/run?{ODD}").headers["content-security-policy"]


def test_request_from_a_shard_is_never_passed_on(healthy):
    from_shard = {"headers": {SHARD_HEADER: "shard 0 of stepwatch"}}
    assert "Nothing has arrived" in healthy.read(0, "/run?job=vit&run=a", **from_shard)
    healthy.get(1, "/run?job=vit&run=a", 421, **from_shard)
    healthy.post(0, "/v1/shard/query?shard=1", 400, json={"sql": "SELECT 1"}, **from_shard)


def test_run_on_a_shard_that_is_down_says_so(fleet):
    fleet.stop(2)
    page = fleet.read(0, "/run?job=vit&run=a", 503)
    assert f"This run is on shard 2 at {fleet.urls[2]}, which cannot be reached" in page
    assert "it was finished with 3 workers" in page
    assert "last seen as finished, but its shard 2" in fleet.read(0, "/compare?b_job=gpt", 503)


def test_runs_on_two_shards_are_compared_as_in_one_store(healthy, single):
    def read_tables(servers):
        return re.findall(r"<table.*?</table>", servers.get(0, path).text, re.DOTALL)

    path = "/compare?b_job=sweep&b_run=5"
    assert read_tables(healthy) == read_tables(single) != []
    assert "The runs are on different shards" in healthy.read(0, path)


def test_commands_reach_all_shards_and_name_one_that_is_down(fleet, single):
    def run(servers, *arguments, status=0):
        done = CliRunner().invoke(app, [*arguments, "--url", servers.urls[0]])
        assert done.exit_code == status, (done.stderr, done.exception)
        return done

    for command in (["runs", "--limit", "7", "--tag", "team=a"], ["alerts"], ["show", "sweep/4"]):
        assert run(fleet, *command).output == run(single, *command).output
    gate = ["compare", "sweep/1", "sweep/8", "--max-slowdown", "10"]
    assert run(fleet, *gate, status=1).stdout == run(single, *gate, status=1).stdout != ""

    fleet.stop(2)
    listed = run(fleet, "runs", "--job", "vit")
    assert "finished (stale)" in listed.stdout
    assert f"Shard 2 at {fleet.urls[2]} cannot be reached" in listed.stderr
    made = run(fleet, "silence", "--job", "vit", "--format", "json")
    assert "It covers 2 open alerts in 1 run.\nShard 2 gets this change when" in made.stderr
    assert "firing (silenced) (stale)" in run(fleet, "alerts", "--job", "vit").stdout
    run(fleet, "silence", "--end", json.loads(made.stdout)[0]["id"])
    assert fleet.get(1, "/v1/silences").json()["silences"] == []
    [alert, _] = json.loads(run(fleet, "alerts", "--job", "vit", "--format", "json").stdout)
    assert (alert["state"], alert["shard"], bool(alert["stale_since"])) == ("firing", 2, True)
    assert "shard 2" in str(run(fleet, "show", "vit/a", status=1).exception)
