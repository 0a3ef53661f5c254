"""Lets a producer wait until what it published can be queried."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, Field

from stepwatch.consumer.dead_letters import reasons_at
from stepwatch.consumer.loop import Consumer
from stepwatch.consumer.shard_reader import ShardReader
from stepwatch.gateway.backlog import Lane
from stepwatch.gateway.intake import TopicPosition
from stepwatch.settings import Settings
from stepwatch.store.database import Store
from stepwatch.topics.contract import Reader
from stepwatch.web.api.jobs import Jobs
from stepwatch.wire.envelope import MAX_NAME_CHARACTERS

Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]


class Wait(BaseModel):
    positions: Sequence[TopicPosition] | None = Field(
        None, description="From intake's answers. Without them: all that the topics hold now."
    )
    timeout_seconds: float = Field(10, ge=0, le=60)
    run_jobs: bool = Field(False, description="Also bring rollups and alerts up to date.")
    runs: Sequence[tuple[Name, Name]] | None = Field(
        None, description="Asks a shard where these runs are stored. Each is a job and a run."
    )


class Placement(BaseModel):
    shard: int = Field(description="The shard that answers.")
    prefix: str = Field(description="The fleet's `topic_prefix`.")
    urls: tuple[str, ...] = Field(description="Its `shard_urls`.")
    holders: list[int] = Field(description="The shards that store the runs.")


class Waited(BaseModel):
    done: bool = Field(description="False if the time ran out first.")
    refused: list[str] = Field([], description="The reasons for those that became dead letters.")
    problem: str | None = Field(None, description="Why ingest has stopped, if it has.")
    deletion_days: dict[str, float | None] = Field(
        default={},
        description="Once done: the ages at which rows are deleted, by their settings' names.",
    )
    placement: Placement | None = Field(
        default=None, description="Once done, from a shard that was given `runs`."
    )


def progress_routes(
    consumer: Consumer, store: Store, jobs: Jobs, reader: Reader, settings: Settings
) -> APIRouter:
    router = APIRouter()
    lane = Lane("for the consumer")

    @router.post("/v1/wait", response_model_exclude_unset=True)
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
            return Waited(done=False, refused=[], problem=consumer.problem, deletion_days={})
        if body.run_jobs:
            jobs.run_now()
        refused = reasons_at(store, positions)
        days = jobs.deletion_days()
        waited = Waited(done=True, refused=refused, problem=None, deletion_days=days)
        if body.runs is not None and isinstance(reader, ShardReader):
            waited.placement = Placement(
                shard=settings.shard,
                prefix=settings.topic_prefix,
                urls=settings.shard_urls,
                holders=sorted({reader.find(*run) for run in body.runs}),
            )
        return waited

    return router
