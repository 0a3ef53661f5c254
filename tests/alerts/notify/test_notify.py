import logging
import re
import subprocess
import sys
import time
import tomllib
from contextlib import closing
from datetime import datetime, timedelta

import pytest

from stepwatch.alert_settings import AlertSettings, Receiver
from stepwatch.alerts.notify.outbox import check_receivers
from stepwatch.errors import UsageError
from stepwatch.settings import load
from tests.support.notifying import DAY, HOUR, SITE, Desk
from tests.support.programs import ROOT, free_port, wait_until
from tests.support.receivers import Alertmanager, Mailbox, Webhook

MARKUP = "<!channel> <@U1> <http://x.example|see> @everyone [a](http://x.example) <b>hi</b>"


@pytest.fixture
def desk(tmp_path):
    with closing(Desk(tmp_path)) as desk:
        yield desk


@pytest.fixture
def hook(desk):
    with Webhook() as hook:
        desk.add(hook.url + "?token=SECRET")
        yield hook


def told(hook):
    return [(message["state"], message["workers"]) for message in hook.messages]


def test_many_workers_make_one_message_and_one_resolution_across_restarts(desk, hook):
    desk.seen(0)
    desk.fire("10")
    desk.fire("7", state="pending")
    desk.passes(0)
    desk.restart()
    desk.fire("2")
    desk.passes(9)
    assert told(hook) == []
    desk.passes(10)
    desk.restart()
    desk.fire("3")
    desk.resolve(11, worker="10")
    desk.passes(11, 30)
    assert told(hook) == [("firing", ["2", "10"])]
    desk.resolve(40)
    desk.restart()
    desk.passes(40, 60)
    assert told(hook) == [("firing", ["2", "10"]), ("resolved", ["2", "3", "10"])]


def test_second_episode_is_announced_without_the_rows_of_the_first(desk, hook):
    for worker, start in (("a", 0), ("b", 100)):
        desk.fire(worker, start)
        desk.passes(start, start + 10)
        desk.resolve(start + 20)
        desk.passes(start + 20)
    assert told(hook)[2:] == [("firing", ["b"]), ("resolved", ["b"])]
    assert len({message["id"] for message in hook.messages}) == 4


def test_group_that_resolves_before_it_is_due_says_nothing(desk, hook):
    desk.fire()
    desk.passes(0)
    desk.resolve(5)
    desk.passes(10, 20)
    assert desk.notifications() == []


def test_group_that_is_minutes_from_its_limit_waits_for_nobody(desk, hook):
    desk.fire(job="soon", limit_at=desk.at(200))
    desk.fire(job="later", limit_at=desk.at(400))
    desk.passes(0)
    assert [message["job"] for message in hook.messages] == ["soon"]


@pytest.mark.parametrize(("known_at", "kinds"), [(5, ["firing"]), (20, ["firing", "cause"])])
def test_cause_that_comes_after_the_page_is_one_follow_up(desk, hook, known_at, kinds):
    desk.fire()
    for seconds in range(0, 60, 5):
        if seconds >= known_at:
            desk.execute("UPDATE alerts SET cause_file = 'a.py', cause_line = ?", seconds)
        desk.passes(seconds)
    assert [message["kind"] for message in hook.messages] == kinds
    assert hook.messages[-1]["alerts"][0]["cause_file"] == "a.py"


def test_only_fresh_groups_are_announced(desk, hook):
    for job in ("imported", "stepwatch"):
        desk.seen(-2 * HOUR, job)
    desk.seen(-HOUR + 60, "live")
    desk.fire(job="imported")
    desk.fire(job="live", seconds=-DAY)
    desk.fire(None, job="stepwatch", rule="rule_failed")
    desk.fire(None, job="unknown", run="", rule="my_rule")
    desk.passes(0, 10)
    assert {m["job"] for m in hook.messages} == {"live", "stepwatch", "unknown"}


def test_announced_group_does_not_resolve_by_growing_old(desk, hook):
    desk.seen(0)
    desk.fire()
    desk.passes(0, 10, 2 * HOUR)
    assert told(hook) == [("firing", ["0"])]


