"""What every HTTP request passes before any route: rate, token, host, site and size.

A path that is not listed here is closed to other sites' pages.
"""

import html
import time
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from starlette.requests import cookie_parser
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stepwatch.http import bodies
from stepwatch.http.rates import Rates
from stepwatch.http.roles import INTAKE, Role, find_allowed, name_token
from stepwatch.http.sessions import COOKIE
from stepwatch.http.sites import Sites, is_navigation
from stepwatch.http.tokens import Tokens
from stepwatch.settings import Settings

_PROBES = ("/healthz", "/readyz")
_FOR_PROGRAMS = ("/v1/", "/metrics", "/openapi.json")
# Where a link in a notification or a chat may lead. /sql then shows its query without running it.
_LINKABLE = ("/", "/hosts", "/run", "/alerts", "/silence", "/compare", "/sql", "/login")

_QUERY_FORMS = ("/sql", "/sql.csv")
_NO_PAGE = "/no-such-page"
_REFUSAL_PAGE = """<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Cannot show this · Stepwatch</title>
<body style="max-width: 40em; margin: 3em auto; padding: 1em; font-family: system-ui, sans-serif">
<h1>Cannot show this</h1>
<p>Stepwatch refused the request: {detail}.</p>
"""

Headers = dict[str, str]


@dataclass(frozen=True)
class _Refusal:
    status: int
    detail: str
    headers: Headers | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """JSON for a program, and a page for a person."""
        response: Response = JSONResponse({"detail": self.detail}, self.status, self.headers)
        accepted = bodies.find_header(scope, b"accept") or b""
        if b"text/html" in accepted and not scope["path"].startswith(_FOR_PROGRAMS):
            page = _REFUSAL_PAGE.format(detail=html.escape(self.detail, quote=False))
            response = HTMLResponse(page, self.status, self.headers)
        await response(scope, receive, send)


class AccessMiddleware:
    """Tells routes two things in `request.state`: `is_trusted` on probes, else `is_foreign`."""

    def __init__(self, app: ASGIApp, settings: Settings, lone_gateway: bool) -> None:
        self._app = app
        self._lone_gateway = lone_gateway
        self._tokens = Tokens(settings)
        self._sites = Sites(settings)
        self._rates = Rates(settings.requests_per_second)
        self._bodies = bodies.BodyLimits()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        headers = {name.decode("latin-1"): v.decode("latin-1") for name, v in scope["headers"]}
        bearer = Role.STRANGER
        if self._tokens.required and "authorization" in headers:
            bearer = self._tokens.role_of_header(headers["authorization"])
        state = scope.setdefault("state", {})
        if path in _PROBES:
            # A probe comes under any name, and must not fail because its peer is busy.
            is_local = not self._tokens.required and self._sites.knows_host(headers)
            may_scrape = bearer & (find_allowed("/metrics", self._lone_gateway) or Role.ADMIN)
            state["is_trusted"] = is_local or bool(may_scrape)
            await self._app(scope, receive, send)
            return
        state["is_foreign"] = self._sites.is_foreign(headers)
        limit_bytes = bodies.most_bytes(path)
        refusal = (
            self._check_rate(scope, bearer)
            or self._check_role(scope, headers, bearer)
            or self._check_host(headers, bearer)
            or self._check_site(scope, headers)
            or self._check_length(headers, limit_bytes)
        )
        is_json = path.startswith("/v1/") and path not in INTAKE
        await (refusal or self._app)(scope, self._bodies.apply(receive, limit_bytes, is_json), send)

    def _check_rate(self, scope: Scope, bearer: Role) -> ASGIApp | None:
        # By role too, so that a stranger behind the fleet's proxy cannot use up its share.
        peer = (scope.get("client") or ("",))[0]
        if self._rates.admits((peer, bearer), time.monotonic()):
            return None
        detail = f"over the limit of {self._rates.per_second} requests a second from one address"
        return _Refusal(429, detail, {"Retry-After": "1"})

    def _check_role(self, scope: Scope, headers: Headers, bearer: Role) -> ASGIApp | None:
        if not self._tokens.required:
            return None
        allowed = find_allowed(scope["path"], self._lone_gateway, scope["method"])
        if allowed is None or bearer & allowed:
            return None
        role = bearer
        if allowed is not Role.PUBLISHER and "cookie" in headers:
            cookie = cookie_parser(headers["cookie"]).get(COOKIE, "")
            if (session := self._tokens.sessions.role_of(cookie, time.time())) & allowed:
                return None
            # On a page, someone who may only read is asked to log in as an admin instead.
            if scope["path"].startswith(_FOR_PROGRAMS):
                role = bearer or session
            elif session and scope["method"] == "GET" and scope["path"] not in _LINKABLE:
                # A mistyped address. Whatever route it may have stays out of reach.
                scope["path"] = _NO_PAGE
                return None
        needed = "admin token or read token" if allowed is Role.READER else name_token(allowed)
        if role:
            return _Refusal(403, f"this needs the {needed}, not the {name_token(role)}")
        has_token = headers.get("authorization", "").lower().startswith("bearer ")
        if not (has_token or self._lone_gateway or scope["path"].startswith(_FOR_PROGRAMS)):
            return _to_login(scope)
        cause = "the token is wrong" if has_token else "a token is needed"
        detail = f"{cause}: set STEPWATCH_TOKEN to the server's {needed}"
        return _Refusal(401, detail, {"WWW-Authenticate": "Bearer"})

    def _check_host(self, headers: Headers, bearer: Role) -> ASGIApp | None:
        # A page that rebinds its name has no token, so a service's every alias works with one.
        if bearer is not Role.STRANGER or self._sites.knows_host(headers):
            return None
        return _Refusal(403, "this server does not go by that name: add it to allowed_hosts")

    def _check_site(self, scope: Scope, headers: Headers) -> ASGIApp | None:
        path = scope["path"]
        if not scope["state"]["is_foreign"]:
            return None
        if path == "/v1/operations" and "origin" in headers:
            return None  # OperationsCors has let only cors_origins come this far.
        if scope["method"] == "GET" and path in _LINKABLE and is_navigation(headers):
            return None
        return _Refusal(403, "another site's page may not ask for this")

    def _check_length(self, headers: Headers, limit_bytes: int) -> ASGIApp | None:
        if int(headers.get("content-length", 0)) <= limit_bytes:
            return None
        return _Refusal(413, bodies.too_large(limit_bytes))


def find_root(scope: Scope) -> str:
    """The relative way up from the address that was asked for. Empty on every real page."""
    path: bytes = scope["raw_path"]
    return "../" * (path.count(b"/") - 1)


def _to_login(scope: Scope) -> Response:
    """Relative, like every link, so that a proxy may serve the pages under any path."""
    if scope["method"] == "POST" and scope["path"] in _QUERY_FORMS:
        # The browser posts the query there too, and the login form keeps it.
        return RedirectResponse("./login", 307)
    wanted = quote(scope["path"]) if scope["method"] == "GET" else "/"
    if scope["method"] == "GET" and scope["query_string"]:
        wanted += "?" + scope["query_string"].decode("latin-1")
    root = find_root(scope) or "./"
    return RedirectResponse(f"{root}login?{urlencode({'next': wanted})}", 303)
