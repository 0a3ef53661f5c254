"""Two real brokers, each the only holder of its partitions. One of them dies, and returns."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime

import pytest
from kafka import KafkaAdminClient
from kafka.errors import RetriableError

from stepwatch.config.kafka import KafkaOptions
from stepwatch.consumer.loop import Consumer
from stepwatch.errors import UnavailableError
from stepwatch.topics.contract import topic_names
from stepwatch.topics.transport import Transport
from stepwatch.web.api.status import Ingest, Running, collect_status, find_problems
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Heartbeat, Payload
from tests.support.broker import Broker
from tests.support.pipeline import Pipeline, make_step, seal_steps
from tests.support.programs import wait_until

TOPIC = "stepwatch.steps"
WORKERS = [Origin("job", "run", str(number)) for number in range(8)]
STATES = "SELECT DISTINCT status FROM workers"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def brokers(tmp_path_factory, stack):
    first = Broker(tmp_path_factory.mktemp("first"))
    second = Broker(tmp_path_factory.mktemp("second"), joins=first)
    for broker in (first, second):
        broker.start()
        stack.callback(broker.stop)
    return first, second


def publish_steps(pipeline, workers, number):
    sealed = [seal_steps(pipeline.sealer, [make_step(number)], worker) for worker in workers]
    return pipeline.publisher.publish(sealed)


def list_problems(consumer, store):
    now = datetime.now(UTC)
    running = Running(now, Ingest(*consumer.measure_lag(), consumer.problem), [])
    return list(find_problems(collect_status(store, running, 10, now)))


@pytest.mark.long
def test_partition_without_a_leader_holds_up_only_itself(brokers, stack, tmp_path):
    first, second = brokers
    admin = stack.enter_context(closing(KafkaAdminClient(bootstrap_servers=first.address)))
    wait_until(lambda: sum(not b["is_fenced"] for b in admin.describe_cluster()["brokers"]) == 2)
    plans = {name: {"assignments": {0: [1]}} for name in topic_names("stepwatch").values()}
    admin.create_topics(plans | {TOPIC: {"assignments": {0: [1], 1: [2]}}}, wait_for_metadata=True)
    transport = Transport(first.address, tmp_path, "stepwatch")
    pipeline = stack.enter_context(closing(Pipeline(tmp_path / "data", transport)))
    alive = Payload(heartbeat=Heartbeat(at_micros=1_700_000_000_000_000, status="STATUS_RUNNING"))
    pipeline.serve(*[pipeline.sealer.seal(worker, TOPIC_STEPS, alive) for worker in WORKERS])
    assert pipeline.tuples(STATES) == [("running",)]
    unread = publish_steps(pipeline, WORKERS, 1)
    spared = [w for w, at in zip(WORKERS, unread, strict=True) if at.partition.number == 0]
    assert 0 < len(spared) < len(WORKERS)

    # Every worker has been silent for long enough to be lost, were all partitions read.
    reader = stack.enter_context(closing(transport.reader()))
    consumer, stop = Consumer(reader, pipeline.store, lost_seconds=0.001), threading.Event()
    second.stop()
    outcome = stack.enter_context(ThreadPoolExecutor(1)).submit(consumer.run, stop)
    stack.callback(stop.set)

    def has_no_leader():
        [topic] = admin.describe_topics([TOPIC])
        return any(partition["leader_id"] == -1 for partition in topic["partitions"])

    # First the dead broker is still named as the leader, and then nobody is.
    wait_until(lambda: consumer.problem)
    assert consumer.wait_for(publish_steps(pipeline, spared, 2), 60)
    wait_until(lambda: retrying(has_no_leader))
    for number in (3, 4, 5):
        assert not consumer.catch_up(0.1)
        assert consumer.wait_for(publish_steps(pipeline, spared, number), 60)
    assert pipeline.value("SELECT count(*) FROM steps") == 5 * len(spared)
    assert pipeline.tuples(STATES) == [("running",)]
    [problem] = list_problems(consumer, pipeline.store)
    assert f"no leader answers for 1 of 5 partitions ({TOPIC}-1)" in problem
    assert sum(consumer.measure_lag()[0].values()) == 0
    copy = Transport(first.address, tmp_path, "stepwatch", KafkaOptions(group="copy"))
    with closing(Pipeline(tmp_path / "copy", copy)) as drained:
        with pytest.raises(UnavailableError, match="no leader answers"):
            drained.drain()
        assert drained.value("SELECT count(*) FROM steps") == 5 * len(spared)

    second.start()
    assert consumer.catch_up(90)
    assert pipeline.value("SELECT count(*) FROM steps") == len(WORKERS) + 4 * len(spared)
    assert pipeline.rows("FROM gaps") == []
    wait_until(lambda: consumer.catch_up(30) and pipeline.tuples(STATES) == [("lost",)])
    assert list_problems(consumer, pipeline.store) == []
    assert not outcome.done()


def retrying(ask):
    """An admin client may choose the dead broker."""
    try:
        return ask()
    except RetriableError:
        return None
