"""Whole batches of envelopes are read as one at a time would be."""

import random
import threading
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest
import zstandard

from stepwatch.consumer.envelopes import measure_small, open_small, parse_all
from stepwatch.consumer.loop import Consumer
from stepwatch.consumer.received import Received
from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.wire import envelope as wire
from tests.support.pipeline import make_step, seal_steps


def mutations(content, count):
    rng = random.Random(1)
    for _ in range(count):
        changed, at = bytearray(content), rng.randrange(len(content))
        changed[at : at + rng.choice((0, 1, 1, 1, 2))] = rng.randbytes(rng.choice((0, 1, 1, 1, 2)))
        yield bytes(changed)


def test_batch_gives_the_fields_and_reasons_of_protobuf():
    good = seal_steps(wire.Sealer(), [make_step()])
    good.producer_id, good.payload = "p", b"x"
    refused = 0
    for value in mutations(good.SerializeToString(), 3000):
        table, reasons = parse_all([good.SerializeToString(), value])
        try:
            expected, reason = wire.parse(value), {}
        except BadInputError as error:
            expected, reason, refused = None, {1: str(error)}, refused + 1
        assert reasons == reason, value
        for row, envelope in zip(table.to_pylist(), (good, expected), strict=True):
            assert not envelope or row == {name: getattr(envelope, name) for name in row}, value
    assert 1000 < refused < 2900


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize("size", [1, 255, 256, 16_384])
def test_small_frame_opens_as_it_would_alone_or_is_left(size, has_checksum):
    content = random.Random(size).randbytes(min(size, 16)).ljust(size, b"a")
    frame = zstandard.ZstdCompressor(write_checksum=has_checksum).compress(content)
    envelopes = [seal_steps(wire.Sealer(), []) for _ in range(301)]
    for envelope, payload in zip(envelopes, (frame, *mutations(frame, 300)), strict=True):
        envelope.payload = payload
    table, _ = parse_all([envelope.SerializeToString() for envelope in envelopes])
    sizes = measure_small(table)
    assert (sizes[0], open_small(table["payload"][:1])) == (size, [content])
    for row in np.flatnonzero(sizes):
        if opened := open_small(table["payload"][row : row + 1]):
            assert opened == [wire.open_payload(envelopes[row])]
            assert len(opened[0]) == sizes[row]


def test_ranges_hold_what_a_set_would(pipeline):
    rng, stored = random.Random(2), set()
    numbers = [*range(1, 25), 2**63 - 2, 2**63 - 1]
    for _ in range(40):
        keys = [(rng.choice("abc"), rng.choice(numbers)) for _ in range(rng.randrange(1, 12))]
        table = pa.table(list(zip(*keys, strict=True)), ["producer_id", "sequence"])
        rows = np.arange(len(keys))
        with pipeline.store.transaction() as db:
            received = Received(db, table)
            held, copies = received.holds(rows), received.find_copies(rows)
            received.add(rows[~held & ~copies])
            received.save()
        assert held.tolist() == [key in stored for key in keys]
        assert copies.tolist() == [key in keys[:row] for row, key in enumerate(keys)]
        stored.update(keys)
    starts = sum((producer, number - 1) not in stored for producer, number in stored)
    assert pipeline.value("SELECT count(*) FROM internal.received") == starts


@pytest.mark.parametrize("limit", ["MOST_ITEMS", "BATCH_BYTES"])
def test_batch_that_is_cut_stores_and_refuses_each_message_once(pipeline, monkeypatch, limit):
    monkeypatch.setattr(f"stepwatch.consumer.ingest.{limit}", 40)
    counts = [1, 1, 1, 2000, 1, 1, 2000, 2000, 1]
    sent = [seal_steps(pipeline.sealer, [make_step() for _ in range(n)]) for n in counts]
    for envelope in sent:
        pipeline.put_raw(envelope.SerializeToString(), b"junk", sent[0].SerializeToString())
    pipeline.drain()
    assert pipeline.value("SELECT count(*) FROM steps") == sum(counts)
    assert pipeline.tuples("SELECT position FROM dead_letters ORDER BY 1") == [
        (3 * n + 1,) for n in range(len(counts))
    ]


def test_rest_of_a_cut_batch_is_dealt_with_once_after_an_outage(pipeline, monkeypatch):
    monkeypatch.setattr("stepwatch.consumer.ingest.BATCH_BYTES", 40)
    monkeypatch.setattr("stepwatch.consumer.loop._RETRY_SECONDS", 0)
    for _ in range(4):
        large = seal_steps(pipeline.sealer, [make_step() for _ in range(2000)])
        pipeline.put_raw(large.SerializeToString(), b"junk")
    with closing(pipeline.transport.reader()) as reader:
        poll, stored, stop = reader.poll, [], threading.Event()

        def poll_with_an_outage(seconds):
            stored.append(pipeline.value("SELECT count(*) FROM steps"))
            if len(stored) == 3:
                raise UnavailableError("the topics are away")
            if len(stored) == 10:
                stop.set()
            return poll(seconds)

        monkeypatch.setattr(reader, "poll", poll_with_an_outage)
        Consumer(reader, pipeline.store).run(stop)
    assert stored == [0, 2000, 4000, 4000, 6000, 8000, 8000, 8000, 8000, 8000]
    assert pipeline.tuples("SELECT position FROM dead_letters ORDER BY 1") == [
        (n,) for n in (1, 3, 5, 7)
    ]
