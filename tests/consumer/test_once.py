"""Sending twice stores once, and a bad message harms only itself."""

import itertools
import random
from datetime import UTC, datetime

import pytest

from stepwatch.consumer import parts
from stepwatch.wire import envelope as wire
from stepwatch.wire.v1.envelope_pb2 import COMPRESSION_NONE, TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import STATUS_FAILED, STATUS_RUNNING, Heartbeat, Payload, Trace
from stepwatch.wire.v1.step_stats_pb2 import RunMetadata, StepStats
from tests.support.pipeline import ORIGIN, START_MICROS, make_step, seal_steps, seal_trace
from tests.support.programs import DATA

STATS = RunMetadata.FromString((DATA / "mlp_bfc-infer-step1.pb").read_bytes()).step_stats


def big_trace(pipeline):
    label = random.Random(3).randbytes(2 * wire.PART_BYTES).hex()
    stats = StepStats(dev_stats=[{"node_stats": [{"node_name": "big", "timeline_label": label}]}])
    return wire.split(seal_trace(pipeline.sealer, stats))


def test_repeated_envelopes_add_nothing_and_leave_one_range(pipeline):
    sent = [seal_steps(pipeline.sealer, [make_step(number)]) for number in range(30)]
    # The copies say something else, to show that it is the sequence number that stops them.
    copies = [seal_steps(wire.Sealer(), [make_step(-1)]) for _ in sent]
    for copy, original in zip(copies, sent, strict=True):
        copy.producer_id, copy.sequence = original.producer_id, original.sequence
    order = random.Random(4).sample(range(30), 30)
    for start in range(0, 30, 6):
        pipeline.send(*(sent[i] for i in order[start : start + 6]), copies[order[start]])
    pipeline.send(*copies)
    assert pipeline.tuples("SELECT step FROM steps ORDER BY step") == [(n,) for n in range(30)]
    assert pipeline.tuples("SELECT first_sequence, last_sequence FROM internal.received") == [
        (1, 30)
    ]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_timed_and_traced_step_is_one_row(pipeline, order, together):
    step = make_step(5)
    trace = seal_trace(pipeline.sealer, STATS, step)
    step.MergeFrom(make_step(5, id=step.id, duration_nanos=12_500_000, peak_bytes=900))
    halves = [(trace, seal_steps(pipeline.sealer, [step]))[index] for index in order]
    for batch in [halves] if together else [[half] for half in halves]:
        pipeline.send(*batch)
    assert pipeline.tuples("SELECT step, duration_ms, traced FROM steps") == [(5, 12.5, True)]
    assert pipeline.tuples("SELECT allocator, peak_bytes FROM step_memory ORDER BY 1") == [
        ("bfc_cpu_allocator_for_gpu", 2_547_456),
        ("host", 900),
    ]


def test_repeated_step_number_is_another_step(pipeline):
    pipeline.send_steps([make_step(100), make_step(100, seconds=60)])
    assert pipeline.value("SELECT count(*) FROM steps WHERE step = 100") == 2


def test_same_trace_from_another_producer_adds_nothing_but_a_second_trace_does(pipeline):
    step = make_step()
    pipeline.send(*(seal_trace(wire.Sealer(), STATS, step) for _ in range(2)))
    pipeline.send(*(seal_trace(wire.Sealer(), STATS, step, index) for index in (0, 1)))
    assert pipeline.value("SELECT count(*) FROM node_stats") == 2 * 19
    assert pipeline.value("SELECT count(*) FROM steps") == 1
    assert pipeline.value("SELECT count(*) FROM step_memory") == 1


def test_bad_messages_become_dead_letters_and_their_neighbours_are_stored(pipeline):
    def sealed(payload, /, **changes):
        envelope = pipeline.sealer.seal(ORIGIN, TOPIC_STEPS, payload)
        for field, value in changes.items():
            setattr(envelope, field, value)
        return envelope.SerializeToString()

    def with_step(**fields):
        return sealed(Payload(steps=[make_step(**fields)]))

    bad = {
        b"\xff\xffjunk": "not a protobuf Envelope",
        b"": "version 0",
        sealed(Payload(), version=9): "version 9",
        sealed(Payload(), payload=b"not zstd"): "does not decompress",
        sealed(Payload(), compression=COMPRESSION_NONE, payload=b"\x12\x7f"): "not a valid Payload",
        with_step(id=0): "no id",
        with_step(phase=7): "unknown phase",
        with_step(started_at_micros=2**63 - 1): "not a time",
        with_step(duration_nanos=-1): "negative duration",
        with_step(duration_nanos=2**63 - 1): "over 20 years",
        with_step(peak_bytes=-1): "negative peak_bytes",
        with_step(memory=[{"peak_bytes": 1}]): "allocator's name",
        sealed(Payload(traces=[Trace(step_stats=STATS)])): "names no step",
        sealed(Payload(heartbeat=Heartbeat(at_micros=1))): "unknown status",
    }
    good = [with_step(number=number) for number in range(len(bad))]
    pipeline.put_raw(*itertools.chain(*zip(bad, good, strict=True)))
    pipeline.drain()
    pipeline.drain()
    assert pipeline.value("SELECT count(*) FROM steps") == len(good)
    letters = pipeline.rows("FROM dead_letters ORDER BY position")
    assert [(row["position"], row["bytes"]) for row in letters] == [
        (2 * index, value) for index, value in enumerate(bad)
    ]
    for row in letters:
        assert bad[row["bytes"]] in row["reason"]


