import random
import re

import pytest

from stepwatch.alerts.rules.latency_regression import LatencyRegression
from tests.alerts.rules.test_rules import EPISODES, at, replayed
from tests.alerts.simulated_jobs import find_alerts, loop, send, synchronous, without


def alerts(steps, phase="train"):
    return find_alerts(LatencyRegression(), [steps], phase)


def read_figures(alert):
    return [float(ms) for ms in re.findall(r"\d+\.\d", alert.summary)]


def bursts(period, ms, offset=0):
    """`ms` is what a burst adds to each step of its period."""
    return lambda n: ms(n) * period if n % period == offset % period else 0.01


@pytest.mark.parametrize(
    ("step", "gap", "where"),
    [(30, 0, "went into the steps"), (0, 30, "went between the steps"), (15, 15, "went both")],
)
def test_alert_says_where_the_time_went(step, gap, where):
    [alert] = alerts(loop(400, lambda n: 10 + step * (n >= 200), lambda n: 2 + gap * (n >= 200)))
    assert (alert.onset_step, alert.fired_step) == (200, 259)
    assert where in alert.summary
    assert read_figures(alert)[:2] == pytest.approx([42, 12], rel=0.05)


@pytest.mark.parametrize("period", [2, 4, 8, 12, 20, 25, 32])
@pytest.mark.parametrize(("step", "before"), [(10, 0), (10, 10), (0.015, 69)])
def test_waiting_that_comes_in_bursts_fires_and_resolves(period, step, before):
    slow = 2 * before + step
    gap = bursts(period, lambda n: slow if 200 <= n < 600 else before)
    [alert] = alerts(loop(900, lambda n: step, gap))
    assert 200 < alert.fired_step < 400
    assert 600 < alert.resolved_step < 700
    assert "went between the steps" in alert.summary
    assert read_figures(alert)[0] == pytest.approx(step + slow, rel=0.2)


def test_loader_that_stalls_as_long_as_before_but_far_more_often_fires():
    steps = loop(500, lambda n: 10, lambda n: 500 * (n % (24 if n < 200 else 4) == 0))
    assert len(alerts(steps)) == 1


def test_rank_that_waits_for_another_says_so():
    workers = synchronous(2, load=lambda n, rank: 60 * (rank == 1 and n >= 200), count=300)
    waiting, slow = find_alerts(LatencyRegression(), workers)
    assert waiting.summary.endswith("for other ranks.")
    assert read_figures(waiting)[-1] == pytest.approx(61, rel=0.1)
    assert "other ranks" not in slow.summary


def test_bursts_within_steps_count_too():
    [alert] = alerts(loop(500, bursts(20, lambda n: 69 if n < 200 else 140), lambda n: 0.01))
    assert "went into the steps" in alert.summary


@pytest.mark.parametrize("offset", [0, 1, -1])
def test_healthy_loop_is_quiet_whatever_the_period_of_its_bursts(offset):
    for period in (*range(2, 52), 64, 100):
        gap = bursts(period, lambda n: 69, offset)
        assert alerts(loop(600, lambda n: 0.015, gap, noise=0.1, seed=period)) == [], period


@pytest.mark.parametrize("share", [0.01, 0.02, 0.05, 0.1, 0.5])
def test_loader_that_always_stalls_at_random_is_quiet(share):
    chance = random.Random(0)
    assert alerts(loop(5000, lambda n: 10, lambda n: 500 * (chance.random() < share))) == []


@pytest.mark.parametrize(
    "usual_gap", [lambda n: 1, bursts(4, lambda n: 10), bursts(20, lambda n: 69)]
)
@pytest.mark.parametrize(
    "is_pause", [lambda n: n % 40 == 0, lambda n: n % 100 in (0, 2), lambda n: n % 200 < 8]
)
def test_pauses_do_not_fire(usual_gap, is_pause):
    steps = loop(1000, lambda n: 10, lambda n: usual_gap(n) + 60_000 * (n > 200 and is_pause(n)))
    assert alerts(steps) == []


def test_pauses_hide_no_regression():
    steps = loop(500, lambda n: 10, lambda n: 10 * (n >= 300) + 60_000 * (n % 50 == 0))
    assert [alert.fired_step for alert in alerts(steps)] == [359]


def test_slower_steps_that_only_wait_less_for_their_loader_are_no_regression():
    assert alerts(loop(500, lambda n: 10 if n < 200 else 40, lambda n: 40 if n < 200 else 10)) == []


def test_inference_is_judged_by_its_steps_alone():
    assert alerts(loop(500, lambda n: 10, lambda n: 5 if n < 200 else 5000), "infer") == []
    [alert] = alerts(loop(500, lambda n: 10 if n < 200 else 30, lambda n: 5000), "infer")
    assert alert.summary.startswith("Steps have taken")


def test_steps_without_gaps_are_no_yardstick_for_steps_with_them():
    steps = loop(900, lambda n: 10, lambda n: 50 if n < 600 else 150)
    [old] = without([steps[:200]], "gap")
    assert [alert.fired_step for alert in alerts(old + steps[200:])] == [659]


def test_live_passes_agree_with_a_backtest_across_a_restart(pipeline):
    steps = loop(800, lambda n: 0.015, bursts(20, lambda n: 200 if 200 <= n < 600 else 69))
    for first in range(0, 800, 135):
        send(pipeline, 0, steps[first : first + 135])
        pipeline.evaluate(at(first))
        pipeline.alerts.save()
        pipeline.restart_alerts()
    [alert] = alerts(steps)
    expected = [("latency_regression", "0", "resolved", alert.fired_step, alert.resolved_step)]
    assert pipeline.tuples(EPISODES) == replayed(pipeline) == expected
