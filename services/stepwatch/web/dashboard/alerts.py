"""Alerts, open and past, and the silences that hold back their notifications."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Response

from stepwatch.alerts.silence_scopes import KnownNames
from stepwatch.alerts.silences import Scope, exact_name, unsilenced_workers
from stepwatch.reports.alerts import AlertFilter
from stepwatch.web.dashboard import silences
from stepwatch.web.dashboard.pages import Pages

PAGE_ALERTS = 25

State = Literal["", "firing", "pending", "resolved"]

_SILENCES = "FROM silences WHERE ends_at > $now ORDER BY ends_at, id"


def add_routes(router: APIRouter, pages: Pages) -> None:
    silences.add_routes(router, pages)

    @router.get("/alerts")
    def list_alerts(
        q: Annotated[str, Query(max_length=1000)] = "",
        job: str = "",
        run: str = "",
        rule: str = "",
        state: State = "",
        page: Annotated[int, Query(ge=1, le=10**9)] = 1,
    ) -> Response:
        chosen, lists = AlertFilter(q, job, run, rule, state), pages.lists()
        found = lists.alerts(chosen, page, PAGE_ALERTS)
        now = datetime.now(UTC)
        in_force = _list_silences(pages, lists.known_names(), now)
        scopes = [silence["scope"] for silence in in_force]
        for alert in found.alerts:
            alert["is_silenced"] = alert["state"] != "resolved" and not unsilenced_workers(
                scopes, alert["job"], alert["run"], alert["rule"], [alert["worker"]]
            )
        filters = asdict(chosen)
        view = filters | {"page": found.page if found.page > 1 else ""}
        return pages.render(
            "alerts.html",
            filters=filters,
            back=urlencode({name: value for name, value in view.items() if value}),
            page=found.page,
            size=PAGE_ALERTS,
            counts=found.counts,
            rules=found.rules,
            alerts=found.alerts,
            missing=lists.missing,
            silences=in_force,
            exact_name=exact_name,
            now=now,
        )


def _list_silences(pages: Pages, known: KnownNames, now: datetime) -> list[dict[str, Any]]:
    """Those in force, each with what it covers, and with the reason if that can only be nothing."""
    rows = pages.rows(_SILENCES, now=now)
    for row in rows:
        scope = row["scope"] = Scope(*(row[name] for name in Scope._fields))
        row["coverage"] = known.count_covered(scope)
        row["doubt"] = None
        if not row["coverage"].alerts:
            row["doubt"] = known.explain_unknown_job(scope) or known.explain_unknown_rule(scope)
    return rows
