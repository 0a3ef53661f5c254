"""The first page: every run, those in trouble first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from stepwatch.alerts.silences import IN_FORCE, Scope, unsilenced_workers
from stepwatch.reports.run_figures import read_recent_paces
from stepwatch.reports.run_filter import RunFilter
from stepwatch.web.dashboard.pages import Pages, clamp_page
from stepwatch.web.lists import Lists, Rows

PAGE_RUNS = 50
_WIDTH, _HEIGHT, _MARGIN = 120, 28, 2

Show = Literal["", "trouble", "running", "failed", "lost", "stopped", "finished"]


@dataclass(frozen=True)
class Firing:
    """One rule in one run: on how many workers it fires, and how many of those are silenced."""

    rule: str
    workers: int
    silenced: int


@dataclass(frozen=True)
class Sparkline:
    """Drawn from zero up to the limit, or up to the highest peak if the limit is far or unknown."""

    allocator: str
    peak_bytes: int
    """The highest of the whole run."""
    limit_bytes: int | None
    line: str
    limit_y: float | None

    @property
    def share(self) -> float:
        return self.peak_bytes / self.limit_bytes if self.limit_bytes else 0


def draw_sparkline(allocator: str, points: Sequence[dict[str, Any]]) -> Sparkline:
    peaks = [point["peak_bytes"] for point in points]
    # Workers' limits may differ, and the one to show is that of the highest peak.
    highest_last = sorted(points, key=lambda point: point["peak_bytes"])
    limit = next((p["limit_bytes"] for p in reversed(highest_last) if p["limit_bytes"]), None)
    # Under a limit ten times as high, any growth would be a flat line.
    shows_limit = limit is not None and limit <= 10 * max(peaks)
    top = max(*peaks, limit if limit and shows_limit else 1)

    def height(size: int) -> float:
        return round(_HEIGHT - _MARGIN - (_HEIGHT - 2 * _MARGIN) * size / top, 1)

    drawn = peaks * 2 if len(peaks) == 1 else peaks
    line = " ".join(f"{_WIDTH * n / (len(drawn) - 1):.1f},{height(p)}" for n, p in enumerate(drawn))
    return Sparkline(
        allocator, max(peaks), limit, line, height(limit) if limit and shows_limit else None
    )


def choose_sparkline(lines: Sequence[Sparkline], alerted: str | None) -> Sparkline | None:
    """The allocator with an alert, else the fullest of the run's own.

    The heap is only part of the host, and the pool has the neighbours' memory in it.
    """

    def rank(line: Sparkline) -> tuple[float, ...]:
        name = line.allocator
        return name != "heap", name == alerted, name != "pool", line.share, line.peak_bytes

    return max(lines, key=rank, default=None)


def _add_figures(pages: Pages, lists: Lists, runs: Rows, now: datetime) -> None:
    figures = lists.figures(runs)
    paces = read_recent_paces(figures["paces"])
    lines, firing = defaultdict(list), defaultdict(list)
    for row in figures["curves"]:
        lines[row["job"], row["run"]].append(draw_sparkline(row["allocator"], row["points"]))
    silences = [Scope(**row) for row in pages.rows(IN_FORCE, now=now)]
    for row in figures["firing"]:
        count = len(row["workers"])
        heard = unsilenced_workers(silences, row["job"], row["run"], row["rule"], row["workers"])
        silenced = count - len(heard)
        firing[row["job"], row["run"]].append(Firing(row["rule"], count, silenced))
    for row in runs:
        key = row["job"], row["run"]
        row["memory"] = choose_sparkline(lines[key], row["allocator"])
        row["pace"], row["firing"] = paces.get(key), firing[key]


def add_routes(router: APIRouter, pages: Pages) -> None:
    @router.get("/")
    def fleet(
        request: Request,
        q: Annotated[str, Query(max_length=1000)] = "",
        tag: Annotated[tuple[str, ...], Query()] = (),
        without: Annotated[tuple[str, ...], Query()] = (),
        host: str = "",
        group: str = "",
        show: Show = "",
        page: Annotated[int, Query(ge=1, le=10**6)] = 1,
    ) -> Response:
        now, chosen = datetime.now(UTC), RunFilter(q, tag, without, host)
        lists = pages.lists()
        found, tag_keys = lists.runs(chosen, now, group, show, page, PAGE_RUNS)
        if not found.counts and chosen == RunFilter() and not lists.missing:
            return pages.render("welcome.html", url=str(request.base_url).rstrip("/"))
        _add_figures(pages, lists, found.runs, now)
        state = {"q": q, "tag": tag, "without": without, "host": host, "group": group, "show": show}
        return pages.render(
            "fleet.html",
            state=state,
            runs=found.runs,
            counts=found.counts,
            groups=found.groups,
            group_count=found.group_count,
            tag_keys=tag_keys,
            missing=lists.missing,
            page=clamp_page(page, PAGE_RUNS, found.counts.get(show, 0)),
            size=PAGE_RUNS,
            now=now,
        )
