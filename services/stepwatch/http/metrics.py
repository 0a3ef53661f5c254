"""`/metrics`, which every service has."""

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def make_registry() -> CollectorRegistry:
    """Not the library's global one, so that two services can share a process."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


def metrics_routes(registry: CollectorRegistry) -> APIRouter:
    router = APIRouter()

    @router.get("/metrics", response_class=Response, responses={200: {"content": {_TEXT: {}}}})
    def metrics() -> Response:
        """Prometheus's text format. It answers while the store is down."""
        return Response(generate_latest(registry), media_type=_TEXT)

    return router
