"""Silences and backtests over HTTP."""

from typing import Annotated

from fastapi import APIRouter, Header, Response
from pydantic import BaseModel, ConfigDict, Field

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.backtest import backtest
from stepwatch.alerts.silence_scopes import accept_silence
from stepwatch.alerts.silences import Silence
from stepwatch.queries.guard import Result
from stepwatch.store.database import Store
from stepwatch.web.api.query import Answer, answer
from stepwatch.web.api.streaming import make_query_threads


class Backtest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    job: str | None = None
    rule: str | None = None
    settings: AlertSettings | None = Field(None, description="By default, the server's own.")


def alert_routes(store: Store, settings: AlertSettings) -> APIRouter:
    router, in_thread = APIRouter(), make_query_threads()

    @router.post("/v1/silences")
    def put_silence(silence: Silence) -> Silence:
        """Add a silence, or replace the one with its id. Answers with what was stored.

        Without an id, it replaces the one in force for the same job, run, worker and rule.
        """
        return accept_silence(store, silence, settings)

    @router.post("/v1/backtest", response_model=Answer)
    async def run_backtest(body: Backtest, accept: Annotated[str, Header()] = "") -> Response:
        """The alerts that stored history would have fired. Nothing is changed."""
        return await in_thread(lambda: replay(body, accept))

    def replay(body: Backtest, accept: str) -> Response:
        table = backtest(store, body.settings or settings, body.job, body.rule)
        return answer(Result(table, truncated=False), accept)

    return router
