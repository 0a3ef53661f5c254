"""Lets a producer wait until what it published can be queried."""

from collections.abc import Sequence

from fastapi import APIRouter
from pydantic import BaseModel, Field

from stepwatch.consumer.dead_letters import reasons_at
from stepwatch.consumer.loop import Consumer
from stepwatch.gateway.backlog import Lane
from stepwatch.gateway.intake import TopicPosition
from stepwatch.store.database import Store
from stepwatch.web.api.jobs import Jobs


class Wait(BaseModel):
    positions: Sequence[TopicPosition] | None = Field(
        None, description="From intake's answers. Without them: all that the topics hold now."
    )
    timeout_seconds: float = Field(10, ge=0, le=60)
    run_jobs: bool = Field(False, description="Also bring rollups and alerts up to date.")


class Waited(BaseModel):
    done: bool = Field(description="False if the time ran out first.")
    refused: list[str] = Field([], description="The reasons for those that became dead letters.")
    problem: str | None = Field(None, description="Why ingest has stopped, if it has.")
    deletion_days: dict[str, float | None] = Field(
        default={},
        description="Once done: the ages at which rows are deleted, by their settings' names.",
    )


def progress_routes(consumer: Consumer, store: Store, jobs: Jobs) -> APIRouter:
    router = APIRouter()
    lane = Lane("for the consumer")

    @router.post("/v1/wait")
    async def wait(body: Wait) -> Waited:
        """Wait until the consumer has dealt with some messages."""
        return await lane.run(lambda: block(body))

    def block(body: Wait) -> Waited:
        positions = [item.position() for item in body.positions or []]
        if body.positions is None:
            done = consumer.catch_up(body.timeout_seconds)
        else:
            done = consumer.wait_for(positions, body.timeout_seconds)
        if not done:
            return Waited(done=False, refused=[], problem=consumer.problem)
        if body.run_jobs:
            jobs.run_now()
        refused = reasons_at(store, positions)
        return Waited(done=True, refused=refused, problem=None, deletion_days=jobs.deletion_days())

    return router
