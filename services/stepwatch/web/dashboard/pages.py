"""What every page needs: queries, links, and a template rendered inside the frame."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import jinja2
import pyarrow as pa
from fastapi.responses import HTMLResponse

from stepwatch.alerts.silences import Silence, save_silence
from stepwatch.http.tokens import Tokens
from stepwatch.queries.guard import Limits, run_fixed_query
from stepwatch.reports.runs import fetch
from stepwatch.store.database import Store
from stepwatch.units import format_bytes, format_ms, format_rate, format_seconds
from stepwatch.web.api.status import Ingest
from stepwatch.web.dashboard.sql.drafts import Drafts
from stepwatch.web.lists import Lists
from stepwatch.wire.clocks import is_dated

if TYPE_CHECKING:
    from stepwatch.web.shards.fleet import Fleet

# No script runs but our own files. The chart library styles its elements inline.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; frame-ancestors 'none'; base-uri 'none'; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# An idle consumer looks at the topics every five seconds.
BEHIND_SECONDS = 15
UNKNOWN = "\N{EN DASH}"


def link(page: str, /, **params: object) -> str:
    """Relative, so that a proxy may serve the pages under any path. Names go in the query."""
    given = {name: value for name, value in params.items() if value not in (None, "")}
    query = urlencode(given, doseq=True)
    return f"./{page}?{query}" if query else f"./{page}"


def clamp_page(page: int, size: int, total: int) -> int:
    """A link to a page past the end opens the last one, since rows may have gone."""
    return max(min(page, -(-total // size)), 1)


def _format_age(moment: datetime) -> str:
    if not is_dated(moment):
        return "no date"
    seconds = (datetime.now(UTC) - moment).total_seconds()
    if abs(seconds) > 14 * 86_400:
        return f"{moment:%Y-%m-%d}"
    if seconds < -5:
        return f"in {format_seconds(-seconds)}"
    return "just now" if seconds < 5 else f"{format_seconds(seconds)} ago"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def _or_unknown(write: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: UNKNOWN if value is None else write(value)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(link=link, pairs=lambda names: [(name, name) for name in names])
_TEMPLATES.tests.update(dated=is_dated)
_TEMPLATES.filters.update(
    bytes=_or_unknown(format_bytes),
    ms=_or_unknown(format_ms),
    rate=_or_unknown(format_rate),
    seconds=_or_unknown(format_seconds),
    number=_or_unknown(lambda value: _format_number(value) if value - value == 0 else str(value)),
    age=_or_unknown(_format_age),
    known=_or_unknown(str),
)


@dataclass(frozen=True)
class Pages:
    store: Store
    limits: Limits
    ingest: Callable[[], Ingest]
    tokens: Tokens | None = None
    """None if there is no login."""
    public_url: str | None = None
    drafts: Drafts = field(default_factory=Drafts)
    fleet: "Fleet | None" = None
    """None if there is one store."""

    def lists(self) -> Lists:
        return self.fleet.lists() if self.fleet else Lists(self.query)

    def save_silence(self, silence: Silence) -> None:
        if self.fleet:
            self.fleet.save_silence(silence)
        else:
            save_silence(self.store, silence)

    def query(self, sql: str, params: Mapping[str, Any]) -> pa.Table:
        """Only for the pages' own SQL. A user's goes to `run_query`."""
        return run_fixed_query(self.store, sql, params, self.limits).table

    def rows(self, sql: str, **params: Any) -> list[dict[str, Any]]:
        return fetch(self.query, sql, **params)

    def render(self, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
        ingest = self.ingest()
        frame = {
            "ingest": ingest,
            "ingest_is_behind": ingest.behind_seconds > BEHIND_SECONDS,
            "has_login": self.tokens is not None,
            "root": "",
            "fleet": self.fleet,
            "missing": (),
            "behind_seconds": BEHIND_SECONDS,
        }
        text = _TEMPLATES.get_template(template).render(frame | values)
        return HTMLResponse(text, status, _HEADERS)
