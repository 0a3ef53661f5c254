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
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from stepwatch.errors import BadInputError, BusyError, UnavailableError
from stepwatch.http.cors import OperationsCors
from stepwatch.http.middleware import AccessMiddleware
from stepwatch.settings import Settings, http_url, split_address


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


def make_app(
    settings: Settings,
    routers: list[APIRouter],
    find_problem: Callable[[], str | None],
    lone_gateway: bool = False,
) -> FastAPI:
    # The interactive docs pages would load their scripts from a CDN.
    app = FastAPI(title="Stepwatch", version=version("stepwatch"), docs_url=None, redoc_url=None)
    app.add_middleware(AccessMiddleware, settings=settings, lone_gateway=lone_gateway)
    # Outside the other, since a browser's preflight carries no token.
    app.add_middleware(OperationsCors, origins=settings.cors_origins)
    for router in routers:
        app.include_router(router)

    @app.exception_handler(BadInputError)
    def refuse(request: Request, error: BadInputError) -> Response:
        return JSONResponse({"detail": str(error)}, 400)

    @app.exception_handler(UnavailableError)
    def defer(request: Request, error: UnavailableError) -> Response:
        seconds = math.ceil(error.retry_seconds) if isinstance(error, BusyError) else 1
        return JSONResponse({"detail": str(error)}, 503, {"Retry-After": str(seconds)})

    @app.exception_handler(ClientDisconnect)
    def forget(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        """200 while the process is alive."""
        return {"service": "stepwatch", "status": "ok"}

    @app.get("/readyz")
    async def readiness(request: Request) -> dict[str, str]:
        """503 while the service cannot do its work, with the reason for who may read metrics."""
        if problem := find_problem():
            raise UnavailableError(problem if request.state.is_trusted else "not ready")
        return {"status": "ready"}

    return app


@contextmanager
def serving(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    """Answers requests while the block runs, and finishes those in flight when it ends."""
    config = uvicorn.Config(
        app,
        ws="none",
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
