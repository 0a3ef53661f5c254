import threading
from functools import partial

import numpy as np
import pytest

from stepwatch.queries.guard import Limits, run_query
from stepwatch.reports.comparison import compare_runs
from stepwatch.reports.noise import Estimate, Verdict, level_noise, t_quantile
from stepwatch.reports.runs import find_run, side_by_side
from stepwatch.reports.thresholds import Outcome, Thresholds, check_thresholds
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, Memory
from tests.reports import made_up
from tests.reports.made_up import op, operation, timed
from tests.support.pipeline import make_step


@pytest.fixture
def send(pipeline, query):
    return partial(made_up.send, pipeline, query)


def outcomes(comparison, **thresholds):
    return [check.outcome for check in check_thresholds(comparison, Thresholds(**thresholds))]


def verdicts(comparison, section):
    return {change.name: change.verdict for change in comparison.section(section)}


@pytest.mark.parametrize(
    ("tail", "freedom", "printed"), [(0.005, 4, 4.604), (0.005, 18, 2.878), (0.0005, 7, 5.408)]
)
def test_t_quantile_agrees_with_the_printed_table(tail, freedom, printed):
    assert t_quantile(tail, freedom) == pytest.approx(printed, rel=0.02)


def test_autocorrelated_times_are_seldom_called_a_change():
    random = np.random.default_rng(0)
    times = random.normal(size=(400, 600))
    for step in range(1, 400):
        times[step] += 0.95 * times[step - 1]
    runs = [Estimate.median_of((100 + run).tolist()) for run in times.T]
    pairs = list(zip(runs[::2], runs[1::2], strict=True))
    assert sum(abs(b.value - a.value) > level_noise(a, b, drift=0) for a, b in pairs) <= 9


def test_warm_up_and_traced_steps_are_not_a_slowdown(send, query):
    a = send("a", timed([10] * 100))
    send("b", timed([900] * 5 + [10] * 95) + timed([50] * 200, traced=True))
    b = send("b", timed([900] + [10] * 9), worker="1")
    comparison = compare_runs(query, a, b)
    assert [(c.detail, c.change) for c in comparison.section("latency")] == [("untraced", 0)] * 3
    assert outcomes(comparison, p50_percent=0, p95_percent=0) == [Outcome.PASSED] * 2


def test_regression_must_exceed_both_threshold_and_noise(send, query):
    a, b = send("a", timed([100] * 50)), send("b", timed([104] * 50))
    assert outcomes(compare_runs(query, a, b), p50_percent=2) == [Outcome.INCONCLUSIVE]
    steady = compare_runs(query, a, b, drift_percent=1)
    assert outcomes(steady, p50_percent=2) == [Outcome.REGRESSED]
    assert outcomes(steady, p50_percent=5) == [Outcome.PASSED]
    assert outcomes(steady) == []


def test_periodic_stall_in_a_sampled_run_shows_in_the_tail_alone(send, query):
    a = send("a", timed([10] * 500))
    b = send("b", timed(([10] * 7 + [80]) * 1300))
    comparison = compare_runs(query, a, b)
    assert 4000 < comparison.changes[0].count_b < 6000
    assert outcomes(comparison, p50_percent=9, p95_percent=9) == [Outcome.PASSED, Outcome.REGRESSED]


def test_with_one_step_noise_is_unknown_and_the_threshold_decides(send, query):
    comparison = compare_runs(query, send("a", timed([10], [5])), send("b", timed([20], [5])))
    assert {(c.verdict, c.noise) for c in comparison.changes} == {(Verdict.UNJUDGED, None)}
    assert "noise cannot be judged" in comparison.notes[-1]
    assert outcomes(comparison, p50_percent=9, peak_percent=9) == [
        Outcome.REGRESSED,
        Outcome.PASSED,
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"traced": True, "peaks": [5] * 9},
        {"phase": PHASE_INFER, "peaks": [5] * 9},
    ],
)
def test_gate_with_nothing_comparable_fails(send, query, fields):
    a, b = send("a", timed([10] * 9, [5] * 9)), send("b", timed([10] * 9, **fields))
    checks = check_thresholds(compare_runs(query, a, b), Thresholds(9, 9, 9))
    assert [(c.outcome, c.fails) for c in checks] == [(Outcome.NOTHING_TO_COMPARE, True)] * 3


def test_lower_bound_is_not_compared_with_a_real_peak(send, query):
    bound = [Memory(allocator="host", peak_bytes=1, method="lower_bound")]
    comparison = compare_runs(
        query, send("a", timed([1], [50])), send("b", timed([1], memory=bound))
    )
    assert outcomes(comparison, peak_percent=9) == [Outcome.NOTHING_TO_COMPARE]


