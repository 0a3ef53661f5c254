"""Silences, logins and roles hold on every shard."""

from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

from stepwatch.alerts.silences import Silence
from stepwatch.http.sessions import Sessions
from stepwatch.web.shards.shared import Offer, SharedState

TOKENS = {"admin_token": "admin-secret", "read_token": "read-secret", "publish_token": "job-secret"}
FAR = "2100-01-01T00:00:00Z"


def bearing(token):
    return {"headers": {"Authorization": f"Bearer {token}"}}


def read_silences(store, condition="ends_at > now()"):
    with store.cursor() as db:
        return db.sql(f"FROM silences WHERE {condition} ORDER BY id").to_arrow_table().to_pylist()


def test_silence_sent_to_all_at_once_is_one_silence_on_each(healthy, stores):
    form = {"job": "sweep", "length": "2h"}
    assert "It covers 2 open alerts in 2 runs" in healthy.read(0, "/silence", params=form)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda shard: healthy.post(shard, "/silence", 303, data=form), (0, 1, 2, 0)))
    [[saved], *others] = map(read_silences, stores[:3])
    assert others == [[saved], [saved]]
    assert "ours, silenced" in healthy.read(2, "/")

    for shard in (1, 2):
        healthy.post(shard, "/end-silence", 303, data={"id": saved["id"]})
    assert [read_silences(store) for store in stores[:3]] == [[], [], []]
    healthy.post(2, "/silence", 303, data=form)
    assert [len(read_silences(store, "true")) for store in stores[:3]] == [2, 2, 2]


def test_api_knows_every_shards_rules_and_a_later_change_wins(healthy, stores):
    body = {"job": "sweep", "rule": "Ours", "ends_at": "2090-01-01T00:00:00Z"}
    saved = healthy.post(0, "/v1/silences", json=body).json()
    assert saved["rule"] == "ours"
    # As from a machine whose clock is behind.
    healthy.post(
        2, "/v1/silences", json=saved | {"created_at": "2001-01-01T00:00:00Z", "ends_at": FAR}
    )
    [listed] = healthy.get(1, "/v1/silences").json()["silences"]
    assert (listed["id"], listed["ends_at"][:4], listed["open_alerts"]) == (saved["id"], "2100", 1)
    assert "No known rule" in healthy.post(0, "/v1/silences", 400, json=body | {"rule": "x"}).text
    # Python could not read this back, and no shard could then sync.
    healthy.post(0, "/v1/silences", 422, json=body | {"ends_at": "9999-12-31T23:59:59-05:00"})


def test_shard_that_was_down_has_the_changes_as_soon_as_it_has_started(fleet, stores):
    old = fleet.post(0, "/v1/silences", json={"job": "bert", "ends_at": FAR}).json()
    fleet.stop(2)
    # Long ago, so that it is not among the recent ones that shards offer unasked.
    fleet.post(1, "/v1/silences", json=old | {"ends_at": "2020-01-01T00:00:00Z"})
    new = fleet.post(0, "/v1/silences", json={"job": "vit", "ends_at": FAR})
    assert new.headers["Stepwatch-Missing-Shards"] == "2"
    assert "Shard 2 may not have the latest changes" in fleet.read(0, "/alerts")
    assert [row["job"] for row in read_silences(stores[2])] == ["bert"]
    fleet.stop(0)
    fleet.start(2)
    assert [[row["job"] for row in read_silences(s)] for s in stores[:3]] == [["vit"]] * 3


def test_versions_agree_in_any_order(stores, tmp_path):
    made = Silence(id="s", job="j", created_at="2030-01-01T00:00:00Z", ends_at=FAR)
    renewed = Silence(id="s", job="j", created_at="2030-01-01T03:00:00+02:00", ends_at=FAR)
    ended = Silence(**renewed.model_dump() | {"ends_at": "2030-01-02T00:00:00Z"})
    shared = SharedState(stores[0], Sessions({}, tmp_path / "logouts"))
    for versions in permutations([made, renewed, ended]):
        with stores[0].transaction() as db:
            db.execute("DELETE FROM silences")
        for version in versions * 2:
            shared.take(Offer(silences=[version], logouts=["../9999999999-" + "0" * 32]))
        assert read_silences(stores[0], "true") == [ended.model_dump()]
    assert not [*tmp_path.rglob("9999*")]


def test_reader_sees_all_shards_and_can_change_none(make_fleet, stores):
    fleet = make_fleet(**TOKENS)
    for number in (2, 1, 0):
        fleet.start(number, syncs=number == 0)
    reader, silence = bearing("read-secret"), {"id": "s", "job": "*", "ends_at": FAR}
    assert fleet.get(0, "/v1/runs", **reader).json()["matches"] == 21
    assert fleet.get(0, "/v1/silences", **reader).json()["missing"] == []
    assert "straggler" in fleet.read(0, "/run?job=vit&run=a", **reader)
    fleet.post(0, "/v1/silences", 403, json=silence, **reader)
    fleet.post(0, "/silence", 403, data={"job": "*"}, **reader)
    fleet.post(1, "/v1/shard/sync", 403, json={"silences": [silence], "logouts": []}, **reader)
    insert = {"sql": "INSERT INTO silences VALUES ('s', '*', '*', '*', '*', now(), now(), '')"}
    fleet.post(0, "/v1/shard/query?shard=1", 400, json=insert, **reader)
    assert [read_silences(store, "true") for store in stores[:3]] == [[], [], []]
    for path in ("/v1/runs", "/v1/run", "/v1/alerts", "/v1/shards", "/v1/silences"):
        fleet.get(0, path, 401)
        fleet.get(0, path, 403, **bearing("job-secret"))
    for name in ("ask", "snapshot", "query", "sync"):
        fleet.post(0, f"/v1/shard/{name}", 403, **bearing("job-secret"))

    fleet.start(2, syncs=False, admin_token="other-admin", read_token="other-read")
    page = fleet.get(0, "/", **reader).text
    assert "refuses this shard&#39;s token (401)" in page
    assert "secret" not in page
    assert "shard" not in fleet.get(0, "/login").text.lower()


def test_login_and_logout_hold_on_every_shard(make_fleet):
    fleet = make_fleet(**TOKENS)
    for number in (2, 1, 0):
        fleet.start(number, syncs=False)
    long_query = f"SELECT '{'x' * 20_000}' AS kept_through_login"
    login = fleet.post(1, "/login", 303, data={"token": "read-secret", "q": long_query})
    cookie = {"headers": {"Cookie": login.headers["set-cookie"].partition(";")[0]}}
    fleet.web.cookies.clear()
    assert "kept_through_login" in fleet.read(0, login.headers["location"][1:], **cookie)
    fleet.stop(2)
    fleet.post(0, "/logout", 303, **cookie)
    fleet.get(1, "/", 303, **cookie)
    fleet.start(2)
    fleet.get(2, "/", 303, **cookie)
