"""The procedure of docs/shards.md, with the real processes and a job that runs throughout."""

import json
import subprocess
from contextlib import closing

import pytest

from stepwatch.topics.transport import Transport
from stepwatch.wire.envelope import Origin, Sealer
from tests.support.pipeline import make_step, seal_steps
from tests.support.programs import free_port, wait_until
from tests.support.shards import find_job

pytestmark = pytest.mark.filterwarnings("ignore:This query sees only")

JOB = find_job(of_2=1, of_3=2)
LIVE = f"""
    import select, sys, stepwatch
    count = 0
    with stepwatch.init(job="{JOB}", run="live") as run:
        while not select.select([sys.stdin], [], [], 0.05)[0]:
            with run.step():
                count += 1
    print(count)"""
DIRECT = f"""
    import stepwatch
    with stepwatch.init(job="{JOB}", run="direct") as run, run.step():
        pass"""
COUNTS = """
    SELECT run, count(*) AS n FROM (SELECT run FROM steps UNION ALL SELECT run FROM operations)
    GROUP BY run"""


def count(service):
    return {row["run"]: row["n"] for row in service.rows(COUNTS)}


def test_single_store_becomes_the_first_shard_under_a_live_run(kafka_site):
    site, ports = kafka_site, [free_port(), free_port()]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    two = {"STEPWATCH_SHARDS": "2", "STEPWATCH_SHARD_URLS": ",".join(urls)}
    by_url = {"STEPWATCH_KAFKA": "", "STEPWATCH_DATA": "", "STEPWATCH_URL": urls[0]}
    first = site.start(port=ports[0])
    job = site.job(LIVE, env=by_url, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    wait_until(lambda: count(first))

    new = two | {"STEPWATCH_SHARD": "1", "STEPWATCH_DATA": str(site.folder / "second")}
    second = site.start("consumer", port=ports[1], env=new, wait=False)
    first.stop()
    first = site.start(port=ports[0], env=two)
    wait_until(second.is_ready)

    # A gateway sends a kept run straight to its shard. It and a job skip a shard that is not there.
    three = Transport(site.kafka, site.data, site.prefix, shards=3)
    sealed = [seal_steps(Sealer(), [make_step()], Origin(JOB, run)) for run in ("live", "new")]
    with closing(three.publisher()) as gateway:

        def find_topics():
            return [at.partition.topic.removeprefix(site.prefix) for at in gateway.publish(sealed)]

        wait_until(lambda: find_topics() == [".steps", ".shard-1.steps"])
    direct = site.job(DIRECT, env={"STEPWATCH_SHARDS": "3"})

    # Whether it knows of shards or not, `import` returns once the right one has the data.
    record = {"operation": "load", "start_time": 1.8e12, "duration_ms": 4}
    (file := site.folder / "operations.json").write_text(json.dumps(record))
    site.run("import", file, "--job", JOB, "--run", "routed", env=by_url)
    assert count(second)["routed"] == 1
    assert direct.wait(60) == 0
    second.settle()
    assert "passed_on_messages_total 0.0" in first.read_metrics()
    site.run("import", file, "--job", JOB, "--run", "passed", "--url", urls[0])
    assert count(second)["passed"] == 1
    assert "passed_on_messages_total 1.0" in first.read_metrics()

    steps = int(job.communicate("stop\n", 60)[0])
    first.settle()
    assert count(first) == {"live": steps + 1}
    assert count(second) == {"new": 1, "direct": 1, "routed": 1, "passed": 1}
    assert first.rows("SELECT rule FROM alerts WHERE rule = 'worker_died'") == []
