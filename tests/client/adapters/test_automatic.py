"""The steps that the automatic hooks find in plain PyTorch loops."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.pipeline import Pipeline
from tests.support.programs import ROOT, torch_python

PROGRAM = Path(__file__).parent / "programs" / "torch_loops.py"
WAIT_MS = 30
COMPILED = ("compiled_model", "compiled_step", "compiled_optimizer", "compiled_loop")


class Loops:
    def __init__(self, pipeline):
        self.pipeline, folder = pipeline, pipeline.store.folder
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("STEPWATCH_")} | {
            "PYTHONPATH": str(ROOT / "services"),
            "STEPWATCH_DATA": str(folder),
            "STEPWATCH_SPOOL": str(folder / "spool"),
        }
        self.returned, self.errors = self.run()
        pipeline.drain()

    def run(self, *arguments):
        done = subprocess.run(
            [torch_python(), PROGRAM, *arguments],
            env=self.env,
            cwd=self.pipeline.store.folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    def steps(self, job):
        return self.pipeline.rows("FROM steps WHERE job = $job ORDER BY started_at", job=job)

    def phases(self, job):
        return "".join(step["phase"][0] for step in self.steps(job))

    def logged(self, job, name="loss"):
        sql = "SELECT step, value FROM metrics WHERE job = $job AND name = $name ORDER BY step"
        return self.pipeline.tuples(sql, job=job, name=name)


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    with closing(Pipeline(tmp_path_factory.mktemp("loops"))) as pipeline:
        yield Loops(pipeline)


@pytest.mark.parametrize(
    ("job", "phases"),
    [
        ("slow_loader", "tttt"),
        ("accumulation", "ttt"),
        ("evaluation", "iii" + "ttiii" * 3 + "iii"),
        ("evaluation_while_accumulating", "iitii" * 2),
        ("no_loader", "tttt"),
        ("preloaded", "tttttt"),
        ("prefetched", "tttt"),
        ("accelerated", "ttiii" * 2),
        ("gan", "tttt"),
        ("gan_with_no_loader", "tttt"),
        ("wrapped_optimizer", "tttt"),
        ("failing_optimizer", "tttt"),
        ("scaler", "tttt"),
        ("lbfgs", "tttt"),
        ("default_device", "tttt"),
        ("scripted", "tttt"),
        *((job, "tttt") for job in COMPILED),
    ],
)
def test_steps_and_losses_are_the_loops_own(loops, job, phases):
    losses = loops.returned[job]["losses"] if job in COMPILED else loops.returned[job]
    assert sorted(loops.phases(job)) == sorted(phases)
    if job != "evaluation_while_accumulating":
        assert loops.phases(job) == phases
    for phase in ("train", "infer"):
        numbers = [step["step"] for step in loops.steps(job) if step["phase"] == phase]
        assert numbers == list(range(len(numbers)))
    assert loops.logged(job) == [(step, pytest.approx(loss)) for step, loss in enumerate(losses)]


@pytest.mark.parametrize(
    ("job", "batches"), [("slow_loader", 1), ("accumulation", 3), ("no_loader", 1)]
)
def test_work_is_in_the_step_and_waiting_is_in_the_gap(loops, job, batches):
    steps = loops.steps(job)
    assert min(step["duration_ms"] for step in steps) >= batches * WAIT_MS / 3
    assert min(step["gap_ms"] for step in steps[1:]) >= batches * WAIT_MS
    wall_ms = (steps[-1]["started_at"] - steps[0]["started_at"]).total_seconds() * 1000
    parts = [step["duration_ms"] for step in steps[:-1]] + [step["gap_ms"] for step in steps[1:]]
    assert sum(parts) == pytest.approx(wall_ms, rel=0.2)


def test_second_optimizer_has_a_loss_of_its_own(loops):
    for job in ("gan", "gan_with_no_loader"):
        assert [step for step, _ in loops.logged(job, "loss_2")] == [1, 3]


def test_automatic_steps_stop_at_the_programs_first_own_step(loops):
    assert [step["step"] for step in loops.steps("own_steps")] == [0, 1, 2, 3]
    assert [step for step, _ in loops.logged("own_steps")] == [0, 1]


def test_process_that_only_loads_data_is_no_worker(loops):
    assert loops.pipeline.rows("FROM workers WHERE job = 'only_loading'") == []


def test_fault_of_ours_is_one_warning(loops):
    assert len(loops.returned["broken_client"]) == 4
    [warning] = [line for line in loops.errors.splitlines() if "stepwatch:" in line]
    assert "an adapter failed" in warning


def test_results_and_compilation_are_as_without_the_hooks(loops):
    bare, _ = loops.run("--bare")
    assert bare == {job: loops.returned[job] for job in bare}


def test_installing_imports_no_framework_and_leaves_loaders_as_they_were(tmp_path):
    (tmp_path / "torch.py").write_text("loader = type(__loader__).__name__")
    program = """if True:
        import importlib.util, sys
        from stepwatch.client.adapters.automatic import install
        install(lambda: sys.exit("no step was taken"))
        assert importlib.util.find_spec("torch").loader.get_filename().endswith("torch.py")
        assert not {"torch", "keras", "transformers", "lightning"} & set(sys.modules)
        import torch
        print(torch.loader, type(torch.__spec__.loader).__name__)"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.split() == ["SourceFileLoader"] * 2
