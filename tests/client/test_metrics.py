import json
import math
import os
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import stepwatch
from stepwatch.client.metrics import MOST_NAMES, MOST_NUMBERS_A_SECOND
from tests.support.programs import ROOT, free_port, torch_python, wait_until

METRICS = "SELECT step, name, value FROM metrics ORDER BY ALL"
DROPS = "SELECT reason, sum(count) FROM drops GROUP BY ALL"


def run_with_torch(program, *launcher):
    Path("job.py").write_text(program)
    env = os.environ | {"PYTHONPATH": str(ROOT / "services"), "OMP_NUM_THREADS": "1"}
    return subprocess.check_output([torch_python(), *launcher, "job.py"], env=env, text=True)


class DeviceArray:
    """Shaped like JAX's. Reading it before it is ready would make the job wait."""

    size = 1

    def __init__(self, value):
        self.value, self.ready = value, threading.Event()

    def copy_to_host_async(self):
        pass

    def is_ready(self):
        return self.ready.is_set()

    def item(self):
        assert self.ready.is_set()
        return self.value


def test_numbers_go_with_the_open_step_or_else_the_latest(stored):
    with stepwatch.init("job") as run:
        run.log(parameters=7)
        for number in range(2):
            with run.step():
                run.log({"train/loss": np.float32(0.5)}, samples=8)
            run.log(rate=np.array([number]), unknown=None)
    assert stored(METRICS) == [
        (0, "rate", 0),
        (0, "samples", 8),
        (0, "train/loss", 0.5),
        (1, "rate", 1),
        (1, "samples", 8),
        (1, "train/loss", 0.5),
        (None, "parameters", 7),
    ]
    assert stored("SELECT count(*) FROM metrics JOIN steps USING (step_id, started_at)") == [(6,)]


def test_nan_and_infinity_are_kept(stored):
    with stepwatch.init("job") as run, run.step():
        run.log(a=math.nan, b=-math.inf)
    assert [str(value) for _, _, value in stored(METRICS)] == ["nan", "-inf"]


@pytest.mark.parametrize("wrong", ["0.5", [1, 2], np.ones(2), 1j, 10**400, object()])
def test_what_is_not_one_number_is_left_out_with_a_warning(stored, caplog, wrong):
    with stepwatch.init("job") as run, run.step():
        run.log(wrong=wrong, right=1)
    assert stored(METRICS) == [(0, "right", 1)]
    assert "'wrong' is not logged" in caplog.text


def test_names_past_the_bound_are_counted_and_the_first_go_on(stored):
    with stepwatch.init("job") as run:
        run.log({f"layer{number}": 1 for number in range(MOST_NAMES + 3)})
        run.log(layer0=2)
    assert stored("SELECT count(DISTINCT name), count(*) FROM metrics") == [
        (MOST_NAMES, MOST_NAMES + 1)
    ]
    assert stored(DROPS) == [("logged numbers past the first 256 names", 3)]


def test_numbers_past_the_rate_are_counted(stored, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 5.0)
    monkeypatch.setattr("stepwatch.client.metrics.time", clock)
    with stepwatch.init("job") as run:
        for _ in range(MOST_NUMBERS_A_SECOND + 4):
            run.log(loss=1)
        clock.monotonic = lambda: 6.0
        run.log(loss=1)
    assert stored("SELECT count(*) FROM metrics") == [(MOST_NUMBERS_A_SECOND + 1,)]
    assert stored(DROPS) == [("logged numbers past 20,000 a second", 4)]


def test_device_is_never_waited_for_and_holds_no_step_back(stored):
    late, never = DeviceArray(0.25), DeviceArray(9)
    with stepwatch.init("job") as run:
        with run.step():
            run.log(loss=late)
        wait_until(lambda: stored("FROM steps"))
        assert stored(METRICS) == []
        late.ready.set()
        assert wait_until(lambda: stored(METRICS)) == [(0, "loss", 0.25)]
        run.log(loss=never)
    assert stored(DROPS) == [("logged numbers that their device did not deliver", 1)]


def test_tensorflow_variable_is_logged_as_it_was(stored):
    import tensorflow as tf

    variable = tf.Variable(1.5)
    with stepwatch.init("job") as run, run.step():
        run.log(a=variable, b=tf.constant([3], tf.bfloat16))
        variable.assign(9)
    assert stored(METRICS) == [(0, "a", 1.5), (0, "b", 3)]


def test_pytorch_loss_keeps_no_graph_and_jax_loss_arrives(stored):
    run_with_torch("""
import weakref, jax.numpy as jnp, stepwatch, torch
with stepwatch.init("job") as run, run.step():
    batch = torch.ones(4, requires_grad=True)
    alive, loss = weakref.ref(batch), (batch * batch).sum()
    run.log(torch=loss, jax=jnp.ones(3).sum())
    loss += 1
    del batch, loss
    assert alive() is None
""")
    assert stored(METRICS) == [(0, "jax", 3), (0, "torch", 4)]


def test_only_the_rank_that_is_ahead_waits_and_the_model_is_unchanged(stored):
    program = """
import copy, io, json, time, warnings, stepwatch, torch, torch.distributed as dist
warnings.simplefilter("error")
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
with stepwatch.init("job") as run:
    for _ in run.iterate(range(6)):
        model.zero_grad()
        loss = model(torch.full((1, 4), 1.0 + dist.get_rank())).sum()
        time.sleep(0.4 * dist.get_rank())
        loss.backward()
    torch.save(copy.deepcopy(model.module), io.BytesIO())
if dist.get_rank() == 0:
    print(json.dumps(model.module.weight.grad.tolist()))
dist.destroy_process_group()
"""
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    assert json.loads(run_with_torch(program, *torchrun)) == [[1.5] * 4]
    ahead, behind = stored("""
        SELECT count(sync_wait_ms), median(sync_wait_ms / duration_ms) FROM steps
        GROUP BY worker ORDER BY worker""")
    assert (ahead[0], behind[0]) == (5, 5)
    assert behind[1] < 0.5 < ahead[1] <= 1
