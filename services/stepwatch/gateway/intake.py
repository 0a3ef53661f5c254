"""HTTP intake. It keeps nothing, and answers success only once the topic has the data."""

from typing import Annotated

from fastapi import APIRouter, Request
from prometheus_client import CollectorRegistry
from pydantic import BaseModel, Field

from stepwatch.errors import BadInputError
from stepwatch.gateway.backlog import Backlog, Lane
from stepwatch.gateway.counters import counting_route
from stepwatch.http.bodies import check_nesting
from stepwatch.importers.content import as_text
from stepwatch.importers.operations import read_operations
from stepwatch.settings import Settings
from stepwatch.topics.contract import Partition, Position, Publisher
from stepwatch.wire import envelope as wire
from stepwatch.wire.phase import parse_phase
from stepwatch.wire.v1.envelope_pb2 import TOPIC_OPERATIONS

_BINARY = {"schema": {"type": "string", "format": "binary"}}


class TopicPosition(BaseModel):
    topic: str
    partition: Annotated[int, Field(ge=0, lt=1 << 31)]
    offset: Annotated[int, Field(ge=0, lt=1 << 63)]

    def position(self) -> Position:
        return Position(Partition(self.topic, self.partition), self.offset)


class Receipt(BaseModel):
    positions: list[TopicPosition]

    @classmethod
    def of(cls, positions: list[Position]) -> "Receipt":
        return cls(
            positions=[
                TopicPosition(topic=topic, partition=number, offset=offset)
                for (topic, number), offset in positions
            ]
        )


def intake_routes(
    publisher: Publisher, registry: CollectorRegistry, settings: Settings
) -> APIRouter:
    router = APIRouter(route_class=counting_route(registry))
    sealer = wire.Sealer()
    backlog = Backlog(settings.intake_buffer_mb << 20, settings.intake_requests)
    lane = Lane("to be published")

    @router.post(
        "/v1/envelopes",
        openapi_extra={"requestBody": {"content": {"application/x-protobuf": _BINARY}}},
    )
    async def publish_envelope(request: Request) -> Receipt:
        """Publish one `stepwatch.wire.v1.Envelope`. Sending it twice stores it once."""
        async with backlog.holding(request) as body:
            envelope = wire.parse(body)
            if envelope.part_count and len(envelope.payload) > wire.PART_BYTES:
                raise BadInputError(f"a part's payload is at most {wire.PART_BYTES:,} bytes")
            if not envelope.part_index:
                wire.check_declared_size(envelope)
            return Receipt.of(await lane.run(lambda: publisher.publish([envelope])))

    @router.post(
        "/v1/operations",
        openapi_extra={"requestBody": {"content": {"application/json": {"schema": {}}}}},
    )
    async def publish_operations(
        request: Request, job: str, run: str = "default", worker: str = "0", phase: str = ""
    ) -> Receipt:
        """Publish `PerformanceMetrics` records: one, a list, or JSON Lines. All go in, or none."""
        origin = wire.Origin(job, run, worker)

        def publish(body: bytes) -> list[Position]:
            if not (text := as_text(body)) or text.isspace():
                raise BadInputError("the body must be JSON or JSON Lines")
            check_nesting(text.encode(errors="replace"))
            payloads = read_operations(text, origin, parse_phase(phase) if phase else None)
            return publisher.publish([sealer.seal(origin, TOPIC_OPERATIONS, p) for p in payloads])

        async with backlog.holding(request) as body:
            return Receipt.of(await lane.run(lambda: publish(body)))

    return router
