"""Three shards list what one store lists, and name a shard that is missing."""

import re
import time
from contextlib import closing

from stepwatch.web.api.status import Ingest
from stepwatch.web.dashboard import fleet as fleet_page
from stepwatch.web.dashboard import hosts as hosts_page
from stepwatch.web.shards import fleet as asking
from stepwatch.web.shards.snapshots import OwnSnapshot
from stepwatch.web.shards.tables import unpack
from tests.support.fleet_servers import Servers
from tests.support.programs import wait_until

PAGES = [
    *("/", "/?page=2", "/?page=99", "/?show=trouble", "/?show=stopped", "/?group=team&page=3"),
    *("/?q=odd", "/?tag=team=a&without=only-2&group=only-4", "/?host=node-2", "/?q=nothing"),
    *("/hosts?days=0", "/hosts?days=0&page=2", "/hosts?q=nothing"),
    *("/alerts", "/alerts?page=9", "/alerts?state=firing&q=team=a", "/alerts?job=vit"),
    *("/compare", "/compare?b_job=tune", "/compare?a_run=a", "/compare?b_job=swep"),
]


def test_pages_equal_those_of_one_store(healthy, single, monkeypatch):
    monkeypatch.setattr(fleet_page, "PAGE_RUNS", 4)
    monkeypatch.setattr(hosts_page, "PAGE_HOSTS", 3)
    assert "5 to 8 of 21" in single.read(0, "/?page=2")
    for number, path in enumerate(PAGES):
        status = 400 if path.endswith(("a_run=a", "swep")) else 200
        assert healthy.read(number % 3, path, status) == single.read(0, path, status), path
    assert "<b>odd" not in healthy.get(0, "/?q=odd").text
    assert "write KEY=VALUE" in healthy.read(0, "/?tag=team", 400)


def test_fleet_without_runs_welcomes_unless_a_shard_is_missing(pipeline, tmp_path):
    with closing(Servers([pipeline.store] * 2, tmp_path)) as fleet:
        fleet.start(1, syncs=False)
        fleet.start(0)
        assert "Connect a job" in fleet.read(0, "/")
        assert "No worker has reported" in fleet.read(0, "/hosts")
        wait_until(lambda: fleet.has_snapshot(0, of=1))
        fleet.stop(1)
        for path in ("/", "/hosts", "/alerts", "/compare", "/silence?job=x&run=y"):
            page = fleet.read(0, path)
            assert "Shard 1 at" in page
            assert "No run has reported" not in page


def test_api_lists_every_shards_runs_and_alerts(healthy):
    found = healthy.get(1, "/v1/runs?job=sweep&limit=4").json()
    assert [(r["run"], r["shard"], r["stale_since"]) for r in found["runs"]] == [
        (str(number), number % 3, None) for number in (8, 7, 6, 5)
    ]
    assert (found["matches"], found["missing"]) == (9, [])
    found = healthy.get(2, "/v1/alerts?limit=8").json()
    assert [alert["state"] for alert in found["alerts"]] == ["firing"] * 7 + ["pending"]
    assert found["truncated"]
    assert healthy.get(0, "/v1/run?name=sweep/7").json()["run"]["shard"] == 1
    assert "could mean" in healthy.get(0, "/v1/run?name=a", 400).text


def test_shard_that_is_down_is_named_and_shown_as_last_seen_even_after_a_restart(fleet):
    def list_names(path):
        return re.findall(r'href="(\./run\?[^"]*)"', fleet.get(0, path).text)

    paths = ["/", "/?host=node-2", "/?tag=team=a", "/alerts?q=vit", "/hosts?days=0"]
    before = [list_names(path) for path in paths]
    fleet.stop(2)
    fleet.start(0)
    assert all(before)
    assert [list_names(path) for path in paths] == before
    page = fleet.read(0, "/")
    assert f"Shard 2 at {fleet.urls[2]} cannot be reached (Connection refused)" in page
    assert page.count("stale, shard 2") == 7
    assert "vit a finished stale, shard 2 straggler" in page
    assert fleet.read(0, "/alerts?job=vit").count("stale, shard 2") == 2
    assert "Shard 2 is unavailable" in fleet.get(0, "/ingest").text
    found = fleet.get(0, "/v1/runs?job=vit").json()
    [absent], [run] = found["missing"], found["runs"]
    assert (absent["shard"], absent["stale_since"]) == (2, run["stale_since"])
    assert run["stale_since"]

    assert "Nothing is remembered of it" in fleet.read(1, "/?q=vit")
    fleet.start(2, syncs=False)
    assert "stale" not in fleet.read(0, "/")


