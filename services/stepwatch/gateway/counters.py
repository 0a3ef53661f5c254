"""What intake and the tfdbg listener tell Prometheus."""

from collections.abc import Callable, Coroutine, Iterator
from functools import wraps
from typing import TYPE_CHECKING, Any

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect

from stepwatch.errors import BadInputError

if TYPE_CHECKING:
    from stepwatch.gateway.tfdbg.buffer import Buffer

_REFUSALS = (BadInputError, HTTPException, RequestValidationError, ClientDisconnect)

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class RequestCounts:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._requests = Counter(
            "stepwatch_intake_requests",
            "Intake requests: accepted, refused as bad input, or failed on our side.",
            ["path", "outcome"],
            registry=registry,
        )

    def counting(self, path: str, handle: Handler) -> Handler:
        # Made now, since a rate cannot see the first increase of a new series.
        accepted, refused, failed = (
            self._requests.labels(path, outcome) for outcome in ("accepted", "refused", "failed")
        )

        @wraps(handle)
        async def count(request: Request) -> Response:
            try:
                response = await handle(request)
            except Exception as error:
                (refused if isinstance(error, _REFUSALS) else failed).inc()
                raise
            accepted.inc()
            return response

        return count

    def route_class(self) -> type[APIRoute]:
        """Routes that count their requests, those refused before the endpoint runs included."""
        counts = self

        class CountingRoute(APIRoute):
            def get_route_handler(self) -> Handler:
                return counts.counting(self.path, super().get_route_handler())

        return CountingRoute


class BufferCollector(Collector):
    def __init__(self, buffer: "Buffer", limit_bytes: int) -> None:
        self._buffer = buffer
        self._limit_bytes = limit_bytes

    def collect(self) -> Iterator[Metric]:
        buffer, limit = self._buffer, self._limit_bytes
        yield GaugeMetricFamily(
            "stepwatch_tfdbg_buffer_bytes",
            "Debugger data held in memory.",
            limit - buffer.budget.free_bytes,
        )
        yield GaugeMetricFamily(
            "stepwatch_tfdbg_buffer_limit_bytes", "The most that may be held.", limit
        )
        yield CounterMetricFamily(
            "stepwatch_tfdbg_dropped_events", "Debugger events dropped.", buffer.dropped
        )
