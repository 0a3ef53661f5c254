"""What belongs to no one page: the header's status, and the answer to a mistyped address."""

import re

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.convertors import PathConvertor, register_url_convertor

from stepwatch.http.middleware import find_root
from stepwatch.web.dashboard.pages import Pages


class _PagePath(PathConvertor):
    """Any path but a program's. A job whose URL has a wrong prefix is a program too."""

    regex = r"(?!(?:.*/)?v1(?:/|$)|static/|(?:healthz|readyz|metrics)/?$).*"


register_url_convertor("page", _PagePath())


def add_routes(router: APIRouter, pages: Pages) -> None:
    """After every other page's."""

    @router.get("/ingest")
    async def show_ingest() -> Response:
        """Every open page asks for this often. It takes no thread and does not touch the store."""
        return pages.render("ingest.html")

    @router.get("/{path:page}")
    async def explain_missing(request: Request, path: str) -> Response:
        asked = request.scope["raw_path"].decode("latin-1")
        if found := re.fullmatch(r"/(\w+)/", asked, re.ASCII):
            query = request.scope["query_string"].decode("latin-1")
            return RedirectResponse(f"../{found[1]}?{query}".removesuffix("?"), 303)
        reason = f"there is no page at {asked[:200]}. Check the address, or choose a page above."
        return pages.render("error.html", 404, reason=reason, root=find_root(request.scope))