def test_sound_copy_of_a_damaged_envelope_is_stored(pipeline):
    sound = seal_steps(pipeline.sealer, [make_step()])
    damaged = wire.parse(sound.SerializeToString())
    damaged.compression, damaged.payload = COMPRESSION_NONE, b"\x12\x7f"
    pipeline.send(damaged, sound)
    assert pipeline.value("SELECT count(*) FROM steps") == 1
    assert pipeline.value("SELECT count(*) FROM dead_letters") == 1


def test_damaged_payloads_never_stop_the_consumer(pipeline):
    noise = random.Random(5)
    beat = Heartbeat(at_micros=START_MICROS, status=STATUS_RUNNING, tags={"a": "b", "c": "d"})
    trace = Trace(step=make_step(duration_nanos=5, peak_bytes=1), step_stats=STATS)
    content = Payload(heartbeat=beat, steps=[make_step()], traces=[trace]).SerializeToString()
    sent = []
    for _ in range(300):
        changed = bytearray(content)
        changed[noise.randrange(noise.choice([150, len(content)]))] = noise.randrange(256)
        envelope = seal_steps(pipeline.sealer, [])
        envelope.compression, envelope.payload = COMPRESSION_NONE, bytes(changed)
        sent.append(envelope)
    pipeline.send(*sent)
    stored = pipeline.value("SELECT sum(last_sequence - first_sequence + 1) FROM internal.received")
    assert 0 < stored < 300
    assert stored + pipeline.value("SELECT count(*) FROM dead_letters") == 300


def test_parts_survive_restarts_repeats_and_any_order(pipeline):
    first, second, third = big_trace(pipeline)
    for part in (third, first, first, second, third):
        pipeline.put_raw(part)
        pipeline.drain()
    assert pipeline.value("SELECT length(timeline_label) FROM node_stats") == 4 * wire.PART_BYTES
    assert pipeline.rows("FROM internal.parts") == pipeline.rows("FROM dead_letters") == []


def test_parts_that_never_complete_become_dead_letters(pipeline, monkeypatch):
    arrived = big_trace(pipeline)[:2]
    pipeline.put_raw(*arrived)
    pipeline.drain()
    pipeline.drain()
    assert pipeline.rows("FROM dead_letters") == []
    monkeypatch.setattr(parts, "LONGEST_WAIT", parts.LONGEST_WAIT * 0)
    pipeline.drain()
    assert pipeline.tuples("SELECT bytes, reason FROM dead_letters ORDER BY position") == [
        (part, "only 2 of the envelope's 3 parts arrived") for part in arrived
    ]


def test_latest_heartbeat_decides_a_runs_status_in_any_order(pipeline):
    def beat(worker, seconds, status, **fields):
        heartbeat = Heartbeat(at_micros=START_MICROS + seconds * 10**6, status=status, **fields)
        origin = wire.Origin("job", "run", worker)
        pipeline.send(pipeline.sealer.seal(origin, TOPIC_STEPS, Payload(heartbeat=heartbeat)))

    beat("0", 3, STATUS_RUNNING, tags={"model": "large"})
    beat("1", 9, STATUS_FAILED, error="MemoryError")
    beat("1", 0, STATUS_RUNNING)
    pipeline.send_steps([make_step(seconds=10, duration_nanos=10**9)])
    assert pipeline.rows("FROM runs") == [
        {
            "job": "job",
            "run": "run",
            "status": "failed",
            "started_at": datetime.fromtimestamp(START_MICROS / 1e6, UTC),
            "last_seen_at": datetime.fromtimestamp(START_MICROS / 1e6 + 11, UTC),
            "workers": 2,
            "tags": {"model": "large"},
            "error": "MemoryError",
        }
    ]
