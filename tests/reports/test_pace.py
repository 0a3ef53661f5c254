"""Time a step, pauses and throughput, on runs whose true figures are known."""

from functools import partial

import numpy as np
import pytest

from stepwatch.reports.comparison import compare_runs
from stepwatch.reports.noise import Verdict
from stepwatch.reports.summary import summarize
from stepwatch.reports.thresholds import Outcome, Thresholds, check_thresholds
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER
from tests.reports import made_up
from tests.reports.made_up import looped, timed

N = np.arange(600)


@pytest.fixture
def send(pipeline, query):
    return partial(made_up.send, pipeline, query)


@pytest.fixture
def gate(query):
    def gate(a, b):
        checks = check_thresholds(compare_runs(query, a, b), Thresholds(p50_percent=10))
        return {check.message.split(" changed")[0]: check.outcome for check in checks}

    return gate


def every(steps, ms):
    return np.where(N % steps == 0, ms, 0.0)


# The steps' times and gaps, then the true time a step and the time that each pause takes.
LOOPS = {
    "steady loader": (N * 0 + 50, 20, 70, []),
    "loader with 8 workers": (N * 0 + 50, every(8, 400), 100, []),
    "loader with 32 workers": (N * 0 + 50, every(32, 1600), 100, []),
    "checkpoints": (N * 0 + 50, 1 + every(50, 2000), 51, [2000] * 11),
    "checkpoints inside steps": (50 + every(100, 2000), 1, 51, [2000] * 5),
    "one long evaluation": (N * 0 + 50, 1 + every(400, 900_000), 51, [900_000]),
    "starved, with checkpoints": (N * 0 + 2, 98 + every(100, 9000), 100, [9000] * 5),
    "bursts and checkpoints": (N * 0 + 50, every(8, 400) + every(100, 9000), 100, [9000] * 5),
    "queued, read every 20": (N * 0 + 0.015, every(20, 20 * 69), 69, []),
    "queued, read every 100": (N * 0 + 0.015, every(100, 100 * 69), 69, []),
    "queued, read inside steps": (0.015 + every(100, 100 * 69), 0.01, 69, []),
    "queue that holds 32": (np.where(N % 100 < 32, 0.015, 69), every(100, 32 * 69), 69, []),
    "queued, with checkpoints": (
        N * 0 + 0.015,
        every(20, 20 * 69) + every(100, 9000),
        69,
        [9000] * 5,
    ),
    "queued, read rarely, with a checkpoint": (
        N * 0 + 0.015,
        every(100, 100 * 69) + every(300, 60_000),
        69,
        [60_000],
    ),
}


@pytest.mark.parametrize("gathered", [False, True], ids=["short", "long"])
def test_waiting_counts_and_pauses_are_set_apart(send, query, monkeypatch, gathered):
    if gathered:
        monkeypatch.setattr("stepwatch.reports.pace.MOST_SINGLE_STEPS", 100)
    random = np.random.default_rng(0)
    for name, (step_ms, gap_ms, true_ms, pauses_ms) in LOOPS.items():
        jitter = random.normal(1, 0.02, (2, len(N)))
        run = send(name, looped(step_ms * jitter[0], gap_ms * jitter[1]))
        [pace] = summarize(query, run).pace
        # Only a short run is cut to whole cycles, since a long one has thousands.
        assert pace.ms_per_step == pytest.approx(true_ms, rel=0.2 if gathered else 0.03), name
        assert pace.in_step_ms + pace.between_ms == pytest.approx(pace.ms_per_step)
        assert pace.pauses == len(pauses_ms), name
        assert pace.pause_ms == pytest.approx(sum(pauses_ms), rel=0.05), name


def test_queued_loop_that_is_slow_for_a_while_has_no_pauses(send, query):
    gaps = every(20, 20 * 69) * np.where((N > 200) & (N <= 300), 5, 1)
    [pace] = summarize(query, send("slowed", looped(N * 0 + 0.015, gaps))).pace
    assert pace.pauses == 0
    assert pace.ms_per_step == pytest.approx(gaps.mean(), rel=0.1)


def test_bursts_do_not_hide_a_slowdown_in_their_noise(send, gate):
    a, slower = (send(str(ms), looped(N * 0 + 0.015, every(50, 50 * ms))) for ms in (60, 72))
    same = send("same", looped(N * 0 + 0.03, every(20, 20 * 60)))
    blocking = send("blocking", looped(N * 0 + 60, 0.01))
    assert gate(a, slower) == {"train time a step": Outcome.REGRESSED}
    assert gate(a, same) == gate(a, blocking) == {"train time a step": Outcome.PASSED}


