from contextlib import closing

import pytest

from tests.support.notifying import SITE, Desk
from tests.support.paging import URLS, Services

LEVELS = {
    "pagerduty": ("warning", "critical"),
    "opsgenie": ("P3", "P1"),
    "jira": ("P3", "P1"),
    "splunk": ("WARNING", "CRITICAL"),
}
VARIANTS = [
    *URLS.values(),
    URLS["pagerduty"] + "?overflow=split",
    URLS["slack"] + "?blocks=yes",
    URLS["discord"] + "?format=markdown",
]


@pytest.fixture
def services(monkeypatch):
    with Services(monkeypatch) as services:
        yield services
    assert set(services.refused) <= {"down"}


@pytest.fixture
def desk(tmp_path, services):
    with closing(Desk(tmp_path)) as desk:
        yield desk


@pytest.mark.parametrize("filler", ["and so on ", "<&_*😀語 "], ids=["plain", "escaped"])
@pytest.mark.parametrize("url", VARIANTS)
def test_long_alert_is_one_message_with_its_link_and_first_words(desk, services, url, filler):
    desk.add(url, "apprise")
    desk.seen(0)
    for worker in range(8):
        desk.fire(str(worker), summary="Host memory grows " + filler * 300, severity="critical")
    desk.passes(0, 10)
    [text] = services.messages
    text = text.replace("\xa0", " ")
    assert "Firing (critical): memory_growth in job, run run" in text
    assert f"{SITE}/run?job=job&run=run" in text
    assert "Worker 0: Host memory grows" in text


@pytest.mark.parametrize("name", ["twilio", "pagerduty", "splunk"])
def test_link_that_cannot_fit_gives_way_to_a_shorter_one(desk, services, name):
    desk.add(URLS[name], "apprise")
    desk.seen(0, "語" * 200)
    desk.fire(job="語" * 200)
    desk.passes(0, 10)
    [text] = services.messages
    assert text.startswith("Firing (warning): memory_growth in 語")
    assert f"{SITE}/alerts" in text.split()


@pytest.mark.parametrize(
    "options", ["", "?dedup=one&alias=one&entity_id=one"], ids=["plain", "fixed key"]
)
@pytest.mark.parametrize("name", LEVELS)
def test_each_group_has_one_incident_through_restarts(desk, services, name, options):
    warning, critical = LEVELS[name]
    desk.add(URLS[name] + options, "apprise")
    desk.fire("a", job="first")
    desk.fire("b", job="second")
    desk.passes(0, 10)
    desk.restart()
    desk.set_severity("critical", "a")
    desk.passes(20)
    first, second = services.incidents
    assert (first["level"], second["level"]) == (critical, warning)
    desk.restart()
    desk.resolve(30, "a")
    desk.passes(30)
    assert services.open_incidents() == [second]
    desk.fire("a", 40, job="first")
    desk.passes(40, 50)
    assert len({incident["key"] for incident in services.incidents}) == 3
    desk.resolve(60)
    desk.passes(60)
    assert (len(services.incidents), services.open_incidents()) == (3, [])


@pytest.mark.parametrize("name", LEVELS)
def test_refused_resolution_is_not_counted_as_delivered(desk, services, name, caplog):
    desk.add(URLS[name] + "?optional=yes", "apprise")
    desk.fire()
    desk.passes(0, 10)
    services.down = True
    desk.resolve(20)
    desk.passes(20)
    assert [row["state"] for row in desk.notifications()] == ["sent", "queued"]
    assert "SECRET" not in caplog.text + str(desk.notifications())
    services.down = False
    desk.passes(30)
    assert [incident["open"] for incident in services.incidents] == [False]


@pytest.mark.parametrize(
    ("name", "options", "level"),
    [
        ("pagerduty", "?severity=error&action=trigger", "error"),
        ("opsgenie", "?priority=p2&action=new", "P2"),
        ("splunk", "?action=critical", "CRITICAL"),
    ],
)
def test_level_in_the_url_is_kept_and_the_incident_still_closes(
    desk, services, name, options, level
):
    desk.add(URLS[name] + options, "apprise")
    desk.fire()
    desk.passes(0, 10)
    desk.resolve(20)
    desk.passes(20)
    assert [(i["level"], i["open"]) for i in services.incidents] == [(level, False)]


def test_opsgenie_alert_has_every_responder(desk, services):
    desk.add(URLS["opsgenie"], "apprise")
    desk.fire()
    desk.passes(0, 10)
    assert [incident["to"] for incident in services.incidents] == [["ann", "bob"]]
