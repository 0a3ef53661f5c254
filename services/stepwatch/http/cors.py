"""Lets the pages of listed origins post operations, and reach nothing else."""

from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class OperationsCors:
    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        self._app = app
        self._cors = CORSMiddleware(
            app,
            allow_origins=[origin.rstrip("/") for origin in origins],
            allow_methods=["POST"],
            allow_headers=["Content-Type", "Authorization"],
            expose_headers=["Retry-After"],
            # navigator.sendBeacon always asks for credentials. We read no cookie.
            allow_credentials=True,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["path"] == "/v1/operations" else None
        if origin is None:
            await self._app(scope, receive, send)
        elif self._cors.is_allowed_origin(origin):
            await self._cors(scope, receive, send)
        else:
            # A browser sends a plain POST without asking first, so missing headers stop nothing.
            refusal = JSONResponse({"detail": "this page's origin is not in cors_origins"}, 403)
            await refusal(scope, receive, send)
