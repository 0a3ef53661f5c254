"""The rarer ways in, with two real shards: the debugger, `resend` and replayed dead letters."""

from contextlib import closing

import pytest

from stepwatch.client.delivery.destination import Destination
from stepwatch.client.delivery.spool import Spool
from stepwatch.consumer.dead_letters import store_dead_letters
from stepwatch.store.database import Store
from stepwatch.topics.contract import Message, Partition, Position
from stepwatch.wire.envelope import Origin, Sealer
from tests.support.debugging import watch_options
from tests.support.empty_store import ensure_store
from tests.support.history import START
from tests.support.pipeline import make_step, seal_steps
from tests.support.programs import free_port, wait_until
from tests.support.shards import find_job

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:This query sees only")]

JOB = find_job(of_2=1)


def seal(run):
    return seal_steps(Sealer(), [make_step()], Origin(JOB, run))


def test_each_reaches_the_jobs_shard_without_being_passed_on(kafka_site, tf1):
    site, ports = kafka_site, [free_port(), free_port()]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    site.env |= {"STEPWATCH_SHARDS": "2", "STEPWATCH_SHARD_URLS": ",".join(urls)}
    with closing(Store(ensure_store(site.data))) as store, store.transaction() as db:
        position = Position(Partition(f"{site.prefix}.steps", 0), 7)
        letter = Message(position, seal("replayed").SerializeToString())
        store_dead_letters(db, [(letter, "an older release refused it")], START)
    own = {"STEPWATCH_SHARD": "1", "STEPWATCH_DATA": str(site.folder / "second")}
    second = site.start("consumer", port=ports[1], env=own, wait=False)
    wait_until(site.transport.has_map)
    first = site.start(port=ports[0])
    wait_until(second.is_ready)

    assert "Stored 1; 0 still" in site.run("dead-letters", "replay", "--all").stderr
    assert second.rows("SELECT run FROM steps") == [{"run": "replayed"}]

    destination = Destination("kafka", site.kafka, site.prefix)
    with closing(Spool(site.folder / "spool", destination, 1 << 20)) as spool:
        spool.open()
        spool.add(seal("resent"), 1)
    assert "Sent 1 envelope" in site.run("resend").stderr

    with tf1.Graph().as_default(), tf1.Session() as session:
        inputs = tf1.placeholder(tf1.float32)
        outputs = tf1.negative(inputs, name="out")
        url = f"grpc://{first.grpc}/{JOB}/debugged"
        options = watch_options(tf1, session, url, node_name_regex_allowlist="out")
        session.run(outputs, {inputs: 2}, options)
    tensors = wait_until(lambda: second.rows("SELECT run, numbers FROM debug_tensors"))
    assert tensors == [{"run": "debugged", "numbers": [-2]}]

    for shard in first, second:
        shard.settle()
    runs = second.rows("SELECT run FROM runs ORDER BY run")
    assert [row["run"] for row in runs] == ["debugged", "replayed", "resent"]
    assert first.rows("FROM runs") == first.rows("FROM dead_letters") == []
    assert "passed_on_messages_total 0.0" in first.read_metrics()