def test_silence_holds_a_group_back_until_it_ends(desk, hook):
    desk.fire(None, job="sweep[3]")
    desk.silence(100, job="sweep[3]", rule="memory_*")
    desk.passes(0, 10, 99)
    assert told(hook) == []
    desk.passes(100, 110)
    assert told(hook) == [("firing", [])]


def test_silence_of_one_worker_leaves_the_others(desk, hook):
    desk.fire("0")
    desk.fire("1")
    desk.silence(100, worker="0")
    desk.silence(100, run="other")
    desk.passes(0, 10)
    assert told(hook) == [("firing", ["1"])]


def test_receiver_gets_only_its_jobs_even_when_added_late(desk, hook):
    desk.fire(job="vision-1")
    desk.fire(job="speech")
    desk.passes(0, 10)
    with Webhook() as vision:
        desk.add(vision.url, jobs=["vision-*"])
        desk.passes(20)
    assert [message["job"] for message in vision.messages] == ["vision-1"]
    assert len(hook.messages) == 2


def test_body_is_capped_valid_json_as_documented(desk, hook):
    for worker in range(30):
        desk.fire(str(worker), bytes_per_step=float("nan"), summary="x" * 9000)
    desk.fire("30", limit_at="20000-01-01 00:00:00+00")
    desk.passes(0, 10)
    [message] = hook.messages
    assert (len(message["workers"]), len(message["alerts"]), message["alert_count"]) == (31, 20, 31)
    soonest, other = message["alerts"][:2]
    assert soonest["worker"] == "30"
    assert datetime.fromisoformat(other["fired_at"]) == desk.start
    assert (other["bytes_per_step"], len(other["summary"])) == (None, 2000)
    page = (ROOT / "docs" / "notifications.md").read_text("utf-8")
    assert [name for name in message if f"`{name}`" not in page] == []
    [example] = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    check_receivers(AlertSettings(**tomllib.loads(example)["alerts"]).notify)


def test_failing_webhook_gets_its_messages_in_order_once_it_recovers(desk, hook, caplog):
    caplog.set_level(logging.INFO)
    hook.status = 503
    desk.fire()
    desk.passes(0, 10, 11)
    assert len(hook.requests) == 1
    desk.restart()
    desk.resolve(12)
    desk.passes(12, 15)
    first, second = desk.notifications()
    assert (first["attempts"], first["last_error"]) == (2, "it answered HTTP 503")
    assert (second["kind"], second["attempts"]) == ("resolved", 0)
    desk.restart()
    hook.status = 200
    desk.passes(16)
    assert told(hook) == [("firing", ["0"]), ("resolved", ["0"])]
    assert [request["id"] for request in hook.requests] == [first["id"]] * 3 + [second["id"]]
    assert [row["state"] for row in desk.notifications()] == ["sent", "sent"]
    assert "HTTP 503" in caplog.text
    assert "SECRET" not in caplog.text + str(desk.notifications())


@pytest.mark.parametrize(("type", "scheme"), [("webhook", "http"), ("apprise", "json")])
def test_dead_receiver_is_given_up_on_and_then_forgotten(desk, caplog, type, scheme):
    caplog.set_level(logging.INFO)
    desk.add(f"{scheme}://me:SECRET@127.0.0.1:{free_port()}/SECRET", type)
    desk.fire()
    desk.passes(0, 10, DAY, DAY + 10, 2 * DAY)
    [row] = desk.notifications()
    assert (row["state"], row["attempts"]) == ("failed", 2)
    assert "SECRET" not in caplog.text + str(row)
    desk.passes(8 * DAY)
    desk.resolve(8 * DAY)
    desk.passes(8 * DAY + 1)
    [row] = desk.notifications()
    assert (row["kind"], row["state"], row["attempts"]) == ("resolved", "cancelled", 0)
    desk.passes(16 * DAY)
    assert desk.notifications() == []


