"""The points of a run's charts, as JSON. Thinning keeps each slot's lowest and highest step."""

from collections import defaultdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse

from stepwatch.reports.runs import find_run
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.view import Axis, View

SLOTS = 400
MOST_LINES = 8

Bound = Annotated[float | None, Query(allow_inf_nan=False, ge=-1e18, le=1e18)]

_AXES = {"time": "epoch_us(started_at) / 1000", "step": "step::DOUBLE"}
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
_MINUTE_MS = 60_000
_READINGS = """
    SELECT worker, {x} AS x, {y}::DOUBLE AS y FROM {table}
    WHERE job = $job AND run = $run AND phase = $phase AND $worker IN ('', worker) AND {condition}
      AND started_at BETWEEN $since AND $until AND x IS NOT NULL AND y IS NOT NULL"""
_EXTENT = "SELECT min(x) AS low, max(x) AS high FROM ({readings})"
# The workers without a line of their own share one, so that no spike of theirs is hidden.
_THINNED = """
    SELECT CASE WHEN list_contains($own::VARCHAR[], worker) THEN worker END AS line,
           floor((x - $low) / $width) AS slot, isfinite(y) AS is_finite, min(x) AS first_x,
           arg_min(x, y) AS lowest_x, min(y) AS lowest,
           arg_max(x, y) AS highest_x, max(y) AS highest
    FROM ({readings}) WHERE x BETWEEN $low AND $high
    GROUP BY line, slot, is_finite ORDER BY length(line), line, slot"""
_OWN_LINES = f"""
    SELECT worker FROM internal.workers WHERE job = $job AND run = $run AND $worker IN ('', worker)
    ORDER BY worker IN (SELECT worker FROM alerts WHERE job = $job AND run = $run
                        AND state = 'firing' AND worker IS NOT NULL) DESC, length(worker), worker
    LIMIT {MOST_LINES}"""
_GROWTH = """
    SELECT worker, state, onset_step, bytes_per_step, bytes_per_hour, fired_at,
           epoch_ms(limit_at) AS limit_at, epoch_ms(limit_earliest_at) AS earliest_at,
           epoch_ms(limit_latest_at) AS latest_at
    FROM alerts
    WHERE job = $job AND run = $run AND phase = $phase AND allocator = $allocator
      AND $worker IN ('', worker) AND rule = 'memory_growth' AND state <> 'pending'
    ORDER BY state, alerts.limit_at, fired_at DESC LIMIT 1"""
# A step's number can repeat, so the onset is its last use before the alert fired.
_GROWN = """
    SELECT epoch_ms(max(started_at) FILTER (step <= $onset AND started_at <= $fired)) AS onset_at,
           epoch_ms(max(started_at)) AS last_at, arg_max(step, started_at) AS last_step,
           arg_max(peak_bytes, started_at) AS last_bytes
    FROM step_memory
    WHERE job = $job AND run = $run AND phase = $phase AND worker = $worker
      AND allocator = $allocator AND started_at BETWEEN $since AND $until"""
_LIMIT = """
    SELECT list_filter(points, lambda p: p.limit_bytes > 0)[-1].limit_bytes AS limit_bytes
    FROM internal.run_curves WHERE job = $job AND run = $run AND allocator = $allocator"""


def add_routes(router: APIRouter, pages: Pages) -> None:
    @router.get("/chart")
    def chart(
        measure: Literal["memory", "latency", "gap", "metric", "cpu", "gpu"],
        job: str,
        run: str,
        worker: str = "",
        phase: str = "train",
        allocator: str = "",
        axis: Axis = "time",
        metric: str = "",
        low: Bound = None,
        high: Bound = None,
    ) -> Response:
        """Times are epoch milliseconds. `low` and `high` zoom in on the axis."""
        view = View(find_run(pages.query, run, job), worker, phase, allocator, axis, metric)
        answer = _read_points(pages, view, measure, low, high)
        if measure == "memory":
            limits = pages.rows(_LIMIT, **view.run.key, allocator=allocator)
            answer["limit"] = limits[0]["limit_bytes"] if limits else None
            answer["growth"] = _read_growth(pages, view, answer["limit"])
        return JSONResponse(answer)


def _read_points(
    pages: Pages, view: View, measure: str, low: float | None, high: float | None
) -> dict[str, Any]:
    """JSON has no NaN or infinity, so `non_finite` says where on the axis a slot first has one."""
    table, column, condition = _MEASURES[measure]
    readings = _READINGS.format(x=_AXES[view.axis], y=column, table=table, condition=condition)
    name = view.metric if measure == "metric" else view.allocator
    params = view.span | {"phase": view.phase, "worker": view.worker, "name": name}
    if (low is None or high is None) and view.axis == "time":
        low = view.run.started_at.timestamp() * 1000 - 1
        high = view.run.last_seen_at.timestamp() * 1000 + 1
    elif low is None or high is None:
        [extent] = pages.rows(_EXTENT.format(readings=readings), **params)
        low, high = extent["low"] or 0.0, extent["high"] or 0.0
    if measure == "metric" and view.axis == "time" and high - low >= SLOTS * _MINUTE_MS:
        readings = _READINGS.format(
            x=_AXES["time"], y=column, table=_ROLLED_UP_METRICS, condition=condition
        )
    own = [row["worker"] for row in pages.rows(_OWN_LINES, **view.run.key, worker=view.worker)]
    zoom = {"low": low, "high": high, "width": max((high - low) / SLOTS, 1e-3), "own": own}
    points: dict[str | None, list[tuple[float, float]]] = defaultdict(list)
    non_finite: dict[float, float] = {}
    for slot in pages.rows(_THINNED.format(readings=readings), **params, **zoom):
        if not slot["is_finite"]:
            non_finite[slot["slot"]] = min(slot["first_x"], non_finite.get(slot["slot"], high))
            continue
        ends = {(slot["lowest_x"], slot["lowest"]), (slot["highest_x"], slot["highest"])}
        points[slot["line"]] += sorted(ends)
    lines = [
        {"worker": worker, "x": [x for x, _ in line], "y": [y for _, y in line]}
        for worker, line in points.items()
    ]
    return {"lines": lines, "non_finite": sorted(non_finite.values())}


def _read_growth(pages: Pages, view: View, limit_bytes: int | None) -> dict[str, Any] | None:
    """The most urgent alert's onset, and where on the axis it expects to meet the limit."""
    series = {"phase": view.phase, "allocator": view.allocator}
    alerts = pages.rows(_GROWTH, **view.run.key, **series, worker=view.worker)
    if not alerts:
        return None
    [alert] = alerts
    moments = {"onset": alert["onset_step"], "fired": alert["fired_at"], "worker": alert["worker"]}
    [grown] = pages.rows(_GROWN, **view.span, **series, **moments)
    by_time = view.axis == "time"
    growth = {
        "worker": alert["worker"],
        "onset": grown["onset_at"] if by_time else alert["onset_step"],
        "onset_step": alert["onset_step"],
        "forecast": None,
    }
    last_x, last_bytes = grown["last_at" if by_time else "last_step"], grown["last_bytes"]
    if alert["state"] != "firing" or not limit_bytes or None in (last_x, last_bytes):
        return growth
    ends = [alert[name] for name in ("earliest_at", "limit_at", "latest_at")]
    if not by_time and alert["bytes_per_step"]:
        ends = [last_x + max(limit_bytes - last_bytes, 0) / alert["bytes_per_step"]] * 3
    if None not in ends:
        growth["forecast"] = {"x": last_x, "y": last_bytes, "ends": ends}
    return growth
