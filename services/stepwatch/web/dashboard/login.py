"""Trading a token for a session cookie, and giving it back."""

import re
import time
from typing import Annotated

from fastapi import APIRouter, Cookie, Header, Query, Response
from fastapi.responses import RedirectResponse

from stepwatch.http.roles import Role, find_allowed
from stepwatch.http.sessions import COOKIE, SESSION_SECONDS
from stepwatch.web.dashboard.forms import Form
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.sql.page import link_to_query, typed_query

_PAGE = re.compile(r"/(\w[\w.-]*)?(\?[!-~]*)?", re.ASCII)


def _go_to(wanted: str) -> Response:
    return RedirectResponse(f".{wanted}" if _PAGE.fullmatch(wanted) else "./", 303)


def _link_to_query(pages: Pages, sql: str) -> str:
    """A query that is too long for a link waits on this shard, and another may get the link."""
    found = link_to_query(pages, sql)
    is_draft = found.startswith("./sql?draft=")
    return f"{found}&shard={pages.fleet.shard}" if pages.fleet and is_draft else found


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
        is_for_admins = find_allowed(wanted.partition("?")[0], lone_gateway=False) is Role.MANAGER
        error = "That page needs the admin token." if is_for_admins else None
        return pages.render("login.html", wanted=wanted, q=None, error=error)

    @router.post("/login")
    async def log_in(form: Form, origin: Annotated[str, Header()] = "") -> Response:
        wanted = form.get("next", "/")
        if tokens is None:
            return _go_to(wanted)
        q = typed_query(form) or None
        if not form.keys() & {"token", "next"}:
            # The SQL editor's form, sent on to here because its session has ended.
            return pages.render("login.html", wanted="/sql", q=q, error=None)
        role = tokens.role_of(form.get("token", "").strip())
        if role & Role.READER:
            session = tokens.sessions.start(role, time.time())
            onward = RedirectResponse(_link_to_query(pages, q), 303) if q else _go_to(wanted)
            return _with_cookie(onward, session, SESSION_SECONDS, origin)
        error = "That is neither the admin token nor the read token."
        if role is Role.PUBLISHER:
            error = "That is the publish token. The dashboard needs the admin or the read token."
        return pages.render("login.html", 403, wanted=wanted, q=q, error=error)

    @router.post("/logout")
    def log_out(
        session: Annotated[str, Cookie(alias=COOKIE)] = "", origin: Annotated[str, Header()] = ""
    ) -> Response:
        if tokens is not None:
            tokens.sessions.end(session, time.time())
            if pages.fleet:
                pages.fleet.sync()
        return _with_cookie(_go_to("/login"), "", 0, origin)