def test_hanging_receiver_delays_no_other_and_gets_no_repeats(desk, hook):
    hook.answering.clear()
    with Webhook() as healthy:
        desk.add(healthy.url)
        desk.fire()
        desk.passes(0)
        began = time.monotonic()
        desk.begin_pass(10)
        desk.resolve(20)
        wait_until(lambda: desk.begin_pass(20) or len(healthy.messages) == 2)
        assert time.monotonic() - began < 9
    hook.answering.set()
    desk.passes(21)
    assert [request["state"] for request in hook.requests] == ["firing", "resolved"]


def test_send_that_never_ends_is_tried_again(desk, hook):
    hook.answering.clear()
    desk.fire()
    desk.passes(0)
    desk.begin_pass(10)
    desk.passes(200)
    hook.answering.set()
    desk.passes(210)
    [row] = desk.notifications()
    assert (row["state"], row["attempts"]) == ("sent", 2)


def test_alertmanager_holds_one_alert_while_the_group_fires(desk, tmp_path):
    # Alertmanager goes by the real clock, so the test's times end at the present.
    desk.start -= timedelta(seconds=200)
    with Alertmanager(tmp_path / "alertmanager") as server:
        desk.add(server.url + "/", "alertmanager")
        desk.fire("0")
        desk.passes(0, 10)
        [first] = server.active()
        labels = {"alertname": "memory_growth", "job": "job", "run": "run", "source": "stepwatch"}
        assert first["labels"] == labels | {"severity": "warning"}
        assert first["generatorURL"] == f"{SITE}/alerts"
        assert datetime.fromisoformat(first["endsAt"]) == desk.at(310)
        desk.fire("1")
        desk.restart()
        desk.passes(70)
        desk.silence(190)
        desk.passes(140)
        [second] = server.active()
        assert second["fingerprint"] == first["fingerprint"]
        assert datetime.fromisoformat(second["endsAt"]) == desk.at(370)
        assert "Workers: 0, 1" in second["annotations"]["description"]
        desk.passes(190)
        assert datetime.fromisoformat(server.active()[0]["endsAt"]) == desk.at(490)
        desk.resolve(195)
        desk.passes(195)
        assert server.active() == []
        desk.fire(None, 196, job="stepwatch", run="", rule="rule_failed")
        desk.passes(196, 206)
        assert [alert["labels"]["alertname"] for alert in server.active()] == ["rule_failed"]
    assert [row["kind"] for row in desk.notifications()][:3] == ["firing", "refresh", "resolved"]


@pytest.mark.parametrize("options", ["", "?blocks=yes", "?format=markdown"])
def test_names_stay_text_in_slack(desk, monkeypatch, options):
    with Webhook() as slack:
        desk.add(f"slack://T1/B2/C3{options}", "apprise")
        check_receivers(desk.receivers)
        monkeypatch.setattr("apprise.plugins.slack.NotifySlack.webhook_url", slack.url)
        desk.seen(0, MARKUP)
        desk.fire(MARKUP, job=MARKUP, summary=MARKUP)
        desk.passes(0, 10)
    [message] = slack.messages
    assert "channel" in str(message)
    assert f"{SITE}/run?job=%3C%21channel%3E+%3C%40U1" in str(message)
    ours = rf"<{SITE}/run\?[\w=%+.&;]+\|Open in Stepwatch>"
    assert not re.search(r"<|@everyone|://x", re.sub(ours, "", str(message)))


@pytest.mark.parametrize("options", ["", "&format=html"])
def test_names_stay_text_in_email(desk, options):
    with Mailbox() as mailbox:
        desk.add(mailbox.url + options, "apprise")
        desk.fire(job="a\r\nBcc: thief@example.com\r\n\r\n<b>é</b>", summary=MARKUP)
        desk.passes(0, 10)
    [mail] = mailbox.messages
    assert mail["Bcc"] is None
    assert re.match(r"Firing \(warning\): memory_growth in a +Bcc: thief", mail["Subject"])
    parts = {p.get_content_type(): p.get_content() for p in mail.walk() if not p.is_multipart()}
    assert "<b>hi</b>" in parts["text/plain"]
    assert ("text/html" in parts) == bool(options)
    assert not re.search("<[ab]>|<a ", parts.get("text/html", ""))