def test_slower_step_is_excused_only_by_a_faster_whole(send, gate):
    a = send("a", looped([50] * 100, 50))
    assert gate(a, send("moved", looped([70] * 100, 1))) == {"train time a step": Outcome.PASSED}
    assert gate(a, send("hidden", looped([70] * 100, 30))) == {
        "train time a step": Outcome.PASSED,
        "train p50 step time": Outcome.REGRESSED,
    }


def test_rank_that_waits_for_anothers_checkpoint_has_a_pause_too(send, query):
    saving = every(100, 3000)
    send("r", looped(N * 0 + 50, 30 + saving, wait_ms=2))
    run = send("r", looped(80 + saving, 0, wait_ms=32 + saving), worker="1")
    [pace] = summarize(query, run).pace
    assert (pace.ms_per_step, pace.between_ms, pace.sync_wait_ms) == pytest.approx((80, 15, 17))
    assert (pace.pauses, pace.pause_ms) == (5, pytest.approx(15_000))


def test_service_with_fewer_requests_is_not_slower(send, query, gate):
    a, b = (send(str(ms), looped([10] * 100, ms, phase=PHASE_INFER)) for ms in (5, 500))
    assert gate(a, b) == {"infer p50 step time": Outcome.PASSED}
    [pace] = summarize(query, b).pace
    assert (pace.ms_per_step, pace.idle_ms, pace.steps_per_second) == (10, 500, None)


def test_profilers_export_after_a_traced_step_is_not_waiting(send, query):
    steps = looped(N * 0 + 50, 1 + np.roll(every(10, 500), 1))
    for step in steps[::10]:
        step.traced = True
    assert summarize(query, send("r", steps)).pace[0].ms_per_step == 51


def test_run_without_gaps_is_compared_by_its_steps_alone(send, query, gate):
    old, new = send("old", timed([50] * 100)), send("new", looped([50] * 100, 200))
    assert summarize(query, old).pace == ()
    assert gate(old, new) == {"train p50 step time": Outcome.PASSED}
    assert "only B has the time between steps" in compare_runs(query, old, new).notes[0]


@pytest.mark.parametrize("gathered", [False, True], ids=["short", "long"])
def test_throughput_adds_up_workers_and_micro_batches(pipeline, send, query, monkeypatch, gathered):
    if gathered:
        monkeypatch.setattr("stepwatch.reports.pace.MOST_SINGLE_STEPS", 100)
    batches = [{"samples": 8, "tokens": 1000}] * 2 + [{"samples": np.nan}]
    for worker in "012":
        run = send("r", looped([40] * 100, 10), worker=worker, logs=batches)
    refresh_rollups(pipeline.store)
    [pace] = summarize(query, run).pace
    rates = (pace.steps_per_second, pace.samples_per_second, pace.tokens_per_second)
    assert rates == pytest.approx((20, 20 * 16 * 3, 20 * 2000 * 3))


def test_counts_logged_in_some_steps_stand_for_the_rest(send, query):
    steps = looped([40] * 100, 10)
    send("r", steps)
    run = send("r", steps[::10], logs=[{"samples": 8}])
    assert summarize(query, run).pace[0].samples_per_second == pytest.approx(160)


def test_worker_that_replaces_another_adds_no_throughput(send, query):
    for worker, seconds in (("first", 0), ("second", 600)):
        steps = looped([40] * 100, 10, seconds=seconds)
        run = send("r", steps, worker=worker, logs=[{"samples": 8}])
    assert summarize(query, run).pace[0].samples_per_second == pytest.approx(160)


def test_runs_with_different_batches_are_judged_by_throughput(send, query, gate):
    a = send("a", looped([100] * 100, 0), logs=[{"samples": 32}])
    b = send("b", looped([130] * 100, 0), logs=[{"samples": 64}])
    assert gate(a, b) == {"train time a sample": Outcome.PASSED}
    assert gate(b, a) == {"train time a sample": Outcome.REGRESSED}
    [change] = compare_runs(query, a, b).section("throughput")
    assert (change.a, change.b) == pytest.approx((320, 64 / 0.13))
    assert (change.verdict, change.is_worse) == (Verdict.HIGHER, False)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("ms", [0, 5])
def test_run_of_a_few_steps_has_a_pace(send, query, gate, count, ms):
    run = send("r", looped([ms] * count, ms), logs=[{"samples": 1}])
    assert [pace.ms_per_step for pace in summarize(query, run).pace] == [2 * ms] * (count > 1)
    assert set(gate(run, run).values()) == {Outcome.PASSED}
