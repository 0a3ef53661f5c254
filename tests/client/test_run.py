import sys

import numpy as np
import pytest

import stepwatch
from stepwatch.client.host_memory import find_limit_bytes
from tests.support.programs import DATA

TRACE = (DATA / "mlp_bfc-infer-step1.pb").read_bytes()
STEPS = "SELECT phase, step, traced FROM steps ORDER BY step_id"


@pytest.fixture(autouse=True)
def to_the_pipeline(isolated, pipeline, monkeypatch):
    monkeypatch.setenv("STEPWATCH_DATA", str(pipeline.store.folder))


def stored(pipeline, sql):
    pipeline.drain()
    return pipeline.tuples(sql)


def test_steps_are_numbered_within_each_phase(pipeline):
    with stepwatch.init("job") as run:
        for phase, number in [(None, None), ("Eval", None), ("train", np.int64(10)), (None, None)]:
            with run.step(phase, number):
                pass
    assert [row[:2] for row in stored(pipeline, STEPS)] == [
        ("train", 0),
        ("infer", 0),
        ("train", 10),
        ("train", 11),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a resettable high-water mark")
def test_peak_holds_a_spike_inside_the_step_and_forgets_it_after(pipeline):
    with stepwatch.init("job") as run:
        for size in (200 << 20, 0):
            with run.step():
                np.ones(size, np.uint8)
    [spike, calm] = stored(
        pipeline, "SELECT peak_bytes - held_bytes, method FROM step_memory ORDER BY step"
    )
    assert spike[0] > 180 << 20 > 20 << 20 > calm[0]
    assert spike[1] == "high_water_mark"


def test_trace_joins_its_step_whenever_it_is_logged(pipeline):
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
    assert stored(pipeline, STEPS) == [
        ("train", 0, True),
        ("train", 1, True),
        ("infer", 0, True),
        ("infer", 1, False),
        ("train", 7, True),
        ("train", 100, True),
    ]


def test_exception_passes_through_and_fails_the_run(pipeline):
    with pytest.raises(MemoryError), stepwatch.init("job", tags={"lr": 0.1}) as run, run.step():
        raise MemoryError("no room")
    assert stored(pipeline, "SELECT status, error, tags FROM runs") == [
        ("failed", "MemoryError: no room", {"lr": "0.1"})
    ]
    assert len(stored(pipeline, STEPS)) == 1


def test_mistakes_warn_once_and_never_raise(pipeline, caplog):
    with stepwatch.init("job") as run:
        for _ in range(2):
            with run.step(phase="warmup", step="first"):
                run.log_step_stats(object())
                run.log_step_stats(b"junk")
    assert stored(pipeline, STEPS) == [("train", 0, False), ("train", 1, False)]
    assert len(caplog.records) == 4


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/memory.max": "4096\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/box\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "4096\n",
        },
    ],
)
def test_limit_is_the_tightest_cgroups(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert find_limit_bytes(tmp_path) == 4096
