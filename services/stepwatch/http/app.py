"""Listening for HTTP: the socket, the routes that every service has, and the server's thread."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version

import uvicorn
from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from stepwatch.errors import BadInputError, BusyError, UnavailableError
from stepwatch.http.cors import OperationsCors
from stepwatch.http.middleware import AccessMiddleware
from stepwatch.http.protocol import Protocol
from stepwatch.settings import Settings, http_url, split_address

_ANSWERED = (BadInputError, UnavailableError, HTTPException, ClientDisconnect)


def listen(address: str) -> socket.socket:
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise UnavailableError(f"cannot listen on {address}: {reason}") from error
    # Accepted sockets inherit this. Without it, every small answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def local_url(listener: socket.socket) -> str:
    return http_url(*listener.getsockname()[:2])


class DirectRoute(APIRoute):
    """A busy route at a fixed path, whose endpoint takes the request and returns a response.

    It passes every guard, but not FastAPI's routing, which would cost more than all the rest.
    """


def make_app(
    settings: Settings,
    routers: list[APIRouter],
    find_problem: Callable[[], str | None],
    lone_gateway: bool = False,
) -> ASGIApp:
    app = _make_api([*routers, _probe_routes(find_problem, settings.shards)])
    return _guard(settings, _Dispatcher(routers, app), lone_gateway)


def make_front(settings: Settings, router: APIRouter, behind: ASGIApp) -> ASGIApp:
    """Answers the router's paths itself, and gives every other request to `behind`."""
    own = _make_api([router])
    paths = {route.path for route in router.routes if isinstance(route, APIRoute)}

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await (own if scope["path"] in paths else behind)(scope, receive, send)
        except _ANSWERED as error:
            await _answer_error(error)(scope, receive, send)

    return _guard(settings, _Dispatcher([router], choose), lone_gateway=False)


def _guard(settings: Settings, app: ASGIApp, lone_gateway: bool) -> ASGIApp:
    # CORS comes first, since a browser's preflight carries no token.
    return OperationsCors(AccessMiddleware(app, settings, lone_gateway), settings.cors_origins)


class _Dispatcher:
    def __init__(self, routers: list[APIRouter], others: ASGIApp) -> None:
        self._others = others
        self._endpoints = {
            (method, route.path): route.endpoint
            for router in routers
            for route in router.routes
            if isinstance(route, DirectRoute)
            for method in route.methods or ()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (endpoint := self._endpoints.get((scope["method"], scope["path"]))) is None:
            await self._others(scope, receive, send)
            return
        try:
            response = await endpoint(Request(scope, receive))
        except _ANSWERED as error:
            response = _answer_error(error)
        await response(scope, receive, send)


def _make_api(routers: list[APIRouter]) -> FastAPI:
    # The interactive docs pages would load their scripts from a CDN.
    app = FastAPI(title="Stepwatch", version=version("stepwatch"), docs_url=None, redoc_url=None)
    for router in routers:
        app.include_router(router)

    async def answer(request: Request, error: Exception) -> Response:
        return _answer_error(error)

    for kind in _ANSWERED:
        app.add_exception_handler(kind, answer)
    return app


def _answer_error(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    if isinstance(error, UnavailableError):
        seconds = math.ceil(error.retry_seconds) if isinstance(error, BusyError) else 1
        return JSONResponse({"detail": str(error)}, 503, {"Retry-After": str(seconds)})
    return JSONResponse({"detail": str(error)}, 400)


def _probe_routes(find_problem: Callable[[], str | None], shards: int) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz")
    async def health() -> dict[str, str | int]:
        """200 while the process is alive."""
        # This is how a command learns that it should ask for the whole fleet's lists.
        fleet = {"shards": shards} if shards > 1 else {}
        return {"service": "stepwatch", "status": "ok", **fleet}

    @router.get("/readyz")
    async def readiness(request: Request) -> dict[str, str]:
        """503 while the service cannot do its work, with the reason for who may read metrics."""
        if problem := find_problem():
            raise UnavailableError(problem if request.state.is_trusted else "not ready")
        return {"status": "ready"}

    return router


@contextmanager
def serving(app: ASGIApp, listener: socket.socket, proxy: str | None = None) -> Iterator[None]:
    """Answers requests while the block runs, and finishes those in flight when it ends.

    `proxy` is the address that may name a request's peer. By default, uvicorn chooses.
    """
    config = uvicorn.Config(
        app,
        # uvloop, on the systems that have it.
        loop="auto",
        http=Protocol,
        ws="none",
        lifespan="off",
        interface="asgi3",
        forwarded_allow_ips=proxy,
        server_header=False,
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise UnavailableError("the HTTP server did not start")
            time.sleep(0.01)
        yield
    finally:
        server.should_exit = True
        thread.join()
