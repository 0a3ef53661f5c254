"""From a bad tensor or a slow op to the user's line, and under the right names."""

import inspect
import re
import traceback
from pathlib import Path

import pytest

import stepwatch
from stepwatch.alerts.rules.non_finite import find_first
from stepwatch.gateway.tfdbg.naming import Core, Namer, Names, read_core
from stepwatch.gateway.tfdbg.sources import is_users
from tests.support.debugging import watch_options
from tests.support.programs import ROOT, wait_until

CODE = 'logits = tf1.log(inputs - 1, name="planted")'


@pytest.fixture
def tfdbg(tf1):
    from tensorflow.python import debug

    return debug


@pytest.fixture
def source_remote(tf1):
    from tensorflow.python.debug.lib import source_remote

    return source_remote


def build(tf1):
    inputs = tf1.placeholder(tf1.float32, [2], name="x")
    logits = tf1.log(inputs - 1, name="planted")
    line = inspect.currentframe().f_lineno - 1
    return inputs, tf1.reduce_sum(logits * tf1.tanh(logits + 3), name="loss"), line


def assert_traced(debugged, line, step, code=CODE):
    [alert] = debugged.rows("FROM alerts WHERE summary LIKE '%comes from%'")
    assert (alert["rule"], alert["state"], alert["fired_step"]) == ("non_finite", "firing", step)
    assert alert["summary"] == (
        f"planted (Log) produced 1 infinite value(s) at step {step}. "
        f"It comes from {__file__}:{line}" + (f": {code}" if code else ".")
    )
    return alert


def test_tensorboard_wrapper_through_the_run(
    tf1, tfdbg, session, start_debugged, site, monkeypatch
):
    debugged = start_debugged(debug_watches="*")
    monkeypatch.setenv("STEPWATCH_TOPIC_PREFIX", site.prefix)
    monkeypatch.setenv("STEPWATCH_GRPC", debugged.address)
    inputs, loss, line = build(tf1)
    with stepwatch.init("model", run="r1", worker=2, url=debugged.gateway.url) as run:
        wrapped = tfdbg.TensorBoardDebugWrapperSession(session, run.debug_url())
        for step, value in enumerate([3, 2, 1, 0], 100):
            with run.step("infer", step):
                metadata = tf1.RunMetadata()
                options = tf1.RunOptions(trace_level=tf1.RunOptions.FULL_TRACE)
                wrapped.run(loss, {inputs: [value, 5]}, options, metadata)
                run.log_step_stats(metadata)

    debugged.rows("FROM debug_tensors WHERE step = 103 AND node = 'loss'")
    alert = assert_traced(debugged, line, 102)
    assert [alert[name] for name in ("job", "run", "worker", "phase")] == [
        "model",
        "r1",
        "2",
        "infer",
    ]
    assert debugged.tuples(
        """SELECT step FROM debug_tensors JOIN steps
           USING (job, run, worker, phase, step, step_id, started_at)
           WHERE node = 'planted' AND traced ORDER BY step"""
    ) == [(100,), (101,), (102,), (103,)]
    [bad_tensors, slow_ops] = re.findall(
        r"```sql\n(.*?)```", (ROOT / "docs" / "debugger.md").read_text(), re.DOTALL
    )
    for query in (bad_tensors, slow_ops):
        row = next(row for row in debugged.rows(query) if row["node"] == "planted")
        assert (row["file"], row["line"], row["code"]) == (__file__, line, CODE)


@pytest.mark.parametrize("keep_text", [True, False])
def test_nameless_traceback_finds_the_run_that_the_path_names(
    tf1, tfdbg, source_remote, session, start_debugged, keep_text
):
    debugged = start_debugged(debug_source_text=keep_text)
    inputs, loss, line = build(tf1)
    source_remote.send_graph_tracebacks(
        debugged.url, "key", traceback.extract_stack(), session.graph
    )
    wrapped = tfdbg.GrpcDebugWrapperSession(session, f"{debugged.address}/job/run/0")
    for value in (2, 1):
        wrapped.run(loss, {inputs: [value, 5]})
    debugged.rows("FROM debug_tensors WHERE step = 1 AND node = 'loss'")
    assert assert_traced(debugged, line, 1, keep_text and CODE)["job"] == "job"

    [(text,)] = debugged.tuples(
        f"SELECT text FROM source_files WHERE job = 'job' AND file = '{__file__}'"
    )
    assert text == (Path(__file__).read_text().rstrip("\n") if keep_text else None)
    [(lines, frames)] = debugged.tuples(
        """SELECT (SELECT count(*) FROM internal.source_texts
                   WHERE list_contains(lines, 'def build(tf1):')),
                  (SELECT count(code) FROM tracebacks)"""
    )
    assert (lines, frames > 0) == (keep_text, keep_text)


