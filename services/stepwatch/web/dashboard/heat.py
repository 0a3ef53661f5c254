"""Workers down, time across: who is slower, or fuller, than the others."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from stepwatch.reports.pace import PaceEstimates
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.view import View

COLUMNS = 32
MOST_WORKERS = 24
# The least ratio to the median worker for each shade after the first.
SHADES = (1.05, 1.15, 1.3, 1.5)

_CELLS = f"""
    WITH cells AS MATERIALIZED (
        SELECT worker, least(greatest(epoch_us(started_at) - $start_us, 0) // $slot_us,
                             {COLUMNS - 1}) AS slot, {{value}} AS value
        FROM {{table}}
        WHERE job = $job AND run = $run AND phase = $phase AND {{condition}}
          AND started_at BETWEEN $since AND $until
        GROUP BY ALL HAVING value IS NOT NULL
    ), compared AS (
        SELECT *, value / nullif(quantile_disc(value, 0.5) OVER (PARTITION BY slot), 0) AS ratio
        FROM cells
    ), furthest AS (
        SELECT worker, count(*) OVER () AS workers FROM compared
        GROUP BY worker ORDER BY max(ratio) DESC, worker LIMIT {MOST_WORKERS}
    )
    FROM compared JOIN furthest USING (worker) ORDER BY length(worker), worker"""
_TIMES = _CELLS.format(value="avg(duration_ms)", table="steps", condition="NOT traced")
# Ranks that exchange gradients all take as long as the slowest, so their waiting is taken off.
_OWN_TIMES = _CELLS.format(
    value="avg(duration_ms + gap_ms - coalesce(sync_wait_ms, 0))",
    table="steps",
    condition="NOT traced AND duration_ms + gap_ms <= $pause_ms",
)
_PEAKS = _CELLS.format(
    value="max(peak_bytes)::DOUBLE", table="step_memory", condition="allocator = $allocator"
)


@dataclass(frozen=True)
class Cell:
    value: float
    ratio: float
    at: datetime

    @property
    def shade(self) -> int:
        return sum(self.ratio >= least for least in SHADES)


@dataclass(frozen=True)
class HeatMap:
    """Of the workers, those that stray furthest from the median."""

    title: str
    unit: str
    rows: dict[str, list[Cell | None]]
    workers: int


def draw_heat_map(pages: Pages, view: View, pace: PaceEstimates | None) -> list[HeatMap]:
    start = view.run.started_at
    slot_us = (view.run.last_seen_at - start) // timedelta(microseconds=COLUMNS) + 1
    params = view.span | {"phase": view.phase, "slot_us": slot_us}
    params["start_us"] = round(start.timestamp() * 1e6)
    times: tuple[str, str, str, dict[str, Any]] = ("Mean step time", "ms", _TIMES, {})
    if pace and pace.pace.between_ms is not None:
        title = "Time a step" + ", less waiting for ranks" * (pace.pace.sync_wait_ms is not None)
        times = (title, "ms", _OWN_TIMES, {"pause_ms": pace.pauses.over_ms})
    maps = []
    for title, unit, sql, extra in (
        ("Peak memory", "bytes", _PEAKS, {"allocator": view.allocator}),
        times,
    ):
        rows: dict[str, list[Cell | None]] = defaultdict(lambda: [None] * COLUMNS)
        cells = pages.rows(sql, **params, **extra)
        for cell in cells:
            at = start + timedelta(microseconds=cell["slot"] * slot_us)
            rows[cell["worker"]][cell["slot"]] = Cell(cell["value"], cell["ratio"] or 1, at)
        if cells:
            maps.append(HeatMap(title, unit, dict(rows), cells[0]["workers"]))
    return maps
