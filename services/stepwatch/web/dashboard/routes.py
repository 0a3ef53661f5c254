"""All the dashboard's routes. A refusal on any of them is a page too."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.web.dashboard import (
    alerts,
    assets,
    charts,
    compare,
    fleet,
    login,
    perfetto,
    run,
    sql,
)
from stepwatch.web.dashboard.pages import Pages


def dashboard_routes(pages: Pages) -> APIRouter:
    class Page(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handler = super().get_route_handler()

            async def explained(request: Request) -> Response:
                try:
                    return await handler(request)
                except RequestValidationError as error:
                    first = error.errors()[0]
                    status, reason = 400, f"{first['loc'][-1]}: {first['msg']}"
                except BadInputError as error:
                    status, reason = 400, str(error)
                except UnavailableError as error:
                    status, reason = 503, str(error)
                if request.url.path == "/login":
                    # The frame of the other pages tells a stranger how ingest is doing.
                    return pages.render("login.html", status, wanted="/", error=reason)
                return pages.render("error.html", status, reason=reason)

            return explained

    router = APIRouter(route_class=Page, include_in_schema=False)
    for module in (fleet, run, charts, perfetto, compare, alerts, sql, login, assets):
        module.add_routes(router, pages)
    return router