def test_eager_traceback(source_remote, debugged):
    source_remote.send_eager_tracebacks(debugged.url, traceback.extract_stack())
    [row] = debugged.rows("FROM tracebacks ORDER BY depth DESC LIMIT 1")
    assert (row["job"], row["kind"], row["function"]) == (
        "unnamed",
        "eager",
        "test_eager_traceback",
    )
    assert row["code"].startswith("source_remote.send_eager_tracebacks(")


def test_two_nameless_jobs_stay_apart_and_the_log_says_so(tf1, tfdbg, start_debugged, session):
    debugged = start_debugged(debug_watches="loss")
    for value in (2, 3):
        with tf1.Graph().as_default():
            inputs, loss, _ = build(tf1)
            wrapped = tfdbg.TensorBoardDebugWrapperSession(tf1.Session(), debugged.address)
            for _ in range(3):
                wrapped.run(loss, {inputs: [value, 2]})
    debugged.rows("FROM debug_tensors", 6)
    assert (
        debugged.tuples(
            """SELECT job, list(step ORDER BY step), count(DISTINCT mean)
               FROM debug_tensors JOIN op_sources USING (job, run, node) GROUP BY job, run"""
        )
        == [("unnamed", [0, 1, 2], 1)] * 2
    )
    assert wait_until(lambda: "named no run" in debugged.gateway.log.read_text())


def test_bad_feed_is_named_as_an_input(tf1, session, debugged):
    inputs, loss, _ = build(tf1)
    options = watch_options(tf1, session, f"{debugged.url}/job/run")
    session.run(loss, {inputs: [float("nan"), 2]}, options)
    debugged.rows("FROM debug_tensors WHERE node = 'loss'")
    assert debugged.tuples("SELECT summary FROM alerts") == [
        ("The input x was fed 1 NaN value(s) at step 0. No traceback was sent for it.",)
    ]


def test_alike_jobs_that_run_at_once_are_split_and_never_joined():
    namer = Namer()
    owners = {}
    for job, step in [
        ("a", 0),
        ("a", 1),
        ("b", 0),
        ("a", 2),
        ("b", 1),
        ("b", 2),
        ("a", 3),
        ("b", 3),
    ]:
        origin = namer.name("host", Names(), Core(executor_step=step, fetches="loss"))
        assert owners.setdefault(origin, job) == job
    assert namer.name("other host", Names(), Core(executor_step=4, fetches="loss")) not in owners


def test_first_bad_node_is_upstream_of_the_others_whatever_their_order():
    graph = [("b", ["a:1"]), ("c", ["b", "^d"]), ("d", ["c"])]
    assert find_first(["c", "d", "a"], graph) == "a"
    assert find_first(["d", "c"], [("c", ["d"]), ("d", ["c"])]) == "d"


def test_core_metadata_with_unescaped_quotes():
    core = read_core('{"global_step":4,"input_names":["a"b"],"grpc_path":"/j"ob/run"}')
    assert (core.step, core.path) == (4, '/j"ob/run')


@pytest.mark.parametrize(
    ("path", "users"),
    [
        ("/home/a/tensorflow/train.py", True),
        ("/venv/lib/python3.11/site-packages/my_model/net.py", True),
        ("/venv/lib/python3.11/site-packages/tensorflow/python/ops/math_ops.py", False),
        ("C:\\venv\\Lib\\site-packages\\keras\\src\\layers\\layer.py", False),
        ("/usr/lib/python3.11/contextlib.py", False),
    ],
)
def test_whose_file_it_is(path, users):
    assert is_users(path) == users
