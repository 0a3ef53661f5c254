"""Archiving, deleting and backing up, over HTTP."""

from itertools import chain

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field

from stepwatch.settings import Days
from stepwatch.store.backup import TAR, stream_backup
from stepwatch.store.database import Store
from stepwatch.web.api.jobs import Jobs
from stepwatch.web.api.streaming import ClosingResponse


class Archive(BaseModel):
    model_config = ConfigDict(extra="forbid")

    detail_days: Days | None = Field(None, description="By default, `archive_detail_days`.")
    steps_days: Days | None = Field(None, description="By default, `archive_steps_days`.")


class Delete(BaseModel):
    model_config = ConfigDict(extra="forbid")

    job: str
    run: str


def maintenance_routes(store: Store, jobs: Jobs) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/archive")
    def archive(body: Archive) -> dict[str, int]:
        """Run a retention pass now. Answers with the rows that it moved, by table."""
        return jobs.retain_now(body.detail_days, body.steps_days)

    @router.post("/v1/delete")
    def delete(body: Delete) -> Delete:
        """Delete a run that has ended, from the store, its archive and the lake."""
        jobs.delete_run(body.job, body.run)
        return body

    @router.post("/v1/publish")
    def publish() -> dict[str, bool]:
        """Publish to the lake now, if there is one. Answers when it has all that is stored."""
        jobs.publish_now()
        return {"done": True}

    @router.post("/v1/backup", response_class=Response, responses={200: {"content": {TAR: {}}}})
    def backup() -> Response:
        """A consistent copy of the store and its archive, as a tar file."""
        chunks = stream_backup(store)
        # The first chunk takes the snapshot, whose failure can still be told as an error.
        return ClosingResponse(chain([next(chunks)], chunks), TAR, chunks.close)

    return router
