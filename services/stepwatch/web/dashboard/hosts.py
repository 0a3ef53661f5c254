"""The page of hosts, which shows a bad machine across jobs."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Response

from stepwatch.reports.hosts import SLOW_PERCENT
from stepwatch.web.dashboard.pages import Pages, clamp_page

PAGE_HOSTS = 50
_PERIODS = {1: "Last day", 7: "Last 7 days", 30: "Last 30 days", 0: "All time"}


def add_routes(router: APIRouter, pages: Pages) -> None:
    @router.get("/hosts")
    def hosts(
        q: Annotated[str, Query(max_length=1000)] = "",
        days: Annotated[int, Query(ge=0, le=36_500)] = 7,
        page: Annotated[int, Query(ge=1, le=10**6)] = 1,
    ) -> Response:
        since = datetime.now(UTC) - timedelta(days) if days else datetime.min.replace(tzinfo=UTC)
        lists = pages.lists()
        found, total = lists.hosts(q, since, page, PAGE_HOSTS)
        return pages.render(
            "hosts.html",
            hosts=found,
            total=total,
            has_hosts=bool(found) or lists.has_hosts(),
            missing=lists.missing,
            q=q,
            days=days,
            periods=(_PERIODS | {days: _PERIODS.get(days, f"Last {days} days")}).items(),
            slow_percent=SLOW_PERCENT,
            page=clamp_page(page, PAGE_HOSTS, total),
            size=PAGE_HOSTS,
        )
