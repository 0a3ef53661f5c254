from functools import partial

import numpy as np
import pytest

from stepwatch.reports.comparison import compare_runs
from stepwatch.reports.headline import write_headline
from stepwatch.reports.latency import count_steps
from stepwatch.reports.runs import find_run
from stepwatch.reports.workers import Block, compare_workers
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER
from tests.reports import made_up
from tests.reports.made_up import looped, op, operation, send_workers, timed
from tests.support.pipeline import make_step


@pytest.fixture
def send(pipeline, query):
    return partial(made_up.send, pipeline, query)


@pytest.fixture
def sum_up(query):
    def sum_up(a, b):
        headline = write_headline(compare_runs(query, a, b))
        return headline.text, headline.tone

    return sum_up


def test_op_that_hardly_moves_the_step_is_named(send, sum_up):
    def run(name, **ms):
        ms = {"matmul": 95.9, "norm": 4} | ms
        ops = [op(node, time) for node, time in ms.items() if time] + [op("cast", 0.1, kernel=True)]
        return send(name, timed([sum(ms.values())] * 30), [ops] * 30)

    base, doubled = run("base"), run("doubled", norm=8)
    assert sum_up(base, doubled) == ("In B, op norm takes 100% longer", "bad")
    assert sum_up(doubled, base) == ("In B, op norm takes 50% less time", "good")
    assert sum_up(base, run("added", clip=4)) == ("In B, op clip is new (4.00 ms a step)", "bad")
    assert sum_up(base, run("slow", norm=40))[0] == "B is slower; op norm takes 900% longer"
    assert sum_up(base, run("renamed", norm=0, norm_1=4)) == (
        "No change overall, but some figures below differ",
        "",
    )


def test_operation_is_named_unless_it_is_a_sliver_of_the_step(send, sum_up):
    def run(name, load_ms, log_ms):
        steps, each = timed([100] * 30), [("load", load_ms), ("log", log_ms)]
        return send(name, steps, operations=[operation(*e, step) for step in steps for e in each])

    base = run("base", 4, 0.1)
    assert sum_up(base, run("load", 8, 0.1)) == ("In B, operation load takes 100% longer", "bad")
    assert sum_up(base, run("log", 4, 0.2))[0] == "No change overall, but some figures below differ"


def test_slower_tail_is_named_when_the_pace_hides_it(send, sum_up):
    a, b = send("a", looped([100] * 300, 1)), send("b", looped(([100] * 9 + [130]) * 30, 1))
    assert sum_up(a, b) == ("In B, the p95 step takes 30% longer", "bad")


def test_one_slow_worker_of_32_is_named(pipeline, query, sum_up):
    def run(name, slow_ms, prefix=""):
        times = {f"{prefix}{n}": slow_ms if n == 17 else 99 for n in range(32)}
        steps = {worker: looped([ms] * 40, 1) for worker, ms in times.items()}
        return send_workers(pipeline, query, name, steps)

    a, b = run("a", 99), run("b", 199)
    assert sum_up(a, b) == ("In B, worker 17 takes 100% longer", "bad")
    assert sum_up(b, a) == ("In B, worker 17 takes 50% less time", "good")
    elsewhere = run("elsewhere", 199, "node-")
    assert sum_up(a, elsewhere) == ("In B, worker node-17 takes 100% longer", "bad")
    assert sum_up(b, elsewhere) == ("No change beyond noise", "good")


def test_rank_that_the_others_wait_for_is_named_and_an_even_slowdown_names_none(
    pipeline, query, sum_up
):
    def run(name, *work_ms):
        whole = max(work_ms)
        steps = {str(n): looped([whole] * 40, 1, whole - ms) for n, ms in enumerate(work_ms)}
        return send_workers(pipeline, query, name, steps)

    base = run("base", 99, 99, 99)
    assert sum_up(base, run("one", 99, 199, 99))[0] == "B is slower; worker 1 takes 100% longer"
    assert sum_up(base, run("all", 199, 199, 199))[0] == "B is slower"


def test_replica_with_less_traffic_is_not_slower(pipeline, query):
    def run(name, *gaps_ms):
        steps = {str(n): looped([9] * 40, ms, phase=PHASE_INFER) for n, ms in enumerate(gaps_ms)}
        return send_workers(pipeline, query, name, steps)

    assert not compare_runs(query, run("a", 5, 5), run("b", 5, 500)).section("worker")


def test_noisy_runs_of_the_same_thing_show_no_change(pipeline, query, sum_up):
    random = np.random.default_rng(0)

    def run(name):
        speeds = random.normal(1, 0.01) * random.normal(1, 0.02, 16)
        steps = {
            str(n): looped(90 * speed * random.lognormal(0, 0.1, 60), random.exponential(5, 60))
            for n, speed in enumerate(speeds)
        }
        send_workers(pipeline, query, name, steps)
        ops = [[op(f"n{n}", 4 * x) for n, x in enumerate(row)] for row in noise()]
        return made_up.send(pipeline, query, name, timed([120] * 20), ops)

    noise = partial(random.lognormal, 0, 0.1, (20, 25))
    runs = [run(str(number)) for number in range(5)]
    assert {sum_up(runs[n - 1], runs[n]) for n in range(5)} == {("No change beyond noise", "good")}


@pytest.mark.parametrize(("workers", "spread"), [(2, 0.02), (8, 0.03), (32, 0.05), (256, 0.05)])
def test_workers_whose_machines_differ_by_chance_are_seldom_named(workers, spread):
    random = np.random.default_rng(1)

    def run(slow=1):
        speeds = random.lognormal(0, spread, (workers, 1))
        speeds[0] *= slow
        times = 100 * speeds * random.lognormal(0, 0.03, (workers, 10))
        return {str(n): [Block(20, ms, 1, None) for ms in row] for n, row in enumerate(times)}

    def name(b):
        return [change.name for change in compare_workers(run(), b, "train", 0.05, 10)]

    assert sum(bool(name(run())) for _ in range(50)) <= 2
    assert all("0" in name(run(slow=2)) for _ in range(5))


def test_long_run_is_read_from_its_rollups_and_its_counts_stay_exact(
    pipeline, query, sum_up, monkeypatch
):
    def send(run, worker, seconds, ms=100, **fields):
        times = {} if ms is None else {"duration_nanos": ms * 10**6}
        steps = [make_step(at, at, **times, **fields) for at in seconds]
        pipeline.send_steps(steps, Origin("job", run, worker))

    monkeypatch.setattr("stepwatch.reports.latency.MOST_SORTED_ROWS", 10)
    for run, worker, ms in (("a", "0", 100), ("a", "1", 100), ("b", "0", 100), ("b", "1", 200)):
        send(run, worker, range(0, 1800, 30), ms)
    send("a", "0", [1, 2, 3], traced=True)
    send("a", "0", [4, 5], ms=None)
    send("a", "0", [6], phase=PHASE_INFER, traced=True)
    a, b = (find_run(query, name) for name in "ab")
    assert sum_up(a, b)[0].endswith("worker 1 takes 100% longer")
    refresh_rollups(pipeline.store)
    assert sum_up(a, b)[0].endswith("worker 1 takes 100% longer")
    assert count_steps(query, a) == {"train": {False: 120, True: 3}, "infer": {True: 1}}
    # One step is late and one is new, and neither is rolled up.
    send("a", "0", [901, 2000])
    assert count_steps(query, a) == {"train": {False: 122, True: 3}, "infer": {True: 1}}
