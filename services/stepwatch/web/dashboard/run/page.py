"""One run: what is wrong with it and why, its attempts, and then its charts and tables."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

from stepwatch.errors import BadInputError
from stepwatch.reports.attempts import find_attempts
from stepwatch.reports.pace import estimate_paces
from stepwatch.reports.runs import Run, find_run, side_by_side
from stepwatch.web.dashboard.pages import Pages, link
from stepwatch.web.dashboard.run.choices import MOST_NAMES, Choices, read_choices
from stepwatch.web.dashboard.run.details import MOST_ROWS, read_details
from stepwatch.web.dashboard.run.heat import draw_heat_maps
from stepwatch.web.dashboard.run.trouble import Card, explain_straggler, find_trouble
from stepwatch.web.dashboard.run.view import Axis, View, read_zoom
from stepwatch.web.dashboard.run.worker_times import split_times

_MOST_ATTEMPTS = 20
# After a run ends, its last steps, its post-mortem or its next attempt may still come.
_SETTLES_IN = timedelta(hours=1)

_KNOWN = "SELECT 1 FROM internal.workers WHERE job = $job AND run = $run LIMIT 1"


def add_routes(router: APIRouter, pages: Pages) -> None:
    @router.get("/run")
    def show_run(
        job: str,
        run: str,
        worker: str = "",
        phase: str = "",
        allocator: str = "",
        axis: Axis | None = None,
        metric: str = "",
        low: str = "",
        high: str = "",
        zoom_axis: Axis | None = None,
        step: str = "",
    ) -> Response:
        """The filter form sends `zoom_axis`, the axis on which `low` and `high` were chosen."""
        try:
            found = find_run(pages.query, run, job)
        except BadInputError as error:
            if pages.rows(_KNOWN, job=job, run=run):
                raise
            return pages.render("run_unknown.html", job=job, run=run, reason=str(error))
        choices = read_choices(pages, found)
        axis = axis or choices.axes[0][0]
        wanted = View(found, worker, phase, allocator, axis, metric, read_zoom(low, high))
        if wanted.zoom and zoom_axis not in (None, axis):
            # The charts read the zoom from the address, so it has to leave that too.
            return RedirectResponse(link("run", **replace(wanted, zoom=None).params()), 303)
        return pages.render("run.html", **_read_page(pages, wanted, choices, step))


def _read_page(pages: Pages, wanted: View, choices: Choices, step: str) -> dict[str, Any]:
    run, now = wanted.run, datetime.now(UTC)
    cards = find_trouble(pages, run, wanted.worker)
    view = _fill_in(wanted, cards, choices)
    # The pace of a long run takes as long as all of the tables.
    paces, tables = side_by_side(
        lambda: estimate_paces(pages.query, run, [view.phase]),
        lambda: (
            read_details(pages, view, choices, step),
            find_attempts(pages.query, run, _MOST_ATTEMPTS),
        ),
    )
    details, attempts = tables
    pace = paces.get(view.phase)
    is_narrowed = view.zoom or (view.worker and run.workers > 1)
    return {
        "run": run,
        "view": view,
        "cards": cards,
        "choices": choices,
        "details": details,
        "attempts": attempts,
        "now": now,
        "step": step,
        "is_live": _is_live(run, now),
        "pace": pace.pace if pace else None,
        "splits": split_times(pages, run, view.filters) if is_narrowed else [],
        "straggler": explain_straggler(pages, run, cards),
        "heat": draw_heat_maps(pages, view, pace) if run.workers > 1 else [],
        "most_rows": MOST_ROWS,
        "most_names": MOST_NAMES,
    }


def _fill_in(wanted: View, cards: list[Card], choices: Choices) -> View:
    """What the address leaves open is chosen to show the cause of the run's trouble."""
    phase = wanted.phase or next((card.phase for card in cards if card.phase), choices.phases[0])
    blamed = next((card.allocator for card in cards if card.allocator), choices.fullest_allocator)
    return replace(
        wanted,
        phase=phase,
        allocator=wanted.allocator or blamed,
        metric=choices.choose_metric(phase, wanted.metric),
    )


def _is_live(run: Run, now: datetime) -> bool:
    return run.status == "running" or now - run.last_seen_at < _SETTLES_IN
