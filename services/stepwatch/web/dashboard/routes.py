"""All the dashboard's routes. A refusal on any of them is a page too."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.datastructures import URL

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.web.dashboard import alerts, assets, compare, fleet, frame, hosts, login
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.run import charts, perfetto
from stepwatch.web.dashboard.run import page as run
from stepwatch.web.dashboard.sql import page as sql


def dashboard_routes(pages: Pages) -> APIRouter:
    forwarder = None
    if pages.fleet:
        from stepwatch.web.dashboard.forwarding import Forwarder

        forwarder = Forwarder(pages, pages.fleet)

    class PublicRequest(Request):
        @property
        def base_url(self) -> URL:
            """A proxy strips its path prefix, so only the setting knows the whole address."""
            return URL(pages.public_url) if pages.public_url else super().base_url

    class Page(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handler = super().get_route_handler()

            async def explained(request: Request) -> Response:
                try:
                    return await handler(PublicRequest(request.scope, request.receive))
                except RequestValidationError as error:
                    first = error.errors()[0]
                    status, reason = 400, f"{first['loc'][-1]}: {first['msg']}"
                except BadInputError as error:
                    status, reason = 400, str(error)
                except UnavailableError as error:
                    status, reason = 503, str(error)
                if request.url.path == "/login":
                    # The frame of the other pages tells a stranger how ingest is doing.
                    return pages.render("login.html", status, wanted="/", q=None, error=reason)
                return pages.render("error.html", status, reason=reason)

            return partial(forwarder.answer, here=explained) if forwarder else explained

    router = APIRouter(route_class=Page, include_in_schema=False)
    for module in (fleet, hosts, run, charts, perfetto, compare, alerts, sql, login, assets):
        module.add_routes(router, pages)
    frame.add_routes(router, pages)
    return router
