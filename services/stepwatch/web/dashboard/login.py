"""Trading the admin token for a session cookie, and giving it back."""

import re
import time
from typing import Annotated

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import RedirectResponse

from stepwatch.http.tokens import COOKIE, SESSION_SECONDS, Role
from stepwatch.web.dashboard.forms import Form
from stepwatch.web.dashboard.pages import Pages

_PAGE = re.compile(r"/(\w[\w.-]*)?(\?[!-~]*)?", re.ASCII)


def _go_to(wanted: str) -> Response:
    return RedirectResponse(f".{wanted}" if _PAGE.fullmatch(wanted) else "./", 303)


def _with_cookie(response: Response, value: str, seconds: int, origin: str) -> Response:
    # Lax, so that a link in a notification arrives logged in. With no Path, the browser takes the
    # page's folder, which is right behind a proxy too.
    secure = origin.startswith("https:")
    response.set_cookie(
        COOKIE, value, seconds, path=None, secure=secure, httponly=True, samesite="lax"
    )
    return response


def add_routes(router: APIRouter, pages: Pages) -> None:
    tokens = pages.tokens

    @router.get("/login")
    async def show_form(wanted: Annotated[str, Query(alias="next")] = "/") -> Response:
        if tokens is None:
            return _go_to(wanted)
        return pages.render("login.html", wanted=wanted, error=None)

    @router.post("/login")
    async def log_in(form: Form, origin: Annotated[str, Header()] = "") -> Response:
        wanted = form.get("next", "/")
        if tokens is None:
            return _go_to(wanted)
        role = tokens.role_of(form.get("token", "").strip())
        if role is Role.ADMIN:
            session = tokens.start_session(time.time())
            return _with_cookie(_go_to(wanted), session, SESSION_SECONDS, origin)
        error = "That is not the admin token."
        if role is Role.PUBLISHER:
            error = "That is the publish token. The dashboard needs the admin token."
        return pages.render("login.html", 403, wanted=wanted, error=error)

    @router.post("/logout")
    async def log_out(origin: Annotated[str, Header()] = "") -> Response:
        return _with_cookie(_go_to("/login"), "", 0, origin)
