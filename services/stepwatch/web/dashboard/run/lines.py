"""A chart's lines. Thinning keeps each slot's lowest and highest step."""

from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import groupby
from math import copysign, inf
from typing import Any, Literal

from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.run.view import View
from stepwatch.wire.times import LATEST_MICROS

SLOTS = 400
MOST_LINES = 8
# A worker begins a new pass whenever its step number goes back. Older passes share one line.
MOST_PASSES = 4

Measure = Literal["memory", "latency", "gap", "metric", "cpu", "gpu"]
Zoom = tuple[float, float]
_Row = dict[str, Any]

_MINUTE_MS = 60_000
_PERIODS = 200
_LAST_STEP = 2**63 - 1
# The position, and the column whose bounds let a scan skip the rest.
_AXES = {"time": ("epoch_us(started_at) / 1000", "started_at"), "step": ("step::DOUBLE", "step")}
# A worker's cards are averaged. Utilization belongs to no step, and is the same in every phase.
_UTILIZATION = """(
    SELECT job, run, worker, $phase AS phase, NULL AS step, started_at, device = 'cpu' AS is_cpu,
           avg(percent) AS percent
    FROM utilization GROUP BY ALL)"""
# A table, its column, and a condition on `$name`, which is the allocator or the metric.
_MEASURES = {
    "memory": ("step_memory", "peak_bytes", "allocator = $name"),
    "latency": ("steps", "duration_ms", "$name IS NOT NULL"),
    "gap": ("steps", "gap_ms", "$name IS NOT NULL"),
    "metric": ("metrics", "value", "name = $name"),
    "cpu": (_UTILIZATION, "percent", "is_cpu AND $name IS NOT NULL"),
    "gpu": (_UTILIZATION, "percent", "NOT is_cpu AND $name IS NOT NULL"),
}
# Where a slot is a minute or more, a minute's extremes draw the same line as all its values.
_ROLLED_UP_METRICS = """(
    SELECT job, run, worker, phase, name, greatest(least(window_end, $until), $since) AS started_at,
           unnest([min, max, CASE WHEN non_finite > 0 THEN 'nan'::DOUBLE END]) AS value
    FROM rollup_metrics WHERE job = $job AND run = $run AND name = $name)"""
_OWN_LINES = f"""
    SELECT worker FROM internal.workers WHERE job = $job AND run = $run AND $worker IN ('', worker)
    ORDER BY worker IN (SELECT worker FROM alerts WHERE job = $job AND run = $run
                        AND state = 'firing' AND worker IS NOT NULL) DESC, length(worker), worker
    LIMIT {MOST_LINES}"""
# The workers without a line of their own share line 0, so that no spike of theirs is hidden.
_READINGS = """
    SELECT worker, coalesce(list_position($own::VARCHAR[], worker), 0) AS line,
           epoch_us(started_at) AS at_micros, {x} AS x, {y}::DOUBLE AS y
    FROM {table}
    WHERE job = $job AND run = $run AND phase = $phase AND $worker IN ('', worker) AND {condition}
      AND started_at BETWEEN $since AND $until AND {bounded} BETWEEN $first AND $last
      AND y IS NOT NULL"""
_EXTENT = """
    SELECT min(x) AS low, max(x) AS high, max(at_micros) - min(at_micros) AS micros
    FROM ({readings})"""
_NEAREST = """
    SELECT line, max(x * $side) * $side AS x FROM ({readings})
    WHERE x * $side <= $edge * $side AND isfinite(y) GROUP BY line"""
# Sorting every step to find the passes would be slow. So a slot is cut into periods of time, and
# only those cells are sorted. On the shared line, one worker's lag would look like a new pass.
_PERIOD = "if(line = 0, 0, at_micros // {micros})"
_THINNED = f"""
    WITH cells AS (
        SELECT line, floor((x - $low) / $width) AS slot, isfinite(y) AS is_finite,
               min(x) AS first_x, min(at_micros) AS first_micros,
               arg_min(x, y) AS lowest_x, min(y) AS lowest,
               arg_max(x, y) AS highest_x, max(y) AS highest, {{workers}}
        FROM ({{readings}}) WHERE {{inside}} GROUP BY line, slot, is_finite, {{period}}
    ), ends AS (
        SELECT *, line > 0 AND first_x > lead(first_x) OVER (
                      PARTITION BY line ORDER BY first_micros, first_x) AS ends_pass
        FROM cells
    ), passes AS (
        SELECT *, count(*) FILTER (ends_pass) OVER (
                      PARTITION BY line ORDER BY first_micros DESC, first_x DESC) AS later_passes
        FROM ends
    )
    SELECT line, least(later_passes, {MOST_PASSES - 1}) AS age, slot, is_finite,
           max(later_passes) AS oldest, min(first_x) AS first_x,
           min(struct_pack(y := lowest, x := lowest_x, worker := lowest_worker)) AS lowest,
           max(struct_pack(y := highest, x := highest_x, worker := highest_worker)) AS highest
    FROM passes GROUP BY line, age, slot, is_finite ORDER BY line, age, slot"""
_WORKERS = "arg_min(worker, y) AS lowest_worker, arg_max(worker, y) AS highest_worker"
_NO_WORKERS = "'' AS lowest_worker, '' AS highest_worker"
_WITH_NEIGHBOURS = "x BETWEEN $lows[line + 1] AND $highs[line + 1]"


