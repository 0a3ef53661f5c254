"""Each question's answer, worked out from the stories in `tests/support/*history.py`."""

import gzip
import random
import re
from contextlib import closing
from datetime import datetime, timedelta
from unittest.mock import ANY

import pytest

from stepwatch.importers.files import read_file
from stepwatch.importers.traces.placement import Labels
from stepwatch.queries.guard import Limits, run_query
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.web.cookbook import read_cookbook, read_spark_queries
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, Payload
from tests.support.fleet_history import fill_fleet_history, make_loop
from tests.support.history import MIB, START, fill_history
from tests.support.pipeline import Pipeline, make_log
from tests.support.programs import DATA

MONDAY, TUESDAY = ("resnet", "monday"), ("resnet", "tuesday")
ALONE = (None, "nothing: no other run of the job has this phase", None, None, None)


def at(minutes, seconds=0):
    return START + timedelta(minutes=minutes, seconds=seconds)


ANSWERS = {
    "failed_runs": [(*TUESDAY, "failed", at(19, 51), "train", 59, "MemoryError")],
    "open_alerts": [
        (*TUESDAY, "0", "non_finite", ANY, 50, None, ANY),
        (*TUESDAY, "1", "worker_died", ANY, 59, None, ANY),
    ],
    "latest_latency": [
        ("ranker", "infer", at(2), 1, 12, 5, 5, 5, None, None),
        ("resnet", "train", at(20), 3, 90, 120, 240, 2400, None, None),
    ],
    "slowdowns": [(*TUESDAY, "2", "train", at(13), 120, 240)],
    "slowest_steps": [(*TUESDAY, "0", "train", 40, at(10, 400), 2400, None, 120)],
    "stragglers": [(*TUESDAY, "train", "2", 120, 120, "in its steps")],
    "run_over_run": [
        ("resnet", "train", "tuesday", "monday", "step", 100, 120, 20),
        ("ranker", "infer", "live", *ALONE),
    ],
    "repeated_steps": [(*MONDAY, 5, 0.5)],
    "attempts": [
        ("resnet", 1, "monday", at(0), 290.1, None, 0, 29, 0),
        ("resnet", 2, "monday", at(5), 290.1, 9.9, 25, 54, 5),
    ],
    "headroom": [
        (*TUESDAY, "1", "host", "train", 59, 1960, 98),
        ("ranker", "live", "0", "host", "infer", 0, 1016, 50.8),
        (*MONDAY, "0", "host", "train", 0, 1016, 50.8),
        (*TUESDAY, "0", "host", "train", 0, 1016, 50.8),
        (*TUESDAY, "2", "host", "train", 0, 1016, 50.8),
    ],
    "leaks": [(*TUESDAY, "1", "train", "host", "resolved", 0, 16 * 1024, 16 * 360, None, ANY)],
    "op_time": [
        (*TUESDAY, "kernel", "Conv2D", "train", 2, 12),
        (*TUESDAY, "copy", "MEMCPYDtoH", "train", 2, 4),
        (*TUESDAY, "kernel", "Relu", "train", 2, 4),
        (*TUESDAY, "host", "Conv2D", "train", 2, 0.04),
        (*TUESDAY, "host", "Relu", "train", 2, 0.04),
    ],
    "gpu_copies": [(*TUESDAY, 16, 4, 20)],
    "largest_tensors": [
        (*TUESDAY, "conv", 0, "DT_FLOAT", [512, 1024], 2 * MIB),
        (*TUESDAY, "relu", 0, "DT_FLOAT", [64, 1024], MIB // 4),
    ],
    "first_nans": [(*TUESDAY, "0", "train", 50, "log", 3, 0, "train.py", 2, "tf.log(p)")],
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
        ("gpt", "train", "long-restart1", "long", "step plus gap", 1000, 1000, 0),
        ("tune", "train", "5", "4", "step plus gap", 200, 400, 100),
        ("tune", "train", "4", "3", "step plus gap", 200, 200, 0),
        ("tune", "train", "3", "2", "step plus gap", 150, 200, 33.3),
        ("tune", "train", "2", "1", "step plus gap", 100, 150, 50),
        ("tune", "train", "1", "0", "step plus gap", 100, 100, 0),
        *[(job, "train", "a", *ALONE) for job in ("t5", "vit", "bert")],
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


def test_every_question_has_a_spark_query_with_its_columns_and_limit(store):
    """Only `make spark` runs them."""
    in_spark = read_spark_queries()
    assert list(in_spark) == list(RECIPES)
    for name, sql in RECIPES.items():
        columns = run_query(store, sql, {}, Limits(seconds=30, rows=1000)).table.column_names
        assert set(columns) <= set(re.findall(r"\w+", in_spark[name])), name
        assert re.findall(r"LIMIT \d+", in_spark[name]) == re.findall(r"LIMIT \d+", sql), name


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


def report(pipeline, steps, run="run", worker="0", logs=(), **beat):
    times = {"started_at_micros": steps[0].started_at_micros}
    times["at_micros"] = steps[-1].started_at_micros + 10**6
    busy = [{"at_micros": times["at_micros"], "device": "cuda:0", "percent": 20}]
    beat = {"status": "STATUS_FINISHED", **times, **beat}
    payload = Payload(steps=steps, logs=logs, heartbeat=beat, utilization=busy)
    pipeline.send(pipeline.sealer.seal(Origin("job", run, worker), TOPIC_STEPS, payload))


def import_file(pipeline, path, run, job="job"):
    pieces = read_file(path, Labels(job, run))
    pipeline.send(*(pipeline.sealer.seal(p.origin, p.topic, p.payload) for p in pieces))


def test_dead_run_got_as_far_as_its_latest_training_step(pipeline):
    def validate(seconds):
        return make_loop(range(500), seconds, 10, 1, phase=PHASE_INFER)

    for run, steps in {
        "validated first": validate(0) + make_loop(range(10), 10, 90, 10),
        "validated last": make_loop(range(10), 0, 90, 10) + validate(10),
        "restored": make_loop([*range(50), *range(20, 30)], 0, 90, 10),
        "served": validate(0),
    }.items():
        report(pipeline, steps, run, status="STATUS_FAILED")
    assert {row[1]: row[4:6] for row in ask(pipeline.store, "failed_runs")} == {
        "validated first": ("train", 9),
        "validated last": ("train", 9),
        "restored": ("train", 29),
        "served": ("infer", 499),
    }


def test_recorded_leaks_are_listed_and_only_real_times_give_a_rate_by_the_hour(pipeline, tmp_path):
    leaks = ["midrun_hook", "output_list", "tf_graph_ops", "val_loss_graph"]
    healthy = ["eval_spikes", "gc_sawtooth", "keras_fit", "steady", "varlen_uniform"]
    for name in [f"leak_{name}" for name in leaks] + [f"healthy_{name}" for name in healthy]:
        lines = gzip.decompress((DATA / "series" / f"{name}.csv.gz").read_bytes()).decode()
        cells = [line.split(",") for line in lines.splitlines()]
        assert cells[0][1] == "started_at"
        for job, rows in (("timed", cells), ("untimed", [[row[0], *row[2:]] for row in cells])):
            (path := tmp_path / "series.csv").write_text("\n".join(map(",".join, rows)))
            import_file(pipeline, path, name, job)
    pipeline.evaluate()
    rows = pipeline.rows(RECIPES["leaks"])
    assert {(row["job"], row["run"], row["mib_per_hour"] is not None) for row in rows} == {
        (job, f"leak_{name}", job == "timed") for job in ("timed", "untimed") for name in leaks
    }
    # The hook keeps 256 KiB a step from step 250.
    for row in (row for row in rows if row["run"] == "leak_midrun_hook"):
        assert row["onset_step"] == pytest.approx(250, abs=30)
        assert row["kib_per_step"] > 200


def test_no_answer_shows_a_made_up_time(pipeline, tmp_path):
    numbers = [*range(200), *range(100, 300)]
    lines = [f"{n},{900 if at == 50 else 10 + at // 200 * 10},5" for at, n in enumerate(numbers)]
    (path := tmp_path / "steps.csv").write_text("\n".join(["step,duration_ms,peak_bytes", *lines]))
    import_file(pipeline, path, "run")
    refresh_rollups(pipeline.store)
    answers = {name: ask(pipeline.store, name) for name in RECIPES}
    cells = [cell for rows in answers.values() for row in rows for cell in row]
    assert not [cell for cell in cells if isinstance(cell, datetime)]
    assert answers["slowest_steps"] == [("job", "run", "0", "train", 50, None, 900, None, 20)]


def test_imported_traces_are_compared_or_get_the_reason(pipeline, tmp_path):
    (untraced := tmp_path / "steps.csv").write_text("step,duration_ms,peak_bytes\n0,5,5\n")
    (untimed := tmp_path / "peaks.csv").write_text("step,peak_bytes\n0,5\n")
    mlp, cnn = (DATA / f"{name}_bfc-train-step1.pb" for name in ("mlp", "cnn"))
    jobs = {"both": [mlp, cnn], "one": [mlp], "mixed": [untraced, mlp], "bare": [untimed, mlp]}
    for job, paths in jobs.items():
        for run, path in zip("ab", paths, strict=False):
            import_file(pipeline, path, run, job)
    rows = {row["job"]: row for row in pipeline.rows(RECIPES["run_over_run"])}
    assert {job: row["compared"] for job, row in rows.items()} == {
        "both": "traced step",
        "one": "nothing: no other run of the job has this phase",
        "mixed": "nothing: only one is traced, and tracing slows a step",
        "bare": "nothing: a run has no timed steps",
    }
    times = dict(pipeline.tuples("SELECT run, duration_ms FROM steps WHERE job = 'both'"))
    both = rows["both"]
    assert (both["before_ms"], both["after_ms"]) == (
        times[both["previous_run"]],
        times[both["run"]],
    )


def test_service_with_less_traffic_is_not_slow(pipeline):
    lull = dict.fromkeys(range(150, 200), 4000)
    for seconds, run, gaps_ms in ((0, "busy", (500, 500)), (900, "quiet", (1000, 3000))):
        for worker, gap_ms in zip("01", gaps_ms, strict=True):
            steps = make_loop(range(200), seconds, 20, gap_ms, pauses=lull, phase=PHASE_INFER)
            report(pipeline, steps, run, worker, git_commit=run)
    refresh_rollups(pipeline.store)
    for name in ("slowdowns", "slowest_steps", "stragglers", "regressed_commits"):
        assert ask(pipeline.store, name) == [], name
    assert ask(pipeline.store, "run_over_run") == [
        ("job", "infer", "quiet", "busy", "step", 20, 20, 0)
    ]
    assert [row[3] for row in ask(pipeline.store, "idle_gpus")] == [None, None]


def test_few_losses_have_a_last_one_and_a_replaced_worker_adds_no_throughput(pipeline):
    for worker, numbers, seconds in (("old", range(3), 0), ("new", range(3, 6), 60)):
        steps = make_loop(numbers, seconds, 90, 10)
        logs = [make_log(step, loss=9 - step.number, samples=32) for step in steps]
        report(pipeline, steps, worker=worker, logs=logs)
    assert ask(pipeline.store, "training") == [("job", "run", 9, 4, None, 320)]