def test_damaged_snapshot_counts_as_none(fleet, tmp_path):
    fleet.stop(2)
    fleet.start(0, syncs=False)
    kept = tmp_path / "server-0/shards/shard-2.arrows"
    for content in (kept.read_bytes()[:-300], b""):
        kept.write_bytes(content)
        assert "Nothing is remembered of it" in fleet.read(0, "/")


def test_snapshot_keeps_all_that_is_open_and_the_latest_that_ended(stores):
    def query(sql, params):
        with stores[2].cursor() as db:
            return db.sql(sql, params=params).to_arrow_table()

    kept = unpack(OwnSnapshot(query, most_ended=1).read()[1])
    assert sorted(kept["kept_runs"]["run"].to_pylist()) == ["2", "a", "a/b?c"]
    assert sorted(kept["kept_alerts"]["state"].to_pylist()) == ["firing"] * 3 + ["resolved"]
    assert kept["about"]["is_cut"].to_pylist() == [True]


def test_hung_shard_is_given_up_on_and_asked_again_once_it_answers(fleet, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(asking, "ANSWER_SECONDS", 0.5)
        fleet.hang(2)
        assert f"Shard 2 at {fleet.urls[2]} did not answer in time" in fleet.read(0, "/")
    # Asking it again would now take as long as a query may.
    with monkeypatch.context() as patch:
        patch.setattr(asking, "ANSWER_SECONDS", 600)
        began = time.monotonic()
        assert "stale, shard 2" in fleet.read(0, "/alerts")
        assert time.monotonic() - began < 30
    fleet.start(2, syncs=False)
    wait_until(lambda: "unavailable" not in fleet.get(0, "/ingest").text)
    assert "stale" not in fleet.read(0, "/")


def test_wrong_address_is_named_and_is_given_nothing(make_fleet, single, stores):
    fleet = make_fleet()
    fleet.start(1, syncs=False, topic_prefix="other")
    fleet.start(2, syncs=False)
    fleet.start(0, shards=4, shard_urls=[*fleet.urls[:2], single.urls[0], fleet.urls[2]])
    problems = [absent["problem"] for absent in fleet.get(0, "/v1/shards").json()["missing"]]
    assert problems == [
        "answers as shard 1 of other, not as shard 1 of stepwatch: check shard_urls",
        "does not answer as a shard (404): check shard_urls and shards",
        "answers as shard 2 of stepwatch, not as shard 3 of stepwatch: check shard_urls",
    ]
    saved = fleet.post(0, "/v1/silences", json={"job": "*", "ends_at": "2100-01-01T00:00:00Z"})
    assert saved.headers["Stepwatch-Missing-Shards"] == "1,2,3"
    for store in stores[1:]:
        with store.cursor() as db:
            assert db.sql("FROM silences").fetchall() == []


def test_shard_learns_that_there_are_more_than_it_lists_and_how_their_ingest_does(make_fleet):
    fleet = make_fleet()
    fleet.ingests[1] = Ingest({}, 180, None)
    fleet.start(1, syncs=False)
    fleet.start(0, shards=2, shard_urls=fleet.urls[:2])
    assert "Shard 2 is not in this shard's shard_urls" in fleet.read(0, "/")
    assert "behind on shard 1" in fleet.get(0, "/ingest").text


def test_without_shard_urls_the_pages_say_that_they_show_one_shard(make_fleet, single):
    fleet = make_fleet(shard_urls=())
    fleet.start(1)
    for path in ("/", "/hosts", "/alerts", "/silence", "/compare"):
        assert "Only shard 1 of 3 shards is shown" in fleet.read(1, path)
        assert "shard" not in single.get(0, path).text.lower()
    assert [absent["shard"] for absent in fleet.get(1, "/v1/runs").json()["missing"]] == [0, 2]
