import numpy as np
import pytest

import stepwatch
from tests.support.programs import DATA

TRACE = (DATA / "mlp_bfc-infer-step1.pb").read_bytes()
STEPS = "SELECT phase, step, traced FROM steps ORDER BY step_id"


def test_steps_are_numbered_within_each_phase(stored):
    with stepwatch.init("job") as run:
        for phase, number in [(None, None), ("Eval", None), ("train", np.int64(10)), (None, None)]:
            with run.step(phase, number):
                pass
    assert [row[:2] for row in stored(STEPS)] == [
        ("train", 0),
        ("infer", 0),
        ("train", 10),
        ("train", 11),
    ]


def test_trace_joins_its_step_whenever_it_is_logged(stored):
    with stepwatch.init("job") as run:
        with run.step():
            run.log_step_stats(TRACE)
        with run.step():
            pass
        run.log_step_stats(TRACE)
        for _ in range(2):
            with run.step("infer"):
                pass
        run.log_step_stats(TRACE, step=0)
        run.log_step_stats(TRACE, step=7)
        with run.step(step=7):
            pass
        run.log_step_stats(TRACE, step=100)
    assert stored(STEPS) == [
        ("train", 0, True),
        ("train", 1, True),
        ("infer", 0, True),
        ("infer", 1, False),
        ("train", 7, True),
        ("train", 100, True),
    ]


def test_exception_passes_through_and_fails_the_run(stored):
    with pytest.raises(MemoryError), stepwatch.init("job", tags={"lr": 0.1}) as run, run.step():
        raise MemoryError("no room")
    assert stored("SELECT status, error, tags FROM runs") == [
        ("failed", "MemoryError: no room", {"lr": "0.1"})
    ]
    assert len(stored(STEPS)) == 1


def test_mistakes_warn_once_and_never_raise(stored, caplog):
    with stepwatch.init("job") as run:
        for _ in range(2):
            with run.step(phase="warmup", step="first"):
                run.log_step_stats(object())
                run.log_step_stats(b"junk")
    assert stored(STEPS) == [("train", 0, True), ("train", 1, True)]
    assert stored("FROM node_stats") == []
    assert len(caplog.records) == 4


def test_arguments_beat_variables_beat_the_launcher(stored, monkeypatch):
    for name, value in {"SLURM_JOB_NAME": "s", "RANK": "3", "STEPWATCH_RUN": "r"}.items():
        monkeypatch.setenv(name, value)
    with stepwatch.init() as first, stepwatch.init("j", run="x", worker=0) as second:
        assert (first.job, first.run, first.worker) == ("s", "r", "3")
        assert (second.job, second.run, second.worker) == ("j", "x", "0")


def test_import_and_init_load_nothing_heavy(site):
    program = """
        import sys, stepwatch
        with stepwatch.init("job") as run, run.step():
            pass
        heavy = {"duckdb", "pyarrow", "numpy", "pydantic", "kafka", "grpc", "tensorflow", "torch"}
        sys.exit(sorted(heavy & set(sys.modules)) or 0)"""
    assert site.job(program).wait() == 0
