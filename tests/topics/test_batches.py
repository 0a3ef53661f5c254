"""Several requests as one commit or one flush."""

import random
import sqlite3
from contextlib import closing
from queue import SimpleQueue

import pytest
from kafka import KafkaAdminClient
from kafka.partitioner import murmur2

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.topics.contract import topic_names
from stepwatch.topics.embedded import FILE_NAME
from stepwatch.wire.envelope import PART_BYTES, Origin, Sealer, split
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.programs import wait_until


def seal(worker, size=10):
    envelope = Sealer().seal(Origin("j", "r", str(worker)), TOPIC_STEPS, Payload())
    envelope.payload = random.Random(worker).randbytes(size)
    return envelope


def submit(site, requests):
    reports = SimpleQueue()
    with closing(site.transport.publisher()) as publisher:
        publisher.submit(requests, lambda *report: reports.put(report))
        outcomes = dict(reports.get(timeout=60) for _ in requests)
    assert reports.empty()
    return [outcomes[index] for index in range(len(requests))]


def test_each_request_gets_the_positions_of_its_own_envelopes(any_site):
    requests = [[seal(1), seal(2)], [], [seal(3, 2 * PART_BYTES + 1)], [seal(1)]]
    outcomes, held = submit(any_site, requests), {}
    with closing(any_site.transport.reader()) as reader:
        reader.seek(dict.fromkeys(reader.extents(), 0))
        wait_until(lambda: held.update(reader.poll(0.1)) or len(held) == 6)
    assert [[held[position] for position in outcome] for outcome in outcomes] == [
        [split(envelope)[-1] for envelope in request] for request in requests
    ]


def test_request_that_kafka_refuses_fails_alone(kafka_site):
    with closing(KafkaAdminClient(bootstrap_servers=kafka_site.kafka)) as admin:
        small = {"num_partitions": 1, "configs": {"max.message.bytes": "2000"}}
        names = topic_names(kafka_site.prefix).values()
        admin.create_topics(dict.fromkeys(names, small), wait_for_metadata=True)
    before, large, after = submit(kafka_site, [[seal(1)], [seal(2, 9000)], [seal(3)]])
    assert isinstance(large, BadInputError)
    assert [before[0].offset, after[0].offset] == [0, 1]


def test_worker_goes_to_the_partition_that_other_producers_choose(kafka_site):
    outcomes = submit(kafka_site, [[seal(worker)] for worker in range(30)])
    assert [position.partition.number for [position] in outcomes] == [
        (murmur2(b"j\0r\0%d" % worker) & 0x7FFFFFFF) % 4 for worker in range(30)
    ]


@pytest.fixture
def on_connect(monkeypatch):
    """Has a function see every SQLite connection that is opened."""
    connect = sqlite3.connect

    def start(prepare):
        def connect_and_prepare(*arguments, **options):
            prepare(db := connect(*arguments, **options))
            return db

        monkeypatch.setattr(sqlite3, "connect", connect_and_prepare)

    return start


def test_request_that_does_not_fit_on_the_disk_fails_alone(site, on_connect):
    on_connect(lambda db: db.execute("PRAGMA max_page_count = 50"))
    before, large, after = submit(site, [[seal(1)], [seal(2, 800_000)], [seal(3)]])
    assert isinstance(large, UnavailableError)
    assert [before[0].offset, after[0].offset] == [0, 1]


def test_embedded_checkpoints_keep_the_log_short_and_never_race_a_commit(site, on_connect):
    site.transport.publisher().close()
    file, could_write = site.data / FILE_NAME, []
    rival = sqlite3.connect(file, timeout=0, isolation_level=None)

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            try:
                rival.executescript("BEGIN IMMEDIATE; ROLLBACK")
                could_write.append(True)
            except sqlite3.OperationalError:
                could_write.append(False)

    on_connect(lambda db: db.set_trace_callback(try_to_write))
    with closing(rival), closing(site.transport.publisher()) as publisher:
        for worker in range(30):
            size, checkpoints = file.stat().st_size, len(could_write)
            publisher.publish([seal(worker, 700_000)])
            # Only a checkpoint writes to the main file, so this would show an automatic one.
            assert (file.stat().st_size > size) == (len(could_write) > checkpoints)
            assert file.with_name(f"{FILE_NAME}-wal").stat().st_size < 6 << 20
    assert set(could_write) == {False}
