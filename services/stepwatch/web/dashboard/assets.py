"""Styles and scripts, from this package and from the chart library's."""

import gzip
import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Header, Response

from stepwatch.errors import UnavailableError
from stepwatch.web.dashboard.pages import Pages

_KINDS = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@cache
def _list_files() -> dict[str, Path]:
    # Found, not imported: its Python is of no use here.
    plotly = find_spec("plotly")
    if plotly is None or plotly.origin is None:
        raise UnavailableError("the plotly package is not installed")
    library = Path(plotly.origin).with_name("package_data") / "plotly.min.js"
    return {path.name: path for path in (*Path(__file__).with_name("static").iterdir(), library)}


@cache
def _pack(path: Path) -> tuple[bytes, str]:
    content = path.read_bytes()
    return gzip.compress(content, 3), f'W/"{hashlib.sha256(content).hexdigest()[:20]}"'


def add_routes(router: APIRouter, pages: Pages) -> None:
    @router.get("/static/{name}")
    def asset(
        name: str,
        accept_encoding: Annotated[str, Header()] = "",
        if_none_match: Annotated[str, Header()] = "",
    ) -> Response:
        if (path := _list_files().get(name)) is None:
            return Response(status_code=404)
        packed, tag = _pack(path)
        headers = {"ETag": tag, "Cache-Control": "no-cache", "Vary": "Accept-Encoding"}
        if if_none_match == tag:
            return Response(status_code=304, headers=headers)
        if "gzip" not in accept_encoding:
            return Response(path.read_bytes(), 200, headers, _KINDS[path.suffix])
        return Response(packed, 200, headers | {"Content-Encoding": "gzip"}, _KINDS[path.suffix])
