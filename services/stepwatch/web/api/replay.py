"""Replaying dead letters, over HTTP."""

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from stepwatch.consumer.dead_letters import replay
from stepwatch.gateway.intake import Receipt
from stepwatch.store.database import Store
from stepwatch.topics.contract import Publisher


class Replay(BaseModel):
    model_config = ConfigDict(extra="forbid")

    ids: list[str] | None = Field(description="Each as `TOPIC:PARTITION:OFFSET`; null for all.")


class Replayed(Receipt):
    kept: list[str] = Field(description="The letters that could not be published, and why.")


def replay_routes(store: Store, publisher: Publisher) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/dead-letters/replay")
    def replay_letters(body: Replay) -> Replayed:
        """Publish dead letters again. One that is still refused comes back as a new letter."""
        positions, kept = replay(store, publisher, body.ids)
        return Replayed(positions=Receipt.of(positions).positions, kept=kept)

    return router
