"""HTTP intake. It keeps nothing, and answers success only once the topic has the data."""

import time
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry
from pydantic import BaseModel, Field

from stepwatch.errors import BadInputError
from stepwatch.gateway.backlog import Backlog, Lane
from stepwatch.gateway.batcher import Batcher
from stepwatch.gateway.counters import RequestCounts
from stepwatch.gateway.pace import Pace
from stepwatch.http.app import DirectRoute
from stepwatch.http.bodies import check_nesting, find_header
from stepwatch.importers.content import as_text
from stepwatch.importers.operations import read_operations
from stepwatch.settings import Settings
from stepwatch.topics.contract import BatchPublisher, Partition, Position
from stepwatch.wire import envelope as wire
from stepwatch.wire.batches import BATCH_TYPE, PAUSE_HEADER, parse_batch
from stepwatch.wire.phase import parse_phase
from stepwatch.wire.v1.envelope_pb2 import TOPIC_OPERATIONS, Envelope

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_BATCH_TYPE = BATCH_TYPE.encode()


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
    publisher: BatchPublisher,
    registry: CollectorRegistry,
    settings: Settings,
    pace: Pace | None = None,
) -> APIRouter:
    router, counts = APIRouter(), RequestCounts(registry)
    sealer = wire.Sealer()
    backlog = Backlog(settings.intake_buffer_mb << 20, settings.intake_requests)
    batcher = Batcher(publisher)
    lane = Lane("to be read")
    pacing = pace or Pace(settings.lost_seconds)

    async def publish_envelope(request: Request) -> Response:
        """Publish one `stepwatch.wire.v1.Envelope`, or several. Sending twice stores once."""
        body = await backlog.hold(request)
        try:
            envelopes = _read_envelopes(body, find_header(request.scope, b"content-type"))
            pause_seconds = pacing.hear(envelopes[0].producer_id, time.monotonic())
            return _write_receipt(await batcher.publish(envelopes), pause_seconds)
        finally:
            backlog.release(len(body))

    async def publish_operations(
        request: Request, job: str, run: str = "default", worker: str = "0", phase: str = ""
    ) -> Response:
        """Publish `PerformanceMetrics` records: one, a list, or JSON Lines. All go in, or none."""
        origin = wire.Origin(job, run, worker)

        def seal() -> list[Envelope]:
            if not (text := as_text(body)) or text.isspace():
                raise BadInputError("the body must be JSON or JSON Lines")
            check_nesting(text.encode(errors="replace"))
            payloads = read_operations(text, origin, parse_phase(phase) if phase else None)
            return [sealer.seal(origin, TOPIC_OPERATIONS, payload) for payload in payloads]

        body = await backlog.hold(request)
        try:
            return _write_receipt(await batcher.publish(await lane.run(seal)))
        finally:
            backlog.release(len(body))

    add_route = partial(router.add_api_route, methods=["POST"], response_model=Receipt)
    binary = dict.fromkeys(("application/x-protobuf", BATCH_TYPE), _BINARY)
    add_route(
        "/v1/envelopes",
        counts.counting("/v1/envelopes", publish_envelope),
        route_class_override=DirectRoute,
        openapi_extra={"requestBody": {"content": binary}},
    )
    add_route(
        "/v1/operations",
        publish_operations,
        route_class_override=counts.route_class(),
        openapi_extra={"requestBody": {"content": {"application/json": {"schema": {}}}}},
    )
    return router


def _read_envelopes(body: bytes, content_type: bytes | None) -> list[Envelope]:
    is_batch = content_type is not None and content_type.startswith(_BATCH_TYPE)
    envelopes = parse_batch(body) if is_batch else [wire.parse(body)]
    for envelope in envelopes:
        if envelope.part_count and len(envelope.payload) > wire.PART_BYTES:
            raise BadInputError(f"a part's payload is at most {wire.PART_BYTES:,} bytes")
        if not envelope.part_index:
            wire.check_declared_size(envelope)
    return envelopes


def _write_receipt(positions: list[Position], pause_seconds: float = 0) -> Response:
    """A `Receipt`, without the cost of its model. A topic's name needs no escaping."""
    items = [
        f'{{"topic":"{topic}","partition":{number},"offset":{offset}}}'
        for (topic, number), offset in positions
    ]
    headers = {PAUSE_HEADER: f"{pause_seconds:.2f}"} if pause_seconds else None
    return Response(f'{{"positions":[{",".join(items)}]}}', 200, headers, "application/json")
