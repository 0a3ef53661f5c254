"""`/v1/status`. It is apart from the record, which commands use without loading FastAPI."""

from collections.abc import Callable

from fastapi import APIRouter

from stepwatch.web.api.status import Status


def status_routes(report: Callable[[], Status]) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/status")
    def status() -> Status:
        """How ingest, the scheduled jobs and the store are doing. It answers 200 even if badly."""
        return report()

    return router
