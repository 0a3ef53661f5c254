import numpy as np
import pytest

from stepwatch.errors import BadInputError
from stepwatch.reports.costs import Grouping, costliest_ops
from stepwatch.reports.memory import memory_curves
from stepwatch.reports.runs import find_run, list_runs
from stepwatch.reports.summary import summarize
from stepwatch.terminal import sparkline
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, Memory
from tests.reports.made_up import op, operation, send, timed
from tests.support.pipeline import make_step


def test_runs_are_listed_newest_first_and_names_are_matched_whole(pipeline, query):
    for at, (job, run) in enumerate([("a", "b/c"), ("a/b", "c"), ("x", "c"), ("x", "100%_'")]):
        send(pipeline, query, run, [make_step(0, at)], job=job)
    listed = list_runs(query, limit=2)
    assert ([run.name for run in listed.runs], listed.matches) == (["x/100%_'", "x/c"], 4)
    assert [run.run for run in list_runs(query, job="a").runs] == ["b/c"]
    assert list_runs(query, status="failed").runs == ()
    assert find_run(query, "b/c").job == "a"
    assert find_run(query, "x/c").job == find_run(query, "100%_'").job == "x"
    assert find_run(query, "a/b/c", job="a/b").run == "c"
    with pytest.raises(BadInputError, match="'c' of the job 'a/b', 'b/c' of the job 'a'"):
        find_run(query, "a/b/c")
    with pytest.raises(BadInputError, match="no run 'x/cc'; the nearest are 'x/c'"):
        find_run(query, "x/cc")


def test_latency_is_split_by_phase_and_tracing_and_names_the_slow_worker(pipeline, query):
    durations = np.random.default_rng(0).integers(10, 90, 200).tolist()
    send(pipeline, query, "r", timed(durations) + timed([500], traced=True))
    send(pipeline, query, "r", [make_step(phase=PHASE_INFER)])
    run = send(pipeline, query, "r", timed([99] * 10), worker="7")
    untraced, traced, infer = summarize(query, run).latency
    expected = np.quantile(durations + [99] * 10, [0.5, 0.95, 0.99], method="inverted_cdf")
    assert [untraced.p50_ms, untraced.p95_ms, untraced.p99_ms] == expected.tolist()
    assert (untraced.slowest_worker, untraced.slowest_worker_p50_ms) == ("7", 99)
    assert (traced.steps, traced.max_ms) == (1, 500)
    assert (infer.phase, infer.steps, infer.p50_ms) == ("infer", 1, None)


@pytest.mark.parametrize("count", [300, 21_000])
def test_curve_keeps_a_spike_of_one_step_on_one_worker(pipeline, query, count):
    peaks = [100] * count
    peaks[count * 53 // 100] = 900
    send(pipeline, query, "r", timed([1] * count, peaks))
    run = send(pipeline, query, "r", timed([1] * 300, [50] * 300), worker="1")
    [curve] = memory_curves(query, run, points=10)
    assert (curve.steps, curve.peak_bytes) == (count + 300, 900)
    assert sparkline(curve.curve_bytes) == "▁▁▁▁▁█▁▁▁▁"


def test_unknown_peak_is_a_gap(pipeline, query):
    unknown = make_step(1, 1, memory=[Memory(allocator="host", held_bytes=5)])
    run = send(pipeline, query, "r", [make_step(0, 0, 10), unknown, make_step(2, 2, 20)])
    [curve] = memory_curves(query, run)
    assert (curve.curve_bytes, curve.limit_bytes) == ((10, None, 20), None)
    assert sparkline(curve.curve_bytes) == "▁·█"


def test_ops_leave_out_warm_up_and_keep_lanes_apart(pipeline, query):
    steady = [op("conv", 1, 64), op("conv", 30, kernel=True), op("add", 1.5), op("add", 1.5)]
    steps = timed([900, 40, 40])
    calls = [operation("load", 4, step) for step in steps]
    run = send(pipeline, query, "r", steps, [[op("compile", 800)], steady, steady], calls)
    summary = summarize(query, run)
    assert [(c.lane, c.node, c.ms_per_step, c.lane_percent) for c in summary.ops_by_time] == [
        ("kernel", "conv", 30, 100),
        ("host", "add", 3, 75),
        ("host", "conv", 1, 25),
    ]
    assert [(c.node, c.bytes_per_step) for c in summary.ops_by_memory] == [("conv", 64)]
    assert [(c.operation, c.calls, c.total_ms) for c in summary.operations] == [("load", 3, 12)]
    by_type, _ = costliest_ops(query, run, by=Grouping.TYPE)
    assert [(c.op_type, c.ms_per_step) for c in by_type] == [("Kind", 30), ("Kind", 4)]


def test_leaking_run_shows_its_alert_and_no_other_runs(pipeline, query):
    leaking = send(pipeline, query, "leak", timed([1] * 600, [(500 + n) << 20 for n in range(600)]))
    healthy = send(pipeline, query, "flat", timed([1] * 600, [500 << 20] * 600))
    pipeline.evaluate(leaking.last_seen_at)
    assert [(a.state, a.allocator) for a in summarize(query, leaking).alerts] == [
        ("firing", "host")
    ]
    assert summarize(query, healthy).alerts == ()
