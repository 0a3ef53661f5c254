"""A run's charts as JSON: their lines, and for memory a limit and the growth towards it."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse

from stepwatch.alerts.explain.forecast import IN_POOL
from stepwatch.errors import BadInputError
from stepwatch.reports.runs import find_run, side_by_side
from stepwatch.units import format_bytes
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.run.lines import Measure, read_lines
from stepwatch.web.dashboard.run.view import Axis, View

Bound = Annotated[float | None, Query(allow_inf_nan=False, ge=-1e18, le=1e18)]
_Row = dict[str, Any]

# An onset is an estimate, and may lie this far after the last step that has a reading.
_ONSET_STEPS = 10_000

_GROWTH = """
    SELECT worker, state, onset_step, bytes_per_step, bytes_per_hour, fired_at,
           epoch_ms(limit_at) AS limit_at, epoch_ms(limit_earliest_at) AS earliest_at,
           epoch_ms(limit_latest_at) AS latest_at
    FROM alerts
    WHERE job = $job AND run = $run AND phase = $phase AND allocator = $allocator
      AND $worker IN ('', worker) AND rule = 'memory_growth' AND state <> 'pending'
    ORDER BY state, alerts.limit_at, fired_at DESC LIMIT 1"""
_SERIES = """
    job = $job AND run = $run AND phase = $phase AND allocator = $allocator
    AND started_at BETWEEN $since AND $until"""
# A step's number can repeat, so the onset is its last use before the alert fired.
_ONSET = f"""
    SELECT epoch_ms(max(started_at)) AS at FROM step_memory
    WHERE {_SERIES} AND worker = $worker AND started_at <= $fired
      AND step BETWEEN $step::BIGINT - {_ONSET_STEPS} AND $step"""
_ENDING = """
    SELECT min(last_step_at - to_milliseconds(coalesce(last_step_ms, 0)) - INTERVAL 1 MINUTE)
               AS since
    FROM internal.workers WHERE job = $job AND run = $run AND $worker IN ('', worker)"""
# The worker that is nearest to its limit comes first.
_LATEST = f"""
    SELECT worker, epoch_ms(max(started_at)) AS time, arg_max(step, started_at) AS step,
           arg_max(peak_bytes, started_at) AS bytes,
           arg_max(nullif(limit_bytes, 0), started_at) AS limit_bytes
    FROM step_memory WHERE {_SERIES} AND $worker IN ('', worker)
    GROUP BY worker ORDER BY bytes / arg_max(nullif(limit_bytes, 0), started_at) DESC,
                             length(worker), worker"""


def add_routes(router: APIRouter, pages: Pages) -> None:
    @router.get("/chart")
    def chart(
        measure: Measure,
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
        zoom = None if low is None or high is None else (low, high)
        if zoom and zoom[0] >= zoom[1]:
            raise BadInputError("the zoom's `low` must be less than its `high`")
        lines, marks = side_by_side(
            lambda: read_lines(pages, view, measure, zoom),
            lambda: _read_limit_and_growth(pages, view) if measure == "memory" else {},
        )
        return JSONResponse(lines | marks)


def _read_limit_and_growth(pages: Pages, view: View) -> _Row:
    """The limit is that of the worker whose growth is most urgent, or else of the fullest."""
    series: _Row = {**view.run.key, "phase": view.phase, "allocator": view.allocator}
    alert = next(iter(pages.rows(_GROWTH, **series, worker=view.worker)), None)
    growing = alert["worker"] if alert and alert["state"] == "firing" else None
    series |= {"since": view.run.started_at, "until": view.run.last_seen_at}
    [ending] = pages.rows(_ENDING, **view.run.key, worker=view.worker)
    latest = _read_latest(pages, series | {"worker": view.worker}, ending["since"], growing)
    limits = {worker: row["limit_bytes"] for worker, row in latest.items() if row["limit_bytes"]}
    whose = growing if growing in limits else next(iter(limits), None)
    answer: _Row = {"limit": None, "growth": None}
    if whose is not None:
        differ = any(row["limit_bytes"] != limits[whose] for row in latest.values())
        answer["limit"] = {
            "bytes": limits[whose],
            "text": format_bytes(limits[whose]),
            "worker": whose if differ else None,
        }
    if alert:
        onset = alert["onset_step"]
        if view.axis == "time":
            moment = {"step": onset, "fired": alert["fired_at"], "worker": alert["worker"]}
            onset = pages.rows(_ONSET, **series, **moment)[0]["at"]
        forecast = None
        if growing in limits:
            pool = None
            if view.allocator in IN_POOL:
                shared = series | {"allocator": "pool", "worker": growing}
                pool = _read_latest(pages, shared, ending["since"], growing).get(growing)
            forecast = _forecast(alert, latest[growing], pool, view.axis)
        answer["growth"] = {
            "worker": alert["worker"],
            "onset": onset,
            "onset_step": alert["onset_step"],
            "forecast": forecast,
        }
    return answer


def _read_latest(
    pages: Pages, series: _Row, end_since: datetime | None, growing: str | None
) -> dict[Any, _Row]:
    """Each worker's last reading. The whole run is scanned only if its end does not have them."""
    for since in (end_since or series["since"], series["since"]):
        rows = pages.rows(_LATEST, **series | {"since": since})
        latest = {row["worker"]: row for row in rows}
        if latest and (growing is None or growing in latest):
            break
    return latest


def _forecast(alert: _Row, last: _Row, pool: _Row | None, axis: Axis) -> _Row | None:
    """From the last reading to where on the axis the alert expects to meet a limit.

    `bytes` is the worker's memory by then. It is under its own limit if the pool fills first.
    """
    x, y = last[axis], last["bytes"]
    if x is None or y is None:
        return None
    rise = room = max(last["limit_bytes"] - y, 0)
    if pool and pool["limit_bytes"] and alert["limit_at"] and alert["bytes_per_hour"]:
        hours = max(alert["limit_at"] - last["time"], 0) / 3.6e6
        if pool["limit_bytes"] - pool["bytes"] < room:
            rise = min(alert["bytes_per_hour"] * hours, room)
    ends = [None]
    if axis == "time":
        ends = [alert[name] for name in ("earliest_at", "limit_at", "latest_at")]
    elif alert["bytes_per_step"]:
        ends = [x + rise / alert["bytes_per_step"]] * 3
    if None in ends:
        return None
    return {"x": x, "y": y, "ends": ends, "bytes": y + rise, "is_pool_first": rise < room}
