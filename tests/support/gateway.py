"""A real HTTP intake in this process, on topics that can be made to stall or fail."""

import threading
from contextlib import ExitStack, closing, contextmanager

import httpx

from stepwatch.errors import UnavailableError
from stepwatch.gateway.intake import intake_routes
from stepwatch.gateway.readiness import WatchedPublisher
from stepwatch.http.app import listen, local_url, make_app, serving
from stepwatch.http.metrics import make_registry, metrics_routes
from stepwatch.settings import load
from stepwatch.topics.contract import Partition, Position
from stepwatch.wire.envelope import Origin, Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload


class Topics:
    """Like Kafka, it answers later. An envelope's offset is its sequence number."""

    def __init__(self):
        self.flowing = threading.Event()
        self.flowing.set()
        self.is_down = False
        self.requests = []

    @property
    def sequences(self):
        return [envelope.sequence for request in self.requests for envelope in request]

    def probe(self):
        if self.is_down:
            raise UnavailableError("broker-7 is away")

    def submit(self, requests, report):
        def answer():
            assert self.flowing.wait(60)
            for index, request in enumerate(requests):
                report(index, [Position(Partition("steps", 0), e.sequence) for e in request])

        self.probe()
        self.requests += requests
        threading.Thread(target=answer).start()

    def close(self):
        self.flowing.set()


@contextmanager
def gateway(*more_routers, pace=None, **given):
    topics, registry, settings = Topics(), make_registry(), load(**given)
    publisher = WatchedPublisher(topics, topics.probe)
    routers = [intake_routes(publisher, registry, settings, pace), metrics_routes(registry)]
    app = make_app(settings, [*routers, *more_routers], lambda: publisher.problem, True)
    with ExitStack() as stack:
        listener = stack.enter_context(listen("127.0.0.1:0"))
        stack.enter_context(serving(app, listener))
        http = httpx.Client(base_url=local_url(listener), trust_env=False, timeout=60)
        stack.enter_context(http)
        stack.enter_context(closing(publisher))
        yield http, topics


def seal(sealer=None, payload=None):
    envelope = (sealer or Sealer()).seal(Origin("j", "r"), TOPIC_STEPS, Payload())
    if payload is not None:
        envelope.payload = payload
    return envelope


def send(http, envelope):
    return http.post("/v1/envelopes", content=envelope.SerializeToString())
