"""One run: its alerts explained, then its pace, charts, workers, ops and bad tensors."""

from datetime import UTC, datetime, timedelta
from typing import Any

from fastapi import APIRouter, Response

from stepwatch.alerts.silences import IN_FORCE, Scope, unsilenced_workers
from stepwatch.reports.context import describe_workers
from stepwatch.reports.costs import costliest_operations, costliest_ops
from stepwatch.reports.pace import estimate_paces
from stepwatch.reports.runs import Run, find_run
from stepwatch.reports.sites import find_sites
from stepwatch.web.dashboard.fleet import choose_sparkline, draw_sparkline
from stepwatch.web.dashboard.heat import draw_heat_map
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.dashboard.view import Axis, View

_MOST_ALERTS = 4
_MOST_ROWS = 8
_MOST_WORKERS = 16
_MOST_METRICS = 1000

_ALERTS = f"""
    SELECT *, count(*) OVER () AS total FROM alerts
    WHERE job = $job AND run = $run AND state <> 'resolved'
    ORDER BY worker = $worker DESC, state, severity, limit_at, rule, worker LIMIT {_MOST_ALERTS}"""
_KINDS = """
    SELECT (SELECT list(phase ORDER BY phase DESC) FROM internal.run_paces
            WHERE job = $job AND run = $run) AS phases,
           (SELECT list({'allocator': allocator, 'points': points} ORDER BY allocator)
            FROM internal.run_curves WHERE job = $job AND run = $run) AS curves,
           (SELECT list(worker ORDER BY length(worker), worker)[:1000] FROM internal.workers
            WHERE job = $job AND run = $run) AS workers,
           EXISTS (FROM internal.workers WHERE job = $job AND run = $run AND has_operations)
               AS has_operations,
           (SELECT list(DISTINCT if(device = 'cpu', 'cpu', 'gpu')) FROM utilization
            WHERE job = $job AND run = $run) AS devices"""
# The rollups have all names but those that are newer than their last pass.
_METRICS = f"""
    SELECT phase, list(name ORDER BY name <> 'loss', name IN ('samples', 'tokens'), name)
                      [:{_MOST_METRICS}] AS names
    FROM (SELECT phase, name FROM rollup_metrics WHERE job = $job AND run = $run
          UNION
          SELECT phase, name FROM metrics
          WHERE job = $job AND run = $run AND started_at >= $recently)
    GROUP BY phase"""
_INSIDE = "job = $job AND run = $run AND started_at BETWEEN $since AND $until"
_TRACED = f"""
    SELECT worker, phase, step, step_id, started_at, count(*) OVER () AS total
    FROM (SELECT DISTINCT worker, phase, step, step_id, started_at FROM internal.all_traces
          WHERE {_INSIDE} AND $worker IN ('', worker)
            AND coalesce(step = $step::BIGINT, $step IS NULL))
    ORDER BY started_at DESC, worker LIMIT {_MOST_ROWS}"""
_BAD_TENSORS = f"""
    WITH bad AS (
        SELECT node, output_slot, count(DISTINCT (worker, step, started_at)) AS steps,
               min(watched_at) AS first_at, unnest(arg_min({{'step': step, 'worker': worker,
                   'nan_count': nan_count, 'inf_count': inf_count}}, watched_at))
        FROM debug_tensors WHERE {_INSIDE} AND (nan_count > 0 OR inf_count > 0)
        GROUP BY node, output_slot ORDER BY first_at, node LIMIT {_MOST_ROWS}
    )
    SELECT bad.*, file, line, code
    FROM bad LEFT JOIN (FROM op_sources WHERE job = $job AND run = $run) USING (node)
    ORDER BY first_at, node"""


def add_routes(router: APIRouter, pages: Pages) -> None:
    @router.get("/run")
    def show_run(
        job: str,
        run: str,
        worker: str = "",
        phase: str = "",
        allocator: str = "",
        axis: Axis | None = None,
        step: str = "",
        metric: str = "",
    ) -> Response:
        found = find_run(pages.query, run, job)
        alerts = _read_alerts(pages, found, worker)
        [kinds] = pages.rows(_KINDS, **found.key)
        recently = found.last_seen_at - timedelta(minutes=2)
        logged = pages.rows(_METRICS, **found.key, recently=recently)
        metrics = {row["phase"]: row["names"] for row in logged}
        phases = sorted({*(kinds["phases"] or ()), *metrics}, reverse=True) or ["train"]
        phase = phase or next((alert["phase"] for alert in alerts if alert["phase"]), phases[0])
        names = metrics.get(phase, [])
        if metric not in names and len(names) < _MOST_METRICS:
            metric = ""
        pace = estimate_paces(pages.query, found).get(phase)
        lines = [draw_sparkline(**curve) for curve in kinds["curves"] or []]
        worst = next((alert for alert in alerts if alert["allocator"]), {})
        fullest = choose_sparkline(lines, worst.get("allocator"))
        view = View(
            found,
            worker,
            phase,
            allocator or (fullest.allocator if fullest else ""),
            axis or ("time" if View.has_clock(found) else "step"),
            metric or next(iter(names), ""),
        )
        number = int(step) if step.isdecimal() and len(step) < 19 else None
        traced = pages.rows(_TRACED, **view.span, worker=worker, step=number)
        by_time, by_memory = (
            costliest_ops(pages.query, found, _MOST_ROWS) if traced or step else ((), ())
        )
        return pages.render(
            "run.html",
            run=found,
            view=view,
            now=datetime.now(UTC),
            alerts=alerts,
            sites=find_sites(pages.query, found, _MOST_ROWS),
            more_alerts=max(alerts[0]["total"] - _MOST_ALERTS, 0) if alerts else 0,
            workers=kinds["workers"],
            phases=phases,
            allocators=[line.allocator for line in lines],
            metrics=names,
            devices=kinds["devices"] or [],
            pace=pace.pace if pace else None,
            described=describe_workers(pages.query, found, _MOST_WORKERS, first=worker),
            heat=draw_heat_map(pages, view, pace) if found.workers > 1 else None,
            ops_by_time=[op for op in by_time if op.phase == view.phase],
            ops_by_memory=[op for op in by_memory if op.phase == view.phase],
            operations=costliest_operations(pages.query, found, _MOST_ROWS)
            if kinds["has_operations"]
            else (),
            bad_tensors=pages.rows(_BAD_TENSORS, **view.span),
            traced=traced,
            step=step,
        )


def _read_alerts(pages: Pages, run: Run, worker: str) -> list[dict[str, Any]]:
    alerts = pages.rows(_ALERTS, **run.key, worker=worker)
    if alerts:
        silences = [Scope(**row) for row in pages.rows(IN_FORCE, now=datetime.now(UTC))]
        for alert in alerts:
            heard = unsilenced_workers(silences, run.job, run.run, alert["rule"], [alert["worker"]])
            alert["is_silenced"] = not heard
    return alerts
