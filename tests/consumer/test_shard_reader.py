"""Shards pass on what is not theirs, and keep their runs when more are added."""

import random
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, KafkaProducer

from stepwatch.errors import UnavailableError, UsageError
from stepwatch.wire.envelope import Origin, Sealer, parse, split
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.pipeline import make_step, seal_steps
from tests.support.programs import wait_until
from tests.support.shards import Shards, find_job

# Unlike steps, drops have no ids, so only the envelope's number keeps a copy out.
COUNTS = "SELECT job, run, count(*) FROM drops GROUP BY ALL"
STAYS, MOVES = find_job(of_2=0, of_3=0), find_job(of_2=1, of_3=1)
MOVES_TWICE = find_job(of_2=1, of_3=2)


@pytest.fixture
def shards(tmp_path, broker):
    with closing(Shards(tmp_path, broker.address)) as shards:
        yield shards


@pytest.fixture
def seal():
    sealer = Sealer()

    def seal(job, run="r", reason="test"):
        drops = [{"at_micros": 1_800_000_000_000_000, "reason": reason, "count": 1}]
        return sealer.seal(Origin(job, run), TOPIC_STEPS, Payload(drops=drops))

    return seal


def cut(envelope):
    """In two parts, as a client behind a proxy would."""
    parts = [parse(*split(envelope)) for _ in range(2)]
    for index, payload in enumerate((envelope.payload[:9], envelope.payload[9:])):
        parts[index].part_index, parts[index].part_count, parts[index].payload = index, 2, payload
    return parts


def test_wrong_shards_pass_messages_on_and_junk_stays(shards, seal):
    shards.start(0, of=2)
    shards.start(1, of=2)
    copied, (first, second) = seal(MOVES), cut(seal(MOVES))
    large = seal_steps(Sealer(), [make_step()], Origin(MOVES, "large"))
    large.compression, large.payload = (
        0,
        Payload(
            drops=[
                {"at_micros": 1, "count": 1, "reason": random.Random(1).randbytes(500_000).hex()}
            ]
        ).SerializeToString(),
    )
    shards.put(0, copied, seal(STAYS), first, large)
    shards.put(1, copied, seal(STAYS), second)
    with closing(KafkaProducer(bootstrap_servers=shards.kafka)) as producer:
        producer.send(f"{shards.prefix}.shard-1.steps", b"junk").get(10)
    shards.drain(0, 1, 0)
    assert shards.rows(COUNTS) == [(0, STAYS, "r", 2), (1, MOVES, "large", 1), (1, MOVES, "r", 2)]
    assert shards.rows("SELECT bytes FROM dead_letters") == [(1, b"junk")]
    assert [reader.passed_on for reader in shards.readers.values()] == [{1: 4}, {0: 1}]

    # A crash between passing on and committing, which is as if nothing had been read.
    with shards.store(0).transaction() as db:
        db.execute("DELETE FROM internal.offsets")
    before = shards.rows(COUNTS)
    shards.start(0, of=2)
    shards.drain(0, 1)
    assert shards.readers[0].passed_on == {1: 4}
    assert shards.rows(COUNTS) == before
    assert shards.rows("FROM internal.parts") == []


def test_message_waits_while_the_other_shard_refuses_it(shards, seal):
    topic = f"{shards.prefix}.shard-1.steps"
    with closing(KafkaAdminClient(bootstrap_servers=shards.kafka)) as admin:
        small = {"num_partitions": 1, "configs": {"max.message.bytes": "500"}}
        admin.create_topics({topic: small}, wait_for_metadata=True)
        shards.start(0, of=2)
        # No setting is sure to let this through, so it must not hold the shard up.
        oversize = cut(seal(MOVES))[0]
        oversize.payload = bytes(990_000)
        shards.put(
            0, oversize, seal(MOVES, reason=random.Random(1).randbytes(1000).hex()), seal(STAYS)
        )
        for _ in range(2):
            with pytest.raises(UnavailableError, match=f"too large for the topic {topic}"):
                shards.drain(0)
        assert shards.rows("SELECT bytes FROM dead_letters") == [(0, oversize.SerializeToString())]
        admin.delete_topics([topic])
        wait_until(lambda: topic not in admin.list_topics())
    shards.start(1, of=2)
    shards.start(0, of=2)
    shards.drain(0, 1)
    assert shards.rows(COUNTS) == [(0, STAYS, "r", 1), (1, MOVES, "r", 1)]


