import socket

import numpy as np
import psutil
import pytest

import stepwatch
from stepwatch.wire.envelope import Sealer
from tests.support.pipeline import make_step, seal_steps
from tests.support.plain_loop import assert_stored_whole
from tests.support.programs import DATA, wait_until


@pytest.mark.parametrize("route", ["gateway", "direct"])
def test_real_tensorflow_steps_are_stored_field_for_field(any_site, tf1, monkeypatch, route):
    consumer = any_site.start("consumer")
    monkeypatch.setenv("STEPWATCH_TOPIC_PREFIX", any_site.prefix)
    monkeypatch.setenv("STEPWATCH_DATA", str(any_site.data))
    via = (
        {"url": any_site.start("gateway").url} if route == "gateway" else {"kafka": any_site.kafka}
    )
    traces = []
    with tf1.Graph().as_default(), tf1.Session() as session, stepwatch.init("real", **via) as run:
        inputs = tf1.placeholder(tf1.float32, [None, 300])
        loss = tf1.reduce_mean(tf1.tanh(inputs @ tf1.get_variable("weights", [300, 400])) ** 2)
        train = tf1.train.AdamOptimizer().minimize(loss)
        session.run(tf1.global_variables_initializer())
        options = tf1.RunOptions(trace_level=tf1.RunOptions.FULL_TRACE)
        for number, (phase, target) in enumerate([("train", train)] * 2 + [("infer", loss)]):
            metadata = tf1.RunMetadata()
            with run.step(phase, number):
                session.run(target, {inputs: np.ones((500, 300))}, options, metadata)
            run.log_step_stats(
                [metadata, metadata.step_stats, metadata.SerializeToString()][number]
            )
            traces.append(metadata.step_stats)
    consumer.settle()

    for number, stats in enumerate(traces):
        assert len(stats.dev_stats[0].node_stats) > 5
        assert_stored_whole(consumer.rows, stats, "step = $step", step=number)
    assert consumer.rows("SELECT phase, traced FROM steps ORDER BY step") == [
        {"phase": phase, "traced": True} for phase in ("train", "train", "infer")
    ]
    assert consumer.rows("SELECT status FROM runs") == [{"status": "finished"}]
    assert consumer.rows("SELECT sum(steps) AS n FROM rollup_jobs WHERE window_minutes = 1") == [
        {"n": 3}
    ]
    assert consumer.rows("FROM rollup_ops WHERE op_type ILIKE '%MatMul%'")


def test_import_returns_once_queryable_with_a_server_and_without(any_site):
    server = any_site.start()
    any_site.run("import", DATA / "cnn_bfc-train-step1.pb", "--job", "cnn")
    query = """SELECT run, step, max(max_peak_bytes) AS peak
               FROM steps JOIN rollup_memory USING (run) GROUP BY ALL"""
    expected = [{"run": "data", "step": 1, "peak": 69_964_544}]
    assert any_site.sql(query) == expected
    assert server.stop() == 0
    assert any_site.sql(query) == expected
    assert "Traceback" not in server.log.read_text()


@pytest.mark.long
def test_commands_leave_kafka_to_the_consumer(kafka_site):
    count = "SELECT count(*) AS steps FROM steps"
    kafka_site.run("import", DATA / "gpu-quirks.pbtxt", "--job", "gpu", "--no-wait")
    refusal = kafka_site.run("import", DATA / "gpu-quirks.pbtxt", "--job", "gpu", status=1)
    assert "no consumer holds" in refusal.stderr
    assert kafka_site.sql(count) == [{"steps": 0}]
    kafka_site.run("consumer", "--drain")
    assert kafka_site.sql(count) == [{"steps": 1}]
    assert kafka_site.sql("SELECT sum(kernel_ms) AS ms FROM rollup_ops") == [{"ms": 0.55}]


def test_scheduled_jobs_run_unasked(site):
    server = site.start(env={"STEPWATCH_ROLLUP_SECONDS": "0.2", "STEPWATCH_ALERT_SECONDS": "0.2"})
    steps = [make_step(n, seconds=n, peak_bytes=(1000 + n) << 20) for n in range(400)]
    server.post("/v1/envelopes", content=seal_steps(Sealer(), steps).SerializeToString())
    wait_until(lambda: server.rows("FROM alerts") and server.rows("FROM rollup_memory"))
    assert "memory_growth" in site.run("alerts").stdout
    assert "No alerts" in site.run("alerts", "--job", "other").stderr


def test_http_contract(site):
    server = site.start(env={"STEPWATCH_QUERY_ROWS": "2"})
    envelope = seal_steps(Sealer(), [make_step(id=0)])
    receipt = server.post("/v1/envelopes", content=envelope.SerializeToString()).json()
    assert receipt == {
        "positions": [{"topic": f"{site.prefix}.steps", "partition": 0, "offset": 0}]
    }
    assert server.post("/v1/wait", json=receipt).json()["refused"] == ["a step has no id"]
    receipt["positions"][0]["offset"] = 1
    assert not server.post("/v1/wait", json=receipt | {"timeout_seconds": 0.1}).json()["done"]

    answer = server.post("/v1/query", json={"sql": "FROM range($n)", "params": {"n": 5}})
    assert answer.json() == {"columns": ["range"], "rows": [[0], [1]], "truncated": True}
    assert len(server.rows("FROM range(5)")) == 5
    for refusal in (
        server.post("/v1/envelopes", content=b"junk"),
        server.post("/v1/query", json={"sql": "DROP TABLE steps"}),
        server.post("/v1/query", json={"sql": "SELECT $a", "params": {"a": [1, {"b": 2}]}}),
    ):
        assert refusal.status_code == 400
        assert refusal.json()["detail"]


def test_serve_restarts_its_consumer_and_takes_it_along_when_killed(site):
    server = site.start()
    supervisor = psutil.Process(server.process.pid)

    def find_consumer():
        return next(
            child for child in supervisor.children() if "spawn_main" in str(child.cmdline())
        )

    first = find_consumer()
    first.kill()
    wait_until(lambda: not first.is_running() and server.is_ready())
    assert server.rows("SELECT 1 AS one") == [{"one": 1}]
    supervisor.kill()

    def port_is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    wait_until(port_is_closed)
    assert site.sql("SELECT 1 AS one") == [{"one": 1}]
