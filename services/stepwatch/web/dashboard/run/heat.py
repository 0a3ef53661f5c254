"""Workers down, time across: who is slower, or fuller, than the others."""

import math
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from statistics import median
from typing import Any

from stepwatch.reports.pace import PaceEstimates
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.run.view import View
from stepwatch.web.dashboard.run.worker_times import COLUMNS, list_sources, list_time_sources

MOST_WORKERS = 32
# The least ratio to the median worker for each shade after the first.
SHADES = (1.05, 1.15, 1.3, 1.5)

_SHADE = " + ".join(f"(ratio >= {least})::INTEGER" for least in SHADES)
# The shades are summed, and have a ceiling, so that one hiccup cannot outrank a lasting slowness.
_ROWS = f"""
    WITH cells AS MATERIALIZED (
        SELECT worker, least(greatest({{x}} - $start, 0) // $width, {COLUMNS - 1}) AS slot,
               {{value}} AS value
        FROM ({{source}}) GROUP BY ALL HAVING value IS NOT NULL
    ), compared AS (
        SELECT *, coalesce(value / nullif(quantile_disc(value, 0.5) OVER (PARTITION BY slot), 0), 1)
                      AS ratio
        FROM cells
    ), ranked AS (
        SELECT worker, list((slot, value, ratio)::STRUCT(slot BIGINT, value DOUBLE, ratio DOUBLE))
                           AS cells,
               count(*) OVER () AS workers,
               row_number() OVER (ORDER BY sum({_SHADE}) DESC,
                                  greatest(max(ratio), {SHADES[0]}) DESC,
                                  length(worker), worker) AS rank
        FROM compared GROUP BY worker
    )
    FROM ranked WHERE rank <= {MOST_WORKERS} OR worker = $chosen ORDER BY rank"""
_PEAKS = "SELECT *, peak_bytes AS peak FROM step_memory WHERE {chosen} AND allocator = $allocator"
_ROLLED_UP_PEAKS = """
    SELECT *, max_peak_bytes AS peak FROM {rollup_memory} WHERE allocator = $allocator"""


@dataclass(frozen=True)
class Cell:
    value: float
    ratio: float
    # Where it begins: a time, or a step's number.
    start: str

    @property
    def shade(self) -> int:
        return sum(self.ratio >= least for least in SHADES)


@dataclass(frozen=True)
class Row:
    worker: str
    cells: list[Cell | None]

    @property
    def usual_ratio(self) -> float:
        return median(cell.ratio for cell in self.cells if cell)

    @property
    def highest_ratio(self) -> float:
        return max(cell.ratio for cell in self.cells if cell)


@dataclass(frozen=True)
class HeatMap:
    """The workers that are most often furthest above the median, and the chosen one."""

    title: str
    unit: str
    rows: list[Row]
    workers: int


def draw_heat_maps(pages: Pages, view: View, pace: PaceEstimates | None) -> list[HeatMap]:
    filters = replace(view.filters, worker="")
    title, value = "Mean step time", "weighted_avg(step_ms, steps)"
    pause_ms = pace.pauses.over_ms if pace else math.inf
    if pace and pace.pace.between_ms is not None:
        # Ranks that exchange gradients all take as long as the slowest, so waiting is taken off.
        title = "Time a step" + ", less waiting for ranks" * (pace.pace.sync_wait_ms is not None)
        value = "weighted_avg(step_ms + gap_ms - coalesce(wait_ms, 0), steps)"
    peaks = list_sources(filters, _PEAKS, _ROLLED_UP_PEAKS, allocator=view.allocator)
    maps = (
        _draw(pages, view, title, "ms", value, list_time_sources(filters, pause_ms)),
        _draw(pages, view, f"Peak {view.allocator} memory", "bytes", "max(peak)", peaks),
    )
    return [heat for heat in maps if heat]


def _draw(
    pages: Pages,
    view: View,
    title: str,
    unit: str,
    value: str,
    sources: list[tuple[str, dict[str, Any]]],
) -> HeatMap | None:
    filters = view.filters
    start, end = filters.steps or filters.micros or (0, 0)
    width = max(end - start, 0) // COLUMNS + 1
    slots = {"start": start, "width": width, "chosen": view.worker}

    def name_slot(slot: int) -> str:
        at = start + slot * width
        if filters.steps:
            return f"step {at:,}"
        return f"{datetime.fromtimestamp(at / 1e6, UTC):%Y-%m-%d %H:%M:%S} UTC"

    def lay_out(cells: list[dict[str, Any]]) -> list[Cell | None]:
        known = {c["slot"]: Cell(c["value"], c["ratio"], name_slot(c["slot"])) for c in cells}
        return [known.get(slot) for slot in range(min((end - start) // width + 1, COLUMNS))]

    x = "step" if filters.steps else "epoch_us(started_at)"
    for source, params in sources:
        sql = _ROWS.format(x=x, value=value, source=source)
        if rows := pages.rows(sql, **view.run.key, **params, **slots):
            drawn = [Row(row["worker"], lay_out(row["cells"])) for row in rows]
            return HeatMap(title, unit, drawn, rows[0]["workers"])
    return None