@pytest.mark.parametrize(
    ("type", "url"),
    [
        ("webhook", "localhost/SECRET"),
        ("webhook", "slack://SECRET"),
        ("webhook", "http:///SECRET"),
        ("webhook", "http://localhost:SECRET/"),
        ("webhook", "http://localhost:99999/SECRET"),
        ("alertmanager", "http://localhost/SECRET\n"),
        ("apprise", "nothing://SECRET"),
        ("apprise", "slack://SECRET!"),
    ],
)
def test_unusable_url_is_refused_without_being_shown(type, url, caplog, capfd):
    good = Receiver(type="webhook", url="http://localhost/")
    with pytest.raises(UsageError, match=rf"^the url of alerts.notify entry 2 \({type}\) .*$") as e:
        check_receivers([good, Receiver(type=type, url=url)])
    assert "SECRET" not in str(e.value) + caplog.text + str(capfd.readouterr())


def test_alert_of_no_run_names_its_shard_so_that_another_shard_cannot_resolve_it(desk, hook):
    desk.add(hook.url, "alertmanager")
    desk.insert("internal.shard", shard=2, shards=3)
    desk.seen(0)
    desk.fire()
    desk.fire(None, job="stepwatch", run="dead_letters", rule="dead_letters")
    desk.passes(0, 10)
    labels = [message[0]["labels"] for message in hook.messages if isinstance(message, list)]
    assert {of["job"]: of.get("shard") for of in labels} == {"job": None, "stepwatch": "2"}
    titles = [message["title"] for message in hook.messages if isinstance(message, dict)]
    assert [title.endswith("(shard 2)") for title in titles] == [False, True]


def test_shard_sends_several_alerts_of_no_run_in_one_pass(desk, hook):
    desk.add(hook.url, "alertmanager")
    desk.insert("internal.shard", shard=2, shards=3)
    for rule in ("dead_letters", "rule_failed"):
        desk.fire(None, job="stepwatch", run=rule, rule=rule)
    desk.passes(0, 10)
    titles = [message["title"] for message in hook.messages if isinstance(message, dict)]
    assert [title.endswith("(shard 2)") for title in titles] == [True, True]


def test_message_links_to_its_run_or_else_to_the_alerts(desk, hook):
    with Mailbox() as mailbox:
        desk.add(mailbox.url, "apprise", jobs=["a*"])
        desk.seen(0, "a&b/é #1")
        desk.fire(job="a&b/é #1")
        desk.fire(None, job="stepwatch", run="mine", rule="rule_failed")
        desk.passes(0, 10)
    link = f"{SITE}/run?job=a%26b%2F%C3%A9+%231&run=run"
    assert [message["url"] for message in hook.messages] == [link, f"{SITE}/alerts"]
    [mail] = mailbox.messages
    assert link in mail.get_body(["plain"]).get_content().splitlines()


@pytest.mark.parametrize(
    "url", ["example.com", "ftp://h", "http://a:b@h", "http://h/?a", "http://"]
)
def test_public_url_must_be_a_plain_address(url):
    assert load(public_url=SITE + "/").public_url == SITE
    with pytest.raises(UsageError, match="public_url"):
        load(public_url=url)


def test_idle_pass_writes_nothing(desk, hook):
    desk.fire()
    desk.passes(0, 10)
    log = desk.store.folder / "stepwatch.duckdb.wal"
    before = log.stat().st_size
    desk.passes(11, 100, HOUR, 8 * DAY)
    assert log.stat().st_size == before


def test_apprise_is_imported_only_when_needed():
    script = """if True:
        import sys
        from stepwatch.alerts.notify.outbox import Receiver, check_receivers
        check_receivers([Receiver(type="webhook", url="http://localhost/")])
        assert "apprise" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
