"""One leak is one alert, whichever allocators and phases show it."""

import itertools

import pytest

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.backtest import backtest, read_remarks
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, PHASE_TRAIN, Payload
from tests.support.pipeline import ORIGIN, make_step

GIB, MIB = 1 << 30, 1 << 20


def memory(size, limit=16 * GIB, allocators=("host",)):
    sizes = {"held_bytes": int(size), "peak_bytes": int(size) + 9 * MIB, "limit_bytes": limit}
    return [{"allocator": name, **sizes} for name in allocators]


def judge(pipeline, steps, field="steps"):
    for start in range(0, len(steps), 200):
        payload = Payload(**{field: steps[start : start + 200]})
        pipeline.send(pipeline.sealer.seal(ORIGIN, TOPIC_STEPS, payload))
        pipeline.evaluate()
    return pipeline.rows("FROM alerts")


@pytest.mark.parametrize(("leaking", "name"), [(PHASE_TRAIN, "train"), (PHASE_INFER, "infer")])
def test_alert_names_the_phase_that_keeps_the_memory(pipeline, leaking, name):
    numbers = {PHASE_TRAIN: itertools.count(), PHASE_INFER: itertools.count()}
    steps, size = [], GIB
    for second, phase in enumerate(([PHASE_TRAIN] * 80 + [PHASE_INFER] * 20) * 12):
        size += 2 * MIB * (phase == leaking)
        sizes = memory(size + 300 * MIB * (phase == PHASE_INFER), allocators=("heap", "host"))
        steps.append(make_step(next(numbers[phase]), second, phase=phase, memory=sizes))
    [alert] = judge(pipeline, steps)
    assert (alert["state"], alert["phase"], alert["allocator"]) == ("firing", name, "host")
    assert alert["bytes_per_step"] == pytest.approx(2 * MIB, rel=0.2)
    assert f" {name} step" in alert["summary"]


@pytest.mark.parametrize(
    ("limit", "severity"), [(80 * GIB, "critical"), (99 * GIB, "warning"), (None, "warning")]
)
def test_alert_is_critical_when_the_limit_is_under_a_day_away(pipeline, limit, severity):
    steps = [make_step(n, n, memory=memory(GIB + n * MIB, limit)) for n in range(600)]
    assert [alert["severity"] for alert in judge(pipeline, steps)] == [severity]


def test_forecast_follows_a_peak_that_grows_faster_than_held_memory(pipeline):
    sizes = [
        {"held_bytes": GIB + n * 5 * MIB, "peak_bytes": 2 * GIB + n * 8 * MIB} for n in range(600)
    ]
    steps = [
        make_step(n, n, memory=[{"allocator": "cuda:0", "limit_bytes": 26 * GIB, **size}])
        for n, size in enumerate(sizes)
    ]
    [alert] = judge(pipeline, steps)
    seconds = alert["limit_at"].timestamp() - steps[0].started_at_micros / 1e6
    assert seconds == pytest.approx(24 * 1024 / 8, rel=0.05)


def test_onset_is_no_step_number_that_has_been_used_again(pipeline):
    steps = [make_step(n % 60, n, memory=memory(GIB + max(n - 130, 0) * MIB)) for n in range(900)]
    [alert] = judge(pipeline, steps)
    assert "since step" not in alert["summary"]
    assert "for 13 minutes" in alert["summary"]


@pytest.mark.parametrize(("seconds", "firing"), [(40, 0), (150, 1)])
def test_growth_without_steps_fires_once_it_outlasts_a_start_up(pipeline, seconds, firing):
    samples = [make_step(None, n, memory=memory(GIB + n * 80 * MIB)) for n in range(seconds)]
    alerts = [alert for alert in judge(pipeline, samples, "samples") if alert["state"] == "firing"]
    assert [a["bytes_per_hour"] for a in alerts] == [pytest.approx(80 * 3600 * MIB, 0.05)] * firing
    judge(pipeline, [make_step(0, seconds, memory=memory(GIB))])
    assert pipeline.rows("FROM alerts WHERE state <> 'resolved'") == []


def test_backtest_says_when_a_run_is_too_short_to_judge(pipeline, site):
    steps = [make_step(n, n, peak_bytes=6 * GIB + n * 100 * MIB) for n in range(10)]
    judge(pipeline, steps)
    alerts = backtest(pipeline.store, AlertSettings(), None, None)
    words = "The host memory of job/run, worker 0, rises, but is too short to judge."
    assert (len(alerts), read_remarks(alerts)) == (0, [words])
    pipeline.store.close()
    assert site.run("backtest").stderr == words + "\n"
    assert site.run("backtest", "--url", site.start().url).stderr == words + "\n"
