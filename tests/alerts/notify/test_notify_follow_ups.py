import json
import uuid
from contextlib import closing
from datetime import timedelta

import pytest

from stepwatch.alerts.notify.senders import receiver_name
from stepwatch.store.database import Store
from stepwatch.store.migrate import read_migrations
from tests.support.notifying import DAY, HOUR, SITE, Desk
from tests.support.paging import URLS, Services
from tests.support.receivers import Alertmanager, Webhook


@pytest.fixture
def desk(tmp_path):
    with closing(Desk(tmp_path)) as desk:
        yield desk


@pytest.fixture
def hook(desk):
    with Webhook() as hook:
        desk.add(hook.url)
        yield hook


def told(hook, *fields):
    return [tuple(message[name] for name in ("kind", *fields)) for message in hook.messages]


def test_escalation_is_told_once_and_reaches_a_critical_only_receiver(desk, hook):
    with Webhook() as pager:
        desk.add(pager.url, min_severity="critical")
        desk.fire()
        desk.passes(0, 10)
        assert pager.messages == []
        for seconds, severity in enumerate(["critical", "warning"] * 2, 20):
            desk.set_severity(severity)
            desk.passes(seconds)
            desk.restart()
        desk.resolve(30)
        desk.passes(30)
    assert told(pager, "severity") == [("firing", "critical"), ("resolved", "critical")]
    assert told(hook, "state", "severity") == [
        ("firing", "firing", "warning"),
        ("escalated", "firing", "critical"),
        ("resolved", "resolved", "critical"),
    ]
    assert len({message["incident_key"] for message in hook.messages}) == 1
    assert len({message["id"] for message in hook.messages}) == 3


def test_silenced_alert_does_not_set_the_severity(desk, hook):
    desk.fire("0")
    desk.fire("1", severity="critical")
    desk.silence(100, worker="1")
    desk.passes(0, 10, 100)
    assert told(hook, "severity") == [("firing", "warning"), ("escalated", "critical")]
    assert hook.messages[1]["alerts"][0]["worker"] == "1"


def test_silence_stops_retries_until_it_ends_even_if_the_run_is_old_by_then(desk, hook):
    hook.status = 503
    desk.seen(0)
    desk.fire()
    desk.passes(0, 10)
    desk.silence(2 * DAY)
    hook.status = 200
    desk.passes(20, DAY + 20)
    assert (len(hook.requests), desk.notifications()[0]["state"]) == (1, "cancelled")
    desk.restart()
    desk.passes(2 * DAY, 2 * DAY + 20)
    assert told(hook) == [("firing",)]


@pytest.mark.parametrize("resolved_first", [False, True])
def test_receiver_that_never_got_firing_gets_no_resolved(desk, hook, resolved_first):
    hook.status = 503
    desk.fire()
    desk.passes(0, 10)
    steps = [lambda: desk.silence(100), lambda: desk.resolve(11)]
    for step in reversed(steps) if resolved_first else steps:
        step()
        desk.passes(11)
    hook.status = 200
    desk.passes(50, 200)
    assert hook.messages == []


def test_silenced_escalation_leaves_the_resolution(desk, hook):
    desk.fire()
    desk.passes(0, 10)
    hook.status = 503
    desk.set_severity("critical")
    desk.passes(11)
    desk.silence(100)
    hook.status = 200
    desk.passes(20)
    desk.resolve(30)
    desk.passes(30)
    assert told(hook, "severity") == [("firing", "warning"), ("resolved", "warning")]


def test_retry_leaves_out_a_worker_that_was_silenced_since(desk, hook):
    hook.status = 503
    desk.fire("0")
    desk.fire("1")
    desk.passes(0, 10)
    desk.silence(100, worker="0")
    hook.status = 200
    desk.passes(20)
    assert told(hook, "workers") == [("firing", ["1"])]


def test_message_that_is_accepted_after_a_silence_began_is_resolved(desk, hook):
    hook.answering.clear()
    desk.fire()
    desk.passes(0)
    desk.begin_pass(10)
    desk.silence(100)
    desk.begin_pass(11)
    hook.answering.set()
    desk.passes(12)
    desk.resolve(13)
    desk.passes(13)
    assert told(hook) == [("firing",), ("resolved",)]


def test_freshness_follows_the_servers_clock_for_workers_with_heartbeats(desk, hook):
    desk.seen(-2 * HOUR, "clock behind", status="running", heard_at=desk.at(0))
    desk.seen(-2 * HOUR, "imported", heard_at=desk.at(0))
    desk.seen(-2 * HOUR, "long gone", status="failed", heard_at=desk.at(-2 * HOUR))
    desk.seen(-2 * HOUR, "by a command", status="failed")
    for job in ("clock behind", "imported", "long gone", "by a command"):
        desk.fire(job=job, seconds=-2 * HOUR)
    desk.passes(0, 10)
    assert told(hook, "job") == [("firing", "clock behind")]


