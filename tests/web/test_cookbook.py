"""Each question's answer, worked out from the stories in `tests/support/*history.py`."""

import random
from contextlib import closing
from datetime import timedelta
from unittest.mock import ANY

import pytest

from stepwatch.queries.guard import Limits, run_query
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.web.cookbook import read_cookbook
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER
from tests.support.fleet_history import fill_fleet_history, make_loop
from tests.support.history import MIB, START, fill_history
from tests.support.pipeline import Pipeline

MONDAY, TUESDAY = ("resnet", "monday"), ("resnet", "tuesday")


def at(minutes, seconds=0):
    return START + timedelta(minutes=minutes, seconds=seconds)


ANSWERS = {
    "failed_runs": [(*TUESDAY, "failed", at(19, 51), 59, "MemoryError")],
    "open_alerts": [
        (*TUESDAY, "0", "non_finite", 50, None, ANY),
        (*TUESDAY, "1", "worker_died", 59, None, ANY),
    ],
    "latest_latency": [
        ("ranker", "infer", at(2), 1, 12, 5, 5, 5, None, None),
        ("resnet", "train", at(20), 3, 90, 120, 240, 2400, None, None),
    ],
    "slowdowns": [(*TUESDAY, "2", "train", at(13), 120, 240)],
    "slowest_steps": [(*TUESDAY, "0", "train", 40, at(10, 400), 2400, None, 120)],
    "stragglers": [(*TUESDAY, "train", "2", 120, 120, "in its steps")],
    "run_over_run": [("resnet", "train", "tuesday", "monday", 120, None, 20)],
    "repeated_steps": [(*MONDAY, 5, 0.5)],
    "attempts": [
        ("resnet", 1, "monday", at(0), 290.1, None, 0, 29, 0),
        ("resnet", 2, "monday", at(5), 290.1, 9.9, 25, 54, 5),
    ],
    "headroom": [
        (*TUESDAY, "1", "host", 59, 1960, 98),
        ("ranker", "live", "0", "host", 0, 1016, 50.8),
        (*MONDAY, "0", "host", 0, 1016, 50.8),
        (*TUESDAY, "0", "host", 0, 1016, 50.8),
        (*TUESDAY, "2", "host", 0, 1016, 50.8),
    ],
    "leaks": [(*TUESDAY, "1", "train", "host", 10, 16 * 360)],
    "op_time": [
        (*TUESDAY, "kernel", "Conv2D", 2, 12),
        (*TUESDAY, "copy", "MEMCPYDtoH", 2, 4),
        (*TUESDAY, "kernel", "Relu", 2, 4),
        (*TUESDAY, "host", "Conv2D", 2, 0.04),
        (*TUESDAY, "host", "Relu", 2, 0.04),
    ],
    "gpu_copies": [(*TUESDAY, 16, 4, 20)],
    "largest_tensors": [
        (*TUESDAY, "conv", 0, "DT_FLOAT", [512, 1024], 2 * MIB),
        (*TUESDAY, "relu", 0, "DT_FLOAT", [64, 1024], MIB // 4),
    ],
    "first_nans": [(*TUESDAY, "0", 50, "log", 3, 0, "train.py", 2, "tf.log(p)")],
    "operation_time": [(*TUESDAY, "forward", 60, 5.4, 90), (*TUESDAY, "load_batch", 60, 1.2, 20)],
    "operation_memory": [(*TUESDAY, "1", "load_batch", "train.py:10", 60, 16 * 60)],
}
FLEET_ANSWERS = {
    "latest_latency": [
        ("bert", "train", at(1), 3, 60, 190, 190, 190, 10, 5),
        ("gpt", "train", at(16), 2, 45, 900, 900, 900, 100, 1),
        ("t5", "train", at(3), 3, 60, 190, 190, 190, 10, 5),
        ("tune", "train", at(9), 5, 50, 90, 90, 90, 110, round(1000 / (90 + 120), 3)),
        ("vit", "train", at(2), 3, 63, 190, 190, 190, 10, round(1000 / (200 + 5000 / 20), 3)),
    ],
    "training": [("vit", "a", 2, 2, 20, None), ("bert", "a", 19.5, 1.5, None, 3 * 32 * 5)],
    "slowest_steps": [
        ("vit", "a", "0", "train", 10, at(1, 7), 190, 5010, 200),
        ("vit", "a", "1", "train", 10, at(1, 7), 190, 5010, 200),
        ("vit", "a", "2", "train", 10, at(1, 7), 90, 5110, 200),
    ],
    "stragglers": [
        ("vit", "a", "train", "2", 100, 200, "between steps"),
        ("bert", "a", "train", "2", 60, 200, "in its steps"),
    ],
    # By 30%, 50% and 50%. In t5 it cannot be told.
    "slow_hosts": [("node-2", 3, 3, 4, 50)],
    "idle_gpus": [("vit", "a", 30, round(100 * (20 * 130 + 15_000) / (20 * 600 + 15_000), 1))],
    "run_over_run": [
        ("gpt", "train", "long-restart1", "long", 900, 1000, 0),
        ("tune", "train", "5", "4", 90, 400, 100),
        ("tune", "train", "4", "3", 90, 200, 0),
        ("tune", "train", "3", "2", 90, 200, 33.3),
        ("tune", "train", "2", "1", 90, 150, 50),
        ("tune", "train", "1", "0", 90, 100, 0),
    ],
    "regressed_commits": [
        ("tune", "train", "ccc", "bbb", 1, "host peak, MiB", 1024, 2048, 100),
        ("tune", "train", "bbb", "aaa", 1, "step plus gap, ms", 100, 200, 100),
    ],
    "repeated_steps": [("gpt", "long", 10, 10)],
    "attempts": [
        ("gpt", 1, "long", at(10), 29.9, None, 0, 29, 0),
        ("gpt", 2, "long", at(0, 700), 29.9, 70.1, 20, 49, 10),
        ("gpt", 3, "long-restart1", at(15), 14.9, 170.1, 45, 59, 5),
    ],
    "unused_memory": [("tune", "pool", 6, 8, 64, 12.5)],
}
RECIPES = {recipe.name: recipe.sql for recipe in read_cookbook()}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with closing(Pipeline(tmp_path_factory.mktemp("history"))) as pipeline:
        fill_history(pipeline)
        yield pipeline.store


@pytest.fixture(scope="module")
def fleet_store(tmp_path_factory):
    with closing(Pipeline(tmp_path_factory.mktemp("fleet"))) as pipeline:
        fill_fleet_history(pipeline)
        yield pipeline.store


def ask(store, name):
    table = run_query(store, RECIPES[name], {}, Limits(seconds=30, rows=1000)).table
    return [tuple(row.values()) for row in table.to_pylist()]


@pytest.mark.parametrize("name", RECIPES)
def test_question_gets_the_answer_that_was_planted(store, name):
    assert name in ANSWERS | FLEET_ANSWERS
    assert ask(store, name) == ANSWERS.get(name, [])
    assert "internal." not in RECIPES[name]
    assert "now()" not in RECIPES[name]


@pytest.mark.parametrize("name", FLEET_ANSWERS)
def test_question_about_a_fleet_gets_the_answer_that_was_planted(fleet_store, name):
    assert ask(fleet_store, name) == FLEET_ANSWERS[name]


def test_slower_loader_is_a_slowdown_and_a_first_step_alone_in_its_minute_is_not(pipeline):
    slower = dict.fromkeys(range(61, 100), 600)
    pipeline.send_steps(make_loop(range(100), 59.5, 500, 500, pauses=slower))
    pipeline.send_steps(make_loop(range(20), 180, 500, 1500))
    refresh_rollups(pipeline.store)
    assert ask(pipeline.store, "slowdowns") == [("job", "run", "0", "train", at(4), 1100, 2000)]


def test_attempt_that_begins_with_evaluation_or_loses_no_step_is_counted(pipeline):
    first = make_loop(range(10), 0, 900, 100)
    second = make_loop([0, 1, *range(10, 15)], 100, 900, 100)
    second[0].phase = second[1].phase = PHASE_INFER
    pipeline.send_steps(first + second)
    assert ask(pipeline.store, "attempts") == [
        ("job", 1, "run", at(0), 9.9, None, 0, 9, 0),
        ("job", 2, "run", at(0, 102), 4.9, 92.1, 10, 14, 0),
    ]


def test_largest_tensors_are_those_of_a_join_of_every_output(pipeline):
    noise, tensors = random.Random(1), set()
    for _ in range(5):
        nodes = []
        for name in noise.sample(range(60), 40):
            width = noise.randrange(1, 50)
            size = 4 * width + noise.randrange(3)
            tensor = {
                "shape": {"dim": [{"size": width}]},
                "allocation_description": {"requested_bytes": size},
            }
            nodes.append({"node_name": f"n{name}", "output": [{"tensor_description": tensor}]})
            tensors.add((-size, f"n{name}", width))
        pipeline.send_trace({"dev_stats": [{"device": "/cpu:0", "node_stats": nodes}]})
    rows = pipeline.rows(RECIPES["largest_tensors"])
    found = [(-row["bytes"], row["node_name"], *row["shape"]) for row in rows]
    assert found == sorted(tensors)[:20]
