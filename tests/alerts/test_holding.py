"""Points that are held back from the rules change no finding, and delay none that is urgent."""

import numpy as np
import pytest

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts import followed
from stepwatch.alerts.episodes import Episodes
from stepwatch.alerts.findings import Points, Slack
from stepwatch.alerts.growth.tracker import GrowthTracker
from stepwatch.alerts.judge import Judge
from stepwatch.alerts.series import Series
from tests.alerts.test_rules import GIB, MIB, START

STEPS = np.arange(2000.0)
LIMIT = 8 * GIB


def judge_by_tens(pipeline, peaks, is_hurried=False):
    """Each finding's rule, state and step, and how many steps had arrived when it was made."""
    judge, found = Judge(AlertSettings()), []
    rows = np.column_stack([START + STEPS, STEPS, peaks, peaks, np.full(len(STEPS), LIMIT)])
    with pipeline.store.cursor() as db:
        for stop in range(10, len(rows) + 1, 10):
            size = peaks[stop - 10 : stop].max()
            points = Points(rows[stop - 10 : stop], size, size / LIMIT)
            arrival = Series("job", "run", "0", "train"), "host", points, 0.0
            findings = judge.find(db, Episodes(), [arrival], lambda: is_hurried)
            found += [(f.key.rule, f.state, f.step, stop) for f in findings]
    assert not judge.failures
    return found


@pytest.fixture
def troubled():
    """Calm, but for one step near the limit and a leak from step 1,200."""
    noise = np.random.default_rng(0).integers(MIB, size=len(STEPS))
    return GIB + noise + (STEPS == 333) * 6.9 * GIB + np.maximum(STEPS - 1200, 0) * MIB


def test_findings_and_their_times_are_those_of_holding_nothing(pipeline, troubled, monkeypatch):
    holding = judge_by_tens(pipeline, troubled)
    monkeypatch.setattr(followed, "_MOST_SLACK", Slack(points=0))
    assert holding == judge_by_tens(pipeline, troubled)
    assert {rule for rule, state, *_ in holding if state == "firing"} == {
        "memory_limit",
        "memory_growth",
    }


def test_hurried_pass_puts_off_only_the_looks_at_calm_memory(pipeline, troubled):
    calm, hurried = (judge_by_tens(pipeline, troubled, each) for each in (False, True))
    assert ("memory_limit", "firing", 333, 340) in hurried
    assert [f for f in hurried if f[1] == "firing"] == [f for f in calm if f[1] == "firing"]
    assert max(stop - step for *_, step, stop in hurried) <= 81


@pytest.mark.parametrize(("is_hurried", "sizes"), [(False, {80}), (True, {160})])
def test_calm_memory_is_fed_seldom(pipeline, monkeypatch, is_hurried, sizes):
    fed, hold = [], GrowthTracker.hold
    monkeypatch.setattr(GrowthTracker, "hold", lambda t, *c: fed.append(len(c[0])) or hold(t, *c))
    assert judge_by_tens(pipeline, np.full(len(STEPS), float(GIB)), is_hurried) == []
    assert set(fed[-10:]) == sizes
