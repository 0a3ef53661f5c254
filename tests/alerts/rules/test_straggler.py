import pytest

from stepwatch.alerts.rules.straggler import Straggler
from tests.alerts.rules.test_rules import EPISODES, at, replayed
from tests.alerts.simulated_jobs import find_alerts, loop, send, synchronous, without

DATA, STEPS, BOTH = "between its steps, waiting on its data", "in its steps", "both in its steps"
MEASURED = {"everything": (), "no wait": ("sync_wait",), "only starts": ("sync_wait", "gap")}

sizes = pytest.mark.parametrize("ranks", [2, 3, 8])
measures = pytest.mark.parametrize("missing", MEASURED.values(), ids=MEASURED)


def blamed(workers, phase="train"):
    alerts = find_alerts(Straggler(), workers, phase)
    return [
        (int(alert.worker), where)
        for alert in alerts
        for where in (DATA, STEPS, BOTH)
        if f"is slow {where}" in alert.summary
    ]


def on(slow_rank, ms, period=1):
    return lambda n, rank: ms if rank == slow_rank and n % period == 0 else 0


def shift(workers, rank, ms):
    workers[rank] = [step._replace(start=step.start + ms) for step in workers[rank]]
    return workers


@sizes
@measures
@pytest.mark.parametrize("period", [1, 4, 8])
def test_slow_loader_is_blamed_on_its_rank(ranks, missing, period):
    workers = synchronous(ranks, load=on(1, 60 * period, period))
    assert blamed(without(workers, *missing)) == [(1, DATA)]


@sizes
@measures
def test_slow_work_is_blamed_only_where_the_wait_was_measured(ranks, missing):
    workers = without(synchronous(ranks, work=on(1, 60)), *missing)
    assert blamed(workers) == ([] if missing else [(1, STEPS)])


@sizes
@measures
def test_slow_work_is_not_taken_for_the_others_loaders_if_ranks_meet_between_steps(ranks, missing):
    workers = synchronous(ranks, work=on(1, 60), meet="between steps")
    assert blamed(without(workers, *missing)) == [(1, STEPS)]


@pytest.mark.parametrize(("place", "where"), [("load", DATA), ("work", STEPS)])
def test_rank_must_slow_the_job_by_the_ratio(place, where):
    assert blamed(synchronous(3, **{place: on(1, 4)})) == []
    assert blamed(synchronous(3, **{place: on(1, 8)})) == [(1, where)]


@measures
def test_one_quick_loader_is_not_blamed_for_its_long_steps(missing):
    workers = synchronous(3, load=lambda n, rank: 60 * (rank > 0))
    assert blamed(without(workers, *missing)) == [(1, DATA), (2, DATA)]


@sizes
@measures
@pytest.mark.parametrize("period", [10, 25, 100])
@pytest.mark.parametrize("place", ["load", "work"])
def test_rank_0_may_log_and_save_now_and_then(ranks, missing, period, place):
    assert blamed(without(synchronous(ranks, **{place: on(0, 2000, period)}), *missing)) == []


@measures
def test_checkpoints_on_rank_0_hide_no_slow_loader(missing):
    workers = synchronous(3, load=lambda n, rank: on(0, 2000, 50)(n, rank) + on(1, 60)(n, rank))
    assert blamed(without(workers, *missing)) == [(1, DATA)]


@measures
def test_rank_that_waits_for_two_others_pauses_is_not_blamed(missing):
    workers = synchronous(3, load=lambda n, rank: 500 * (n % 10 == 5 * rank))
    assert blamed(without(workers, *missing)) == []


@sizes
@measures
def test_accumulation_puts_most_of_the_wait_for_data_inside_the_step(ranks, missing):
    workers = synchronous(ranks, load=on(1, 30), work=on(1, 90))
    assert blamed(without(workers, *missing)) == ([] if missing else [(1, BOTH)])


@sizes
@pytest.mark.parametrize("work", [0, 90])
def test_rank_that_waits_for_buffers_is_not_blamed(ranks, work):
    def inside(n, rank):
        return work * (rank < 2)

    found = blamed(synchronous(ranks, load=on(1, 60), work=inside, early=[0]))
    assert {rank for rank, _ in found} <= {1}
    assert found or work


@measures
@pytest.mark.parametrize("skew", [-3_600_000, -200, 200, 3_600_000])
def test_clock_that_is_off_blames_no_healthy_rank(missing, skew):
    workers = shift(synchronous(2, load=on(1, 60)), 0, skew)
    assert blamed(without(workers, *missing)) == ([] if missing else [(1, DATA)])


def test_ranks_that_traced_different_steps_are_still_compared():
    workers = without(synchronous(2, load=on(1, 60)), "sync_wait")
    del workers[0][30], workers[1][:7]
    assert blamed(workers) == [(1, DATA)]


@sizes
@pytest.mark.parametrize("missing", [(), ("gap",)])
@pytest.mark.parametrize(("step", "gap", "where"), [(90, 0, STEPS), (0, 90, DATA)])
def test_independent_worker_is_blamed_though_the_others_finish_early(
    ranks, missing, step, gap, where
):
    workers = [loop(200, lambda n: 10, lambda n: 1, seed=rank) for rank in range(ranks - 1)]
    workers.append(loop(200, lambda n: 10 + step, lambda n: 1 + gap))
    assert blamed(without(workers, *missing)) == [(ranks - 1, where)]


def test_service_is_blamed_for_its_steps_and_not_for_being_idle():
    def replicas(step, gap):
        return [loop(2000, lambda n: 10, lambda n: 50), loop(300, lambda n: step, lambda n: gap)]

    assert blamed(replicas(10, 300), "infer") == []
    assert blamed(replicas(30, 30), "infer") == [(1, STEPS)]


@sizes
def test_ranks_that_evaluate_together_are_not_blamed_for_waiting(ranks):
    assert blamed(synchronous(ranks, load=on(1, 60)), "infer") == []


def test_worker_that_has_left_holds_up_no_alert():
    workers = synchronous(3, load=lambda n, rank: 600 * (rank == 1 and n >= 100), count=400)
    del workers[2][50:]
    assert blamed(workers) == [(1, DATA)]


def test_live_passes_agree_with_a_backtest_though_ranks_report_apart(pipeline):
    def load(n, rank):
        return 60 * (n >= 360 or (rank == 1 and 100 <= n < 240))

    workers = synchronous(3, load=load, count=460)
    for first in range(0, 460, 115):
        for rank, steps in enumerate(workers):
            send(pipeline, rank, steps[first : first + 115])
            if rank != 1:
                pipeline.evaluate(at(first))
                pipeline.alerts.save()
                pipeline.restart_alerts()
    live = [row for row in pipeline.tuples(EPISODES) if row[0] == "straggler"]
    assert live == replayed(pipeline, "straggler") == [("straggler", "1", "resolved", 159, 299)]
