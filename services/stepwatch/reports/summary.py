"""All that is worth knowing about one run at a glance."""

from dataclasses import dataclass
from datetime import datetime

from stepwatch.reports.attempts import Attempt, find_attempts
from stepwatch.reports.context import Metric, Worker, describe_workers, latest_metrics
from stepwatch.reports.costs import (
    Grouping,
    OpCost,
    OperationCost,
    costliest_operations,
    costliest_ops,
)
from stepwatch.reports.latency import Latency, step_latency
from stepwatch.reports.memory import MemoryCurve, memory_curves
from stepwatch.reports.pace import Pace, estimate_paces
from stepwatch.reports.runs import Query, Run, fetch
from stepwatch.reports.sites import MemorySite, find_sites

_ALERTS = """
    SELECT state, rule, worker, phase, allocator, fired_at, fired_step, summary,
           count(*) OVER () AS total
    FROM alerts WHERE job = $job AND run = $run
    ORDER BY list_position(['firing', 'pending'], state), pending_at DESC, worker LIMIT $top"""


@dataclass(frozen=True)
class Alert:
    state: str
    rule: str
    worker: str | None
    phase: str | None
    allocator: str | None
    fired_at: datetime | None
    fired_step: int | None
    summary: str | None


@dataclass(frozen=True)
class Summary:
    run: Run
    latency: tuple[Latency, ...]
    memory: tuple[MemoryCurve, ...]
    ops_by_time: tuple[OpCost, ...]
    ops_by_memory: tuple[OpCost, ...]
    operations: tuple[OperationCost, ...]
    # The open ones first. There are `alert_count` in all.
    alerts: tuple[Alert, ...]
    alert_count: int
    sites: tuple[MemorySite, ...]
    pace: tuple[Pace, ...]
    workers: tuple[Worker, ...]
    # The loss first. There are `metric_count` in all.
    metrics: tuple[Metric, ...]
    metric_count: int
    # Empty unless the run was started more than once.
    attempts: tuple[Attempt, ...]


def summarize(
    query: Query, run: Run, *, top: int = 10, points: int = 40, by: Grouping = Grouping.NODE
) -> Summary:
    """`top` bounds each list, and `points` each memory curve."""
    latency = step_latency(query, run)
    is_traced = any(kind.traced for kind in latency)
    by_time, by_memory = costliest_ops(query, run, top, by) if is_traced else ((), ())
    alerts = fetch(query, _ALERTS, **run.key, top=top)
    alert_count = max((row.pop("total") for row in alerts), default=0)
    metrics, metric_count = latest_metrics(query, run, top)
    return Summary(
        run=run,
        latency=latency,
        memory=memory_curves(query, run, points),
        ops_by_time=by_time,
        ops_by_memory=by_memory,
        operations=costliest_operations(query, run, top),
        alerts=tuple(Alert(**row) for row in alerts),
        alert_count=alert_count,
        sites=find_sites(query, run, top),
        pace=tuple(found.pace for found in estimate_paces(query, run).values()),
        workers=describe_workers(query, run, top),
        metrics=metrics,
        metric_count=metric_count,
        attempts=find_attempts(query, run, top),
    )