def test_raising_from_one_store_and_again_splits_no_run(shards, seal):
    shards.start(0, of=1)
    old, (first, second) = seal(MOVES_TWICE, "a"), cut(seal(MOVES, "in-parts"))
    shards.put(0, old, first)
    shards.drain(0)

    # The new shard is first, and a producer already sends to it.
    shards.start(1, of=2)
    shards.put(1, old, seal(MOVES_TWICE, "a"), second, seal(MOVES_TWICE, "b"))
    with pytest.raises(UnavailableError, match="waiting for shard 0 to start with shards = 2"):
        shards.drain(1)
    shards.start(0, of=2)
    shards.drain(1, 0)

    # Now the old shards are first. They go on as two until the third is there.
    shards.start(1, of=3)
    assert shards.readers[1].describe_wait() == "still one of 2, waiting for shard 2 to start"
    shards.put(1, seal(MOVES_TWICE, "c"))
    shards.drain(1)
    shards.start(2, of=3)
    # Shard 0 still counts two, so this goes by way of shard 1.
    shards.put(0, seal(MOVES_TWICE, "d"))
    shards.drain(0, 1)
    shards.start(0, of=3)
    shards.put(2, old, *(seal(MOVES_TWICE, run) for run in "abcd"))
    shards.drain(2, 1, 0)
    assert sorted(shards.rows(COUNTS)) == sorted(
        [
            (0, MOVES, "in-parts", 1),
            (0, MOVES_TWICE, "a", 3),
            (1, MOVES_TWICE, "b", 2),
            (1, MOVES_TWICE, "c", 2),
            (2, MOVES_TWICE, "d", 2),
        ]
    )


def test_run_that_is_read_but_not_yet_stored_is_kept(shards, seal):
    shards.start(0, of=1)
    shards.put(0, seal(STAYS))
    shards.drain(0)
    shards.start(0, of=2)
    shards.drain(0)
    shards.put(0, seal(MOVES))
    wait_until(lambda: shards.readers[0].poll(0.2))
    shards.start(1, of=2)
    shards.put(0, seal(MOVES, "new"))
    wait_until(lambda: shards.readers[0].poll(0.2) or shards.readers[0].passed_on)
    assert [shards.readers[0].find(MOVES, run) for run in ("r", "new")] == [0, 1]


def test_store_refuses_to_be_another_shard_or_one_of_fewer(shards, seal):
    shards.start(0, of=1)
    shards.put(0, seal(MOVES))
    shards.drain(0)
    shards.stop(0)
    with pytest.raises(UsageError, match="a single store, and so shard 0, and cannot become shard"):
        shards.start(1, of=2, store=0)
    # A mistyped number can be put right, since it has not come into force.
    shards.start(0, of=20)
    shards.start(1, of=20)
    shards.start(1, of=2)
    shards.start(0, of=2)
    assert [reader.shards for reader in shards.readers.values()] == [2, 2]
    shards.stop(1)
    with pytest.raises(UsageError, match="is shard 1, and cannot become shard 0"):
        shards.start(0, of=2, store=1)
    with pytest.raises(UsageError, match=r"store-0 is one of 2 shards.* cannot be lowered to 1"):
        shards.start(0, of=1)
    with pytest.raises(UsageError, match=r"shard 0 is one of 2 shards.* cannot be lowered to 1"):
        shards.start(0, of=1, store="new")


def test_kept_runs_outlast_the_loss_of_the_map_or_of_the_store(shards, seal):
    shards.start(0, of=1)
    shards.put(0, seal(MOVES))
    shards.drain(0)
    shards.start(1, of=2)
    shards.start(0, of=2)
    shards.stop(1)
    topic = f"{shards.prefix}.shard-map"
    with closing(KafkaAdminClient(bootstrap_servers=shards.kafka)) as admin:
        admin.delete_topics([topic])
    with closing(shards.transport(2).map_topic()) as found:
        wait_until(lambda: shards.readers[0].poll(0.1) or found.map.announced)
    shards.start(1, of=2)
    shards.start(0, of=2, store="replaced")
    shards.put(1, seal(MOVES))
    shards.drain(1, 0)
    assert shards.rows(COUNTS) == [("replaced", MOVES, "r", 2), (0, MOVES, "r", 1)]
