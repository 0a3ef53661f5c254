"""A consumer's place among several shards. With one store it imports and does nothing."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fastapi import APIRouter

from stepwatch.settings import Settings
from stepwatch.store.database import Store
from stepwatch.web.api.status import Ingest

if TYPE_CHECKING:
    from stepwatch.web.shards.fleet import Fleet


def join_fleet(
    settings: Settings, store: Store, ingest: Callable[[], Ingest]
) -> tuple["Fleet | None", list[APIRouter]]:
    """The routers go before the server's others. Nobody is asked until `Fleet.running`."""
    if settings.shards == 1:
        return None, []
    from stepwatch.web.shards.fleet import Fleet
    from stepwatch.web.shards.routes import fleet_routes

    fleet = Fleet(settings, store, ingest)
    return fleet, [fleet_routes(fleet)]