def test_later_mass_failure_is_one_more_message(desk, hook):
    desk.fire("0", 365 * DAY)
    desk.passes(0, 10)
    desk.fire("1", 300)
    desk.passes(300, 320, HOUR)
    for number in range(2, 12):
        desk.fire(str(number), -DAY)
        desk.passes(2 * HOUR + 4 * number)
    desk.passes(3 * HOUR)
    assert told(hook) == [("firing",), ("joined",)]
    assert hook.messages[1]["alerts"][0]["worker"] == "2"
    desk.resolve(4 * HOUR, "5")
    desk.fire("5", 4 * HOUR)
    desk.restart()
    desk.passes(4 * HOUR, 4 * HOUR + 10)
    assert told(hook)[2:] == [("joined",)]
    assert hook.messages[2]["alerts"][0]["worker"] == "5"
    assert hook.messages[1]["id"] != hook.messages[2]["id"]


def test_later_critical_alert_is_one_message_and_not_two(desk, hook):
    desk.fire("0")
    desk.passes(0, 10)
    desk.fire("1", HOUR, severity="critical")
    desk.passes(HOUR, HOUR + 10, HOUR + 20)
    assert told(hook, "workers") == [("firing", ["0"]), ("escalated", ["0", "1"])]


def test_end_of_a_silence_does_not_repeat_what_was_told(desk, hook):
    desk.fire("0")
    desk.fire("1")
    desk.passes(0, 10)
    desk.silence(HOUR, worker="1")
    desk.passes(20, HOUR, HOUR + 10)
    assert told(hook) == [("firing",)]


def test_resolution_lists_its_own_alerts_whatever_their_clocks(desk, hook):
    for worker, start, offset in (("ahead", 0, 365 * DAY), ("behind", 100, -DAY)):
        desk.fire(worker, start + offset)
        desk.passes(start, start + 10)
        desk.resolve(start + offset + 20)
        desk.passes(start + 20)
    assert told(hook, "workers")[3] == ("resolved", ["behind"])


def test_alertmanager_keeps_the_warning_beside_the_critical_and_ends_both(desk, tmp_path):
    desk.start -= timedelta(seconds=100)
    with Alertmanager(tmp_path / "alertmanager") as server:
        desk.add(server.url, "alertmanager")
        desk.fire()
        desk.passes(0, 10)
        desk.set_severity("critical")
        desk.passes(20)
        desk.set_severity("warning")
        desk.passes(80)
        assert sorted(a["labels"]["severity"] for a in server.active()) == ["critical", "warning"]
        assert len({alert["endsAt"] for alert in server.active()}) == 1
        desk.resolve(90)
        desk.passes(90)
        assert server.active() == []


@pytest.fixture
def old_desk(tmp_path, monkeypatch):
    """Its store is the first release's until it restarts."""
    with monkeypatch.context() as patch:
        patch.setattr("stepwatch.store.database.read_migrations", lambda: read_migrations()[:9])
        Store(tmp_path).close()
        desk = Desk(tmp_path)
    with closing(desk):
        yield desk


def leave_old_group(desk, job, serial, *messages, firing=True):
    names = {"job": job, "run": "run", "rule": "memory_growth"}
    receivers = [receiver_name(receiver) for receiver in desk.receivers]
    if firing:
        desk.fire(job=job)
        times = dict.fromkeys(["fired_at", "seen_at", "refreshed_at"], desk.start)
        desk.insert("internal.alert_groups", id=uuid.uuid4().hex, told=receivers, **names, **times)
    for receiver in receivers:
        for kind, state in messages:
            serial += 1
            body = {
                "id": str(serial),
                "state": kind,
                "title": job,
                "url": f"{SITE}/alerts",
                **names,
            }
            body |= {"workers": ["0"], "worker_count": 1, "alerts": [], "alert_count": 0}
            body["started_at"] = desk.start.isoformat()
            row = {"receiver": receiver, "kind": kind, "state": state, "body": json.dumps(body)}
            row |= {"queued_at": desk.start, "attempts": 1}
            row["next_attempt_at"] = desk.start if state == "queued" else None
            desk.insert("internal.outbox", id=str(serial), serial=serial, **names, **row)


def test_upgrade_delivers_and_resolves_what_the_release_left(old_desk, monkeypatch, tmp_path):
    desk = old_desk
    desk.start -= timedelta(seconds=100)
    with (
        Services(monkeypatch) as splunk,
        Webhook() as hook,
        Alertmanager(tmp_path / "alertmanager") as server,
    ):
        desk.add(hook.url)
        desk.add(URLS["splunk"], "apprise")
        desk.add(server.url, "alertmanager")
        splunk.incidents.append({"key": "Stepwatch/route", "open": True})
        leave_old_group(desk, "announced", 0, ("firing", "sent"))
        leave_old_group(desk, "queued", 10, ("firing", "queued"))
        leave_old_group(
            desk, "over", 20, ("firing", "queued"), ("resolved", "queued"), firing=False
        )
        desk.restart()
        desk.passes(20, 85)
        assert sorted((m["job"], m["state"]) for m in hook.messages) == [
            ("over", "firing"),
            ("over", "resolved"),
            ("queued", "firing"),
        ]
        assert [incident["open"] for incident in splunk.incidents] == [True, True, False]
        labels = {a["labels"]["job"]: a["labels"].get("severity") for a in server.active()}
        assert labels == {"announced": None, "queued": "warning"}
        desk.resolve(90)
        desk.passes(90)
        assert [(m["state"], m["workers"]) for m in hook.messages[3:]] == [("resolved", ["0"])] * 2
        assert splunk.open_incidents() == server.active() == splunk.refused == []
