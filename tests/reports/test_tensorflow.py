import pytest

import stepwatch
from stepwatch.reports.comparison import compare_runs
from stepwatch.reports.noise import Verdict
from stepwatch.reports.runs import find_run
from stepwatch.reports.thresholds import Thresholds, check_thresholds
from tests.reports.workload import PLANTED_BYTES, Trainer


def test_planted_faults_are_found_and_the_same_code_passes(tf1, pipeline, query, monkeypatch):
    monkeypatch.setenv("STEPWATCH_DATA", str(pipeline.transport.data))
    plants = {"base": None, "same": None, "slow": "slow op", "large": "large tensor"}
    trainers = [Trainer(tf1, stepwatch.init("mlp", run=run), p) for run, p in plants.items()]
    # Taking turns gives every run the same share of whatever else the machine is doing.
    for number in range(60):
        for trainer in trainers:
            trainer.step(traced=number % 2 == 1)
    for trainer in trainers:
        trainer.close()
    pipeline.drain()
    same, slow, large = (
        compare_runs(query, find_run(query, "base"), find_run(query, run))
        for run in ("same", "slow", "large")
    )

    def failures(comparison, thresholds):
        return [c.message for c in check_thresholds(comparison, thresholds) if c.fails]

    assert failures(same, Thresholds(p50_percent=100, peak_percent=25)) == []
    assert same.section("op_memory") == ()

    [failure] = failures(slow, Thresholds(p50_percent=100))
    assert failure.startswith("train p50 step time")
    culprit = slow.section("op_time")[0]
    assert (culprit.name, culprit.detail, culprit.verdict) == ("planted", "Svd", Verdict.ADDED)
    assert [(c.name, c.verdict) for c in slow.section("operation")] == [("update", Verdict.HIGHER)]

    assert failures(large, Thresholds(peak_percent=25))
    culprit = large.section("op_memory")[0]
    assert (culprit.name, culprit.change) == ("planted", pytest.approx(PLANTED_BYTES, rel=0.01))
