"""Where each worker's time goes: in its steps, between them, or waiting for other ranks."""

import math
from dataclasses import dataclass, replace
from typing import Any

from stepwatch.reports.filters import Filters
from stepwatch.reports.runs import Run
from stepwatch.web.dashboard.pages import Pages

# Of the heat map. Where each is a minute or more, the minutes' rollups stand in for the steps.
COLUMNS = 32
_MINUTE_MICROS = 60_000_000

# A minute is placed at its middle, or at the nearer end of the range if it straddles one.
_MINUTES = """(
    SELECT *, make_timestamptz(least(greatest(
                  epoch_us(window_end - INTERVAL 30 SECOND), $first_us), $last_us)) AS started_at
    FROM {table}
    WHERE job = $job AND run = $run AND phase = $phase AND window_minutes = 1
      AND window_end > make_timestamptz($first_us::BIGINT)
      AND window_end <= make_timestamptz($last_us::BIGINT) + INTERVAL 1 MINUTE
    )"""
_TIMES = """
    SELECT worker, step, started_at, 1 AS steps, duration_ms AS step_ms, gap_ms,
           sync_wait_ms AS wait_ms
    FROM steps
    WHERE {chosen} AND NOT traced AND coalesce(duration_ms + gap_ms <= $pause_ms, true)"""
_ROLLED_UP_TIMES = """
    SELECT worker, started_at, steps, mean_ms AS step_ms, mean_sync_wait_ms AS wait_ms,
           if(max_gap_ms > $pause_ms, usual_gap_ms, mean_gap_ms) AS gap_ms
    FROM {rollup_latency}"""
_SPLITS = """
    WITH means AS (
        SELECT worker, sum(steps) AS steps, weighted_avg(wait_ms, steps) AS waiting_ms,
               weighted_avg(step_ms, steps) - coalesce(waiting_ms, 0) AS working_ms,
               weighted_avg(gap_ms, steps) AS between_ms
        FROM ({source}) GROUP BY worker HAVING working_ms IS NOT NULL
    )
    SELECT worker = $chosen AS is_chosen, count(*) AS workers, sum(steps)::BIGINT AS steps,
           median(working_ms) AS working_ms, median(between_ms) AS between_ms,
           median(waiting_ms) AS waiting_ms
    FROM means GROUP BY ALL ORDER BY is_chosen DESC"""


@dataclass(frozen=True)
class Split:
    """The means a step of the chosen worker, or the median of the other workers' means."""

    is_chosen: bool
    workers: int
    steps: int
    # In the step, less `waiting_ms`.
    working_ms: float
    between_ms: float | None
    waiting_ms: float | None

    @property
    def whole_ms(self) -> float:
        return self.working_ms + (self.between_ms or 0) + (self.waiting_ms or 0)


def list_sources(
    filters: Filters, raw: str, rolled_up: str, **params: Any
) -> list[tuple[str, dict[str, Any]]]:
    """Queries with their parameters, to be tried in turn: a new import has no rollups yet."""
    minutes = {name: _MINUTES.format(table=name) for name in ("rollup_latency", "rollup_memory")}
    first, last = filters.micros or (0, 0)
    is_long = not filters.steps and last - first >= COLUMNS * _MINUTE_MICROS
    sources = [rolled_up.format(**minutes)] * is_long + [raw.format(chosen=filters.condition)]
    return [(source, filters.params | params) for source in sources]


def list_time_sources(
    filters: Filters, pause_ms: float = math.inf
) -> list[tuple[str, dict[str, Any]]]:
    """A step that took longer than `pause_ms` with its gap is left out."""
    return list_sources(filters, _TIMES, _ROLLED_UP_TIMES, pause_ms=pause_ms)


def split_times(pages: Pages, run: Run, filters: Filters) -> list[Split]:
    """The worker that `filters` chooses, if it has steps there, and then the others.

    Pauses count: to a long run, the first steps of a new slowness look like pauses.
    """
    for source, params in list_time_sources(replace(filters, worker="")):
        sql = _SPLITS.format(source=source)
        if rows := pages.rows(sql, **run.key, **params, chosen=filters.worker):
            return [Split(**row) for row in rows]
    return []
