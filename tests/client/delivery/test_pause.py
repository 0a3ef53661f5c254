"""A client whose gateway asks for a pause between requests."""

import threading
from types import SimpleNamespace

import pytest

import stepwatch
from stepwatch.client.delivery.destination import Destination
from stepwatch.client.delivery.shipper import Shipper
from stepwatch.client.delivery.spool import Spool
from stepwatch.wire.envelope import Sealer, open_payload
from stepwatch.wire.v1.payload_pb2 import STATUS_FINISHED, Payload
from tests.support.gateway import gateway, seal
from tests.support.programs import wait_until


def asking_for(seconds):
    return gateway(pace=SimpleNamespace(hear=lambda producer, now: seconds))


@pytest.fixture
def paused(tmp_path):
    """Spools envelopes for a shipper that has sent one, and whose clock stands still."""
    with asking_for(10) as (http, topics):
        destination, sealer = Destination("url", str(http.base_url)), Sealer()
        spool, now = Spool(tmp_path, destination, 1 << 24), [1.0]
        looked = threading.Event()

        def read_clock():
            looked.set()
            return now[0]

        shipper = Shipper(spool, destination, read_clock)

        def add(**fields):
            envelope = seal(sealer)
            for name, value in fields.items():
                setattr(envelope, name, value)
            spool.add(envelope, 1)
            looked.clear()
            shipper.wake()
            assert looked.wait(60)

        add()
        wait_until(lambda: not len(spool))
        try:
            yield SimpleNamespace(add=add, shipper=shipper, spool=spool, topics=topics, now=now)
        finally:
            shipper.stop()


def sent(client):
    wait_until(lambda: not len(client.spool))
    return [[envelope.sequence for envelope in request] for request in client.topics.requests]


@pytest.mark.parametrize("ending", ["time", "heartbeat", "closing"])
def test_what_waits_goes_in_one_request_when_the_pause_ends(paused, ending):
    for _ in range(3):
        paused.add()
    assert len(paused.spool) == 3
    if ending == "closing":
        paused.shipper.close(None)
    else:
        paused.now[0] += 12 * (ending == "time")
        paused.shipper.wake(ends_pause=ending == "heartbeat")
    assert sent(paused) == [[1], [2, 3, 4]]


def test_backlog_that_needs_several_requests_is_sent_without_more_pauses(paused):
    for size in (100_000, 100_000, 300_000, 10, 10):
        paused.add(payload=bytes(size))
    paused.shipper.wake(ends_pause=True)
    requests = sent(paused)
    assert requests[:3] == [[1], [2, 3], [4]]
    assert paused.topics.sequences == [1, 2, 3, 4, 5, 6]


def test_bad_envelope_costs_its_neighbours_nothing(paused):
    for version in (1, 9, 1):
        paused.add(version=version)
    paused.shipper.close(None)
    assert sent(paused) == [[1], [2], [4]]
    assert paused.spool.take_lost().total() == 1


def test_job_that_is_asked_to_pause_sends_every_step_and_its_end():
    with asking_for(10) as (http, topics):
        with stepwatch.init("job", url=str(http.base_url)) as run:
            wait_until(lambda: topics.requests)
            for _ in range(5):
                with run.step():
                    pass
        payloads = [Payload.FromString(open_payload(e)) for r in topics.requests for e in r]
    assert [step.number for payload in payloads for step in payload.steps] == list(range(5))
    assert STATUS_FINISHED in [payload.heartbeat.status for payload in payloads]