def test_spike_and_leak_are_regressions_and_jitter_is_not(send, query):
    random = np.random.default_rng(1)
    shapes = {"a": 0, "same": 0, "spike": np.eye(100)[40] * 500, "leak": np.arange(100) * 5}
    runs = {
        name: send(name, timed([1] * 100, (random.normal(1000, 30, 100) + added).astype(int)))
        for name, added in shapes.items()
    }
    assert [
        verdicts(compare_runs(query, runs["a"], runs[name]), "memory")["host"]
        for name in ("same", "spike", "leak")
    ] == [Verdict.WITHIN_NOISE, Verdict.HIGHER, Verdict.HIGHER]


def test_one_small_tensor_more_at_every_peak_is_noise(send, query):
    a, b, c = (send(str(kib), timed([1] * 9, [kib << 10] * 9)) for kib in (2304, 2560, 4096))
    assert outcomes(compare_runs(query, a, b), peak_percent=5) == [Outcome.INCONCLUSIVE]
    assert outcomes(compare_runs(query, a, c), peak_percent=5) == [Outcome.REGRESSED]


def test_changed_ops_are_picked_from_hundreds_of_noisy_ones(send, query):
    random = np.random.default_rng(2)

    def run(name, *extra):
        noisy = random.lognormal(0, 0.3, (30, 300))
        ops = [[*(op(f"n{i}", ms) for i, ms in enumerate(row)), *extra] for row in noisy]
        return send(name, timed([400] * 30), ops)

    a = run("a", op("conv", 1, 100), op("conv", 20, kernel=True), op("old", 2), op("tiny", 0.001))
    b = run("b", op("conv", 9, 900), op("conv", 35, kernel=True), op("new", 3), op("tiny", 0.02))
    comparison = compare_runs(query, a, b)
    assert [(c.lane, c.name, c.a, c.b, c.verdict) for c in comparison.section("op_time")] == [
        ("kernel", "conv", 20, 35, Verdict.HIGHER),
        ("host", "conv", 1, 9, Verdict.HIGHER),
        ("host", "new", None, 3, Verdict.ADDED),
        ("host", "old", 2, None, Verdict.REMOVED),
    ]
    assert [(c.name, c.change) for c in comparison.section("op_memory")] == [("conv", 800)]


def test_lane_or_bytes_that_one_run_did_not_record_are_no_change(send, query):
    a = send("a", timed([9]), [[op("conv", 1)]])
    b = send("b", timed([9]), [[op("conv", 1, 64), op("conv", 8, kernel=True)]])
    assert {change.section for change in compare_runs(query, a, b).changes} == {"latency"}


def test_operation_that_runs_more_often_accounts_for_the_slowdown(send, query):
    def run(name, loads):
        # The numbers repeat, as after a restore.
        steps = timed([10 + 5 * loads] * 40)
        for step in steps:
            step.number %= 20
        each = [("forward", 10)] + [("load", 5)] * loads
        return send(name, steps, operations=[operation(*e, step) for step in steps for e in each])

    changes = compare_runs(query, run("a", 1), run("b", 3)).section("operation")
    assert [(c.name, c.change, c.verdict) for c in changes] == [
        ("load", 10, Verdict.HIGHER),
        ("forward", 0, Verdict.WITHIN_NOISE),
    ]


def test_service_without_steps_is_gated_on_its_operations(send, query):
    a, b = (
        send(name, operations=[operation("predict", ms, seconds=n) for n in range(30)])
        for name, ms in (("a", 10), ("b", 20))
    )
    assert outcomes(compare_runs(query, a, b), p50_percent=50) == [Outcome.REGRESSED]
    assert outcomes(compare_runs(query, b, a), p50_percent=50) == [Outcome.PASSED]


def test_work_side_by_side_overlaps_and_passes_on_a_failure():
    both = threading.Barrier(2, timeout=30)
    assert sorted(side_by_side(both.wait, both.wait)) == [0, 1]
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda: 1, lambda: 1 / 0)


def test_long_runs_peaks_come_out_the_same_from_their_rollups(pipeline, monkeypatch):
    for run, spike in (("a", 1 << 30), ("b", 1 << 31)):
        steps = [
            make_step(n, n * 30, spike if n == 33 else 1 << 29, duration_nanos=5) for n in range(60)
        ]
        pipeline.send_steps(steps, Origin("job", run, "0"))
    refresh_rollups(pipeline.store)

    def query(sql, params):
        asked.append(sql)
        return run_query(pipeline.store, sql, params, Limits(60, 1000)).table

    asked = []
    runs = [find_run(query, name) for name in "ab"]
    from_steps = compare_runs(query, *runs).section("memory")
    monkeypatch.setattr("stepwatch.reports.latency.MOST_SORTED_ROWS", 10)
    asked.clear()
    assert compare_runs(query, *runs).section("memory") == from_steps
    assert not any("step_memory" in sql for sql in asked)
    assert [change.change for change in from_steps] == [1 << 30]
