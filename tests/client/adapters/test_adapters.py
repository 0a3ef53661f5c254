"""Real Hugging Face, Lightning, Keras and torchrun jobs: unedited, and with our callbacks."""

import copy
import json
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stepwatch
from tests.support.programs import ROOT, free_port, torch_python
from tests.support.site import COMMAND

PROGRAMS = Path(__file__).parent / "programs"
QUIET = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
}
WATCHED = [*COMMAND, "run", "--job", "watched", "--"]
# Each pair is a step's number and its value.
LOGGED = """SELECT step, value FROM metrics
            WHERE worker = $worker AND phase = $phase AND name = $name ORDER BY started_at"""
STEPS = "SELECT step FROM steps WHERE worker = $worker AND phase = $phase ORDER BY started_at"


class Job:
    """A program that leaves each rank's own counts in a file, and what was stored of it."""

    def __init__(self, site, pipeline):
        self.site, self.pipeline = site, pipeline

    def run(self, *command, env=None):
        done = subprocess.run(
            list(map(str, command)),
            env=self.site.env
            | QUIET
            | {"STEPWATCH_TOPIC_PREFIX": self.pipeline.transport.prefix}
            | {"MASTER_PORT": str(free_port())}
            | (env or {}),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert "stepwatch:" not in done.stderr
        self.pipeline.drain()
        files = sorted(self.site.folder.glob("counts-*.json"))
        return [json.loads(file.read_text()) for file in files]

    def run_with_callback(self, *command):
        return self.run(*command, "--callback", env={"PYTHONPATH": str(ROOT / "services")})

    def workers(self):
        return self.pipeline.tuples("SELECT worker, status FROM workers ORDER BY worker")

    def steps(self, phase, worker="0"):
        return [step for (step,) in self.pipeline.tuples(STEPS, worker=worker, phase=phase)]

    def logged(self, name, phase="train", worker="0"):
        rows = self.pipeline.tuples(LOGGED, worker=worker, phase=phase, name=name)
        assert [step for step, _ in rows] == self.steps(phase, worker)[: len(rows)]
        return [value for _, value in rows]

    def least_gap_ms(self):
        return self.pipeline.value("SELECT min(gap_ms) FROM steps WHERE phase = 'train'")


@pytest.fixture
def job(site, pipeline):
    return Job(site, pipeline)


@pytest.mark.parametrize("way", ["unedited", "callback"])
def test_trainer_that_accumulates_evaluates_fails_and_resumes(job, way):
    command = [torch_python(), PROGRAMS / "trainer.py"]
    [counts] = job.run(*WATCHED, *command) if way == "unedited" else job.run_with_callback(*command)
    assert job.workers() == [("0", "finished")]
    # It fails in its fourth step, and goes back to the checkpoint of the second.
    assert job.steps("train") == [step - 1 for step in counts["steps"]] == [0, 1, 2, 2, 3, 4, 5]
    *finite, last = job.logged("loss")
    assert finite == pytest.approx(counts["losses"][:-1], abs=1e-3)
    assert math.isnan(last)
    assert math.isfinite(counts["losses"][-1])
    assert job.logged("samples") == [4, 4, 1, 1, 4, 4, 1]
    assert job.logged("tokens") == [samples * 8 for samples in job.logged("samples")]
    assert job.steps("infer") == list(range(counts["predictions"]))
    assert np.mean(job.logged("loss", "infer")[:2]) == pytest.approx(counts["eval_loss"])


def check_lightning(job, counts, worker):
    assert job.steps("train", worker) == [int(step) for step in counts["losses"]]
    means = [np.mean(losses) for losses in counts["losses"].values()]
    assert job.logged("loss", worker=worker) == pytest.approx(means, rel=1e-5)
    samples = [2 * len(losses) for losses in counts["losses"].values()]
    assert job.logged("samples", worker=worker) == samples
    assert job.steps("infer", worker) == list(range(counts["inferences"]))


def test_two_unedited_ranks_of_lightning(job):
    ranks = job.run(*WATCHED, torch_python(), PROGRAMS / "lightning_fit.py", "lightning", "ddp")
    assert job.workers() == [("0", "finished"), ("1", "finished")]
    assert job.pipeline.value("SELECT count(DISTINCT run) FROM steps") == 1
    for worker, counts in zip("01", ranks, strict=True):
        assert job.steps("train", worker) == list(range(counts["global_step"])) == [0, 1, 2, 3]
        check_lightning(job, counts, worker)
    assert job.pipeline.value("SELECT count(sync_wait_ms) FROM steps") >= 6


@pytest.mark.long
def test_lightning_callback_follows_its_ranks_when_they_are_spawned(job):
    program = PROGRAMS / "lightning_fit.py"
    ranks = job.run_with_callback(torch_python(), program, "lightning", "ddp_spawn")
    assert job.workers() == [("0", "finished"), ("0.0", "finished"), ("0.1", "finished")]
    for worker, counts in zip(("0.0", "0.1"), ranks, strict=True):
        check_lightning(job, counts, worker)


def test_lightning_callback_that_fails_and_resumes_is_not_counted_twice(job):
    program = PROGRAMS / "lightning_fit.py"
    [counts] = job.run(*WATCHED, torch_python(), program, "pytorch_lightning", "auto", "--callback")
    assert job.workers() == [("0", "finished")]
    assert job.steps("train") == list(range(counts["global_step"])) == list(range(10))
    check_lightning(job, counts, "0")
    # Each step has two batches, and each batch takes 20 ms to load.
    assert job.least_gap_ms() >= 40


def test_two_unedited_ranks_of_torchrun(job):
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun = [torch_python(), "-m", "torch.distributed.run", "--nproc-per-node=2", *where]
    ranks = job.run(*WATCHED, *torchrun, PROGRAMS / "ddp.py")
    assert job.workers() == [("0", "finished"), ("1", "finished")]
    for worker, counts in zip("01", ranks, strict=True):
        assert job.steps("train", worker) == list(range(counts["optimizer_steps"]))
        assert job.logged("loss", worker=worker) == pytest.approx(counts["losses"])
        assert job.steps("infer", worker) == list(range(counts["inferences"]))
    assert job.pipeline.value("SELECT count(sync_wait_ms) FROM steps") >= 14


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_unedited_keras(job, backend):
    python = sys.executable if backend == "tensorflow" else torch_python()
    [counts] = job.run(*WATCHED, python, PROGRAMS / "keras_fit.py", env={"KERAS_BACKEND": backend})
    assert counts["runs_ahead"] == (backend != "tensorflow")
    assert job.workers() == [("0", "finished")]
    assert job.steps("train") == list(range(counts["iterations"]))
    assert job.logged("loss") == pytest.approx(counts["losses"] * 2, rel=1e-4)
    assert job.logged("samples") == [4, 4, 2] * 2
    assert job.steps("infer") == list(range(2 + 3))


def test_name_that_the_program_logs_is_not_logged_by_the_callback_too(stored, tf1):
    import keras

    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with stepwatch.init("keras") as run:
        own = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: run.log(samples=50)
        )
        callbacks = [run.keras_callback(), own]
        model.fit(np.ones((6, 1)), np.ones((6, 1)), batch_size=2, callbacks=callbacks, verbose=0)
    assert stored("SELECT list(value) FROM metrics WHERE name = 'samples'") == [([50] * 3,)]
    assert stored("SELECT count(*) FROM metrics WHERE name = 'loss'") == [(3,)]


def test_copy_of_keras_callback_logs_nan_and_holds_no_token(stored, tf1):
    import keras

    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mse")
    x, y = np.zeros((3, 1)), np.array([[2.0], [3.0], [np.nan]])
    with stepwatch.init("keras", token="hunter2") as run:
        pickled = pickle.dumps(run.keras_callback())
        callback = copy.deepcopy(pickle.loads(pickled))
        model.fit(x, y, batch_size=1, shuffle=False, callbacks=[callback], verbose=0)
    assert b"hunter2" not in pickled
    [(losses,)] = stored("SELECT list(value ORDER BY step) FROM metrics WHERE name = 'loss'")
    assert losses == pytest.approx([4, 9, math.nan], nan_ok=True)