class _Readings:
    """One measure of the view's steps."""

    def __init__(self, pages: Pages, view: View, measure: Measure, is_coarse: bool) -> None:
        self._pages, self._view = pages, view
        found = pages.rows(_OWN_LINES, **view.run.key, worker=view.worker)
        self.own: list[str] = [row["worker"] for row in found]
        self.has_shared_line = not view.worker and view.run.workers > len(self.own)
        self._name = view.metric if measure == "metric" else view.allocator
        table, y, condition = _MEASURES[measure]
        if measure == "metric" and is_coarse:
            table = _ROLLED_UP_METRICS
        x, bounded = _AXES[view.axis]
        self._sql = _READINGS.format(x=x, bounded=bounded, y=y, table=table, condition=condition)

    def rows(
        self, query: str, between: Zoom, parts: Mapping[str, str] = {}, **params: Any
    ) -> list[_Row]:
        """The query may also see readings just outside `between`."""
        view, run = self._view, self._view.run
        first: datetime | int
        last: datetime | int
        if view.axis == "time":
            first, last = (
                datetime.fromtimestamp(min(max(ms, 0), LATEST_MICROS / 1000 - 1) / 1000, UTC)
                for ms in (between[0] - 1, between[1] + 1)
            )
        else:
            first, last = (int(min(max(step, -_LAST_STEP), _LAST_STEP)) for step in between)
        params |= {"first": first, "last": last, "since": run.started_at, "until": run.last_seen_at}
        params |= {"phase": view.phase, "worker": view.worker, "name": self._name, "own": self.own}
        return self._pages.rows(query.format(readings=self._sql, **parts), **run.key, **params)


def read_lines(pages: Pages, view: View, measure: Measure, zoom: Zoom | None) -> _Row:
    """A zoomed line includes the nearest point on each side, so that it reaches the edges.

    JSON has no NaN or infinity, so `non_finite` says where on the axis a slot first has one.
    """
    span = view.run.started_at.timestamp() * 1000 - 1, view.run.last_seen_at.timestamp() * 1000 + 1
    low, high = zoom or span
    is_coarse = view.axis == "time" and high - low >= SLOTS * _MINUTE_MS
    readings = _Readings(pages, view, measure, is_coarse)
    parts = {"workers": _WORKERS if readings.has_shared_line else _NO_WORKERS, "period": "line"}
    if view.axis == "step":
        [extent] = readings.rows(_EXTENT, zoom or (-inf, inf))
        low, high = zoom or (extent["low"] or 0.0, extent["high"] or 0.0)
        parts["period"] = _PERIOD.format(micros=max((extent["micros"] or 0) // _PERIODS, 1))
    grid = {"low": low, "width": max((high - low) / SLOTS, 1e-3)}
    if zoom:
        margin = (high - low) / 20
        lows, highs = (
            _find_neighbours(readings, low, -margin),
            _find_neighbours(readings, high, margin),
        )
        parts["inside"] = _WITH_NEIGHBOURS
        reach = min(lows), max(highs)
        slots = readings.rows(_THINNED, reach, parts, **grid, lows=lows, highs=highs)
    else:
        slots = readings.rows(_THINNED, (-inf, inf), parts | {"inside": "true"}, **grid)
    non_finite: dict[float, float] = {}
    for slot in slots:
        if not slot["is_finite"] and low <= slot["first_x"] <= high:
            non_finite[slot["slot"]] = min(slot["first_x"], non_finite.get(slot["slot"], high))
    grouped = groupby((s for s in slots if s["is_finite"]), lambda s: (s["line"], s["age"]))
    lines = [
        _join(readings.own[line - 1] if line else None, age, list(part))
        for (line, age), part in grouped
    ]
    lines = [line for line in lines if line["x"][0] <= high and line["x"][-1] >= low]
    lines.sort(key=lambda line: (line["worker"] is None, len(line["worker"] or ""), line["worker"]))
    return {"lines": lines, "non_finite": sorted(non_finite.values())}


def _find_neighbours(readings: _Readings, edge: float, margin: float) -> list[float]:
    """For each line, its nearest point at or beyond the edge, or else the edge.

    Most lie within the margin, whose sign gives the direction. That spares a scan of the rest.
    """
    lines = range(len(readings.own) + 1)
    wanted = set(lines if readings.has_shared_line else lines[1:])
    found: dict[int, float] = {}
    for far in (edge + margin, copysign(inf, margin)):
        between = min(edge, far), max(edge, far)
        rows = readings.rows(_NEAREST, between, edge=edge, side=-copysign(1, margin))
        found = {row["line"]: row["x"] for row in rows}
        if wanted <= found.keys():
            break
    return [found.get(line, edge) for line in lines]


def _join(worker: str | None, age: int, slots: list[_Row]) -> _Row:
    """`age` counts the passes that came later. The shared line names each point's worker."""
    ends = (slot[end] for slot in slots for end in ("lowest", "highest"))
    points = sorted({(end["x"], end["y"], end["worker"]) for end in ends})
    x, y, workers = zip(*points, strict=True)
    line = {"worker": worker, "age": age, "x": x, "y": y}
    if worker is None:
        return line | {"workers": workers}
    return line | {"passes": max(slot["oldest"] for slot in slots) - age + 1}
