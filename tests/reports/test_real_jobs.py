"""`compare` and `show` as commands, on real jobs that report to a real server."""

import json
import subprocess

import pytest

from tests.support.programs import torch_python

LOADER = """
    import os, time, stepwatch

    def batches():
        for number in range(120):
            time.sleep(float(os.environ["LOAD_SECONDS"]))
            yield number

    with stepwatch.init(job="loader") as run:
        for number in batches():
            with run.step(phase="train"):
                time.sleep(0.05)
            run.log(loss=1 / (number + 1), samples=32)
            if number % 30 == 29:
                time.sleep(float(os.environ["CHECKPOINT_SECONDS"]))
"""

JAX = """
    import time, jax, jax.numpy as jnp, stepwatch

    @jax.jit
    def update(w, x):
        loss, grad = jax.value_and_grad(lambda w: jnp.mean(jnp.tanh(jnp.tanh(x @ w) @ w) ** 2))(w)
        return w - 0.01 * grad, loss

    w, x = jnp.ones((384, 384)) * 0.01, jnp.ones((256, 384))
    update(w, x)[0].block_until_ready()
    with stepwatch.init(job="jax", run="healthy") as run:
        for number in range(1000):
            if number == 40:
                began = time.perf_counter()
            with run.step():
                w, loss = update(w, x)
            if number % 20 == 19:
                float(loss)
        w.block_until_ready()
        print((time.perf_counter() - began) / 960 * 1e3)
"""


@pytest.mark.long
def test_slower_loader_fails_the_gate_and_checkpoints_do_not(site):
    server = site.start()
    env = {"STEPWATCH_URL": server.url}
    seconds = {"good": ("0.001", "0"), "bad": ("0.1", "0"), "saving": ("0.001", "1.5")}
    # Side by side, they share whatever else the machine is doing.
    jobs = [
        site.job(
            LOADER,
            env=env | {"STEPWATCH_RUN": run, "LOAD_SECONDS": load, "CHECKPOINT_SECONDS": save},
        )
        for run, (load, save) in seconds.items()
    ]
    assert [job.wait(120) for job in jobs] == [0, 0, 0]
    server.settle()

    failed = site.run("compare", "good", "bad", "--max-slowdown", "10", status=1, env=env)
    assert "Regressed: train time a step" in failed.stderr
    [between] = [line for line in failed.stdout.splitlines() if "between steps" in line]
    assert between.endswith("higher")

    passed = site.run("compare", "good", "saving", "--max-slowdown=10", "--format=json", env=env)
    [pace] = json.loads(passed.stdout)["pace_b"]
    assert pace["pauses"] >= 3
    assert pace["pause_ms"] > 4000
    assert "Pauses are left out" in passed.stderr

    shown = json.loads(site.run("show", "good", "--format=json", env=env).stdout)
    assert shown["pace"] == json.loads(passed.stdout)["pace_a"]
    assert shown["metrics"] == [{"phase": "train", "name": "loss", "step": 119, "value": 1 / 120}]


@pytest.mark.long
def test_jax_loops_time_a_step_agrees_with_its_own_clock(site):
    server = site.start()
    env = {"STEPWATCH_URL": server.url}
    job = site.job(JAX, torch_python(), env | {"JAX_PLATFORMS": "cpu"}, stdout=subprocess.PIPE)
    true_ms = float(job.communicate(timeout=300)[0])
    server.settle()
    shown = json.loads(site.run("show", "healthy", "--format=json", env=env).stdout)
    assert shown["pace"][0]["ms_per_step"] == pytest.approx(true_ms, rel=0.1)
    assert shown["latency"][0]["p50_ms"] < true_ms / 2
