"""Reports as titled tables of readable cells, for a terminal to draw.

Cells hold users' text as it is, so whoever draws them must escape it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from stepwatch.reports.comparison import Comparison
from stepwatch.reports.context import Worker
from stepwatch.reports.costs import OpCost
from stepwatch.reports.memory import MemoryCurve
from stepwatch.reports.noise import Change
from stepwatch.reports.pace import Pace
from stepwatch.reports.runs import Run
from stepwatch.reports.sites import MemorySite
from stepwatch.reports.summary import Summary
from stepwatch.terminal import Figure, sparkline
from stepwatch.units import format_bytes, format_ms, format_rate, format_seconds
from stepwatch.wire.clocks import is_dated
from stepwatch.wire.frames import name_line

_Row = dict[str, str | None]

# A section's title, and its headings for a change's name and detail.
_CHANGES = {
    "pace": ("Where the time goes, after warm-up and without pauses", "figure", "detail"),
    "throughput": ("Throughput, of all workers", "of", "counted"),
    "latency": ("Step time, after warm-up", "figure", "steps"),
    "worker": ("Workers whose own time a step changed", "worker", "compared"),
    "memory": ("Peak memory", "allocator", "steps"),
    "op_time": ("Ops whose time per traced step changed", "op", "type"),
    "op_memory": ("Ops whose allocations per traced step changed", "op", "type"),
    "operation": ("Timed operations", "operation", "time"),
}
_UNITS: dict[str, Callable[[float], str]] = {
    "ms": format_ms,
    "bytes": format_bytes,
    "per_second": format_rate,
}


@dataclass(frozen=True)
class Table:
    title: str
    headings: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


def runs_table(runs: Sequence[Run]) -> Table:
    rows: list[_Row] = [
        {
            "job": run.job,
            "run": run.run,
            "status": run.status,
            "started (UTC)": _time(run.started_at) if is_dated(run.started_at) else None,
            "length": _length(run) if is_dated(run.started_at) else None,
            "workers": _count(run.workers),
            "tags": " ".join(f"{key}={value}" for key, value in run.tags.items()) or None,
            "error": run.error,
        }
        for run in runs
    ]
    return _table("Runs", rows)


def summary_tables(summary: Summary) -> list[Table]:
    """Those that have rows."""
    latency: list[_Row] = [
        {
            "phase": kind.phase,
            "kind": "traced" if kind.traced else "untraced",
            "steps": _count(kind.steps),
            "first": _ms(kind.first_ms),
            "mean": _ms(kind.mean_ms),
            "p50": _ms(kind.p50_ms),
            "p95": _ms(kind.p95_ms),
            "p99": _ms(kind.p99_ms),
            "max": _ms(kind.max_ms),
            "slowest worker": kind.slowest_worker,
            "its p50": _ms(kind.slowest_worker_p50_ms),
        }
        for kind in summary.latency
    ]
    operations: list[_Row] = [
        {
            "phase": cost.phase,
            "operation": cost.operation,
            "calls": _count(cost.calls),
            "total": _ms(cost.total_ms),
            "mean": _ms(cost.mean_ms),
            "max": _ms(cost.max_ms),
            "most memory": _bytes(cost.max_memory_bytes),
        }
        for cost in summary.operations
    ]
    alerts: list[_Row] = [
        {
            "state": alert.state,
            "rule": alert.rule,
            "worker": alert.worker,
            "fired at step": None if alert.fired_step is None else _count(alert.fired_step),
            "summary": alert.summary,
        }
        for alert in summary.alerts
    ]
    metrics: list[_Row] = [
        {
            "phase": metric.phase,
            "name": metric.name,
            "step": None if metric.step is None else _count(metric.step),
            "value": Figure(f"{metric.value:.6g}"),
        }
        for metric in summary.metrics
    ]
    workers = [_worker(worker) for worker in summary.workers]
    tables = [
        _table(f"Workers{_cut(workers, summary.run.workers)}", workers),
        _table("Command", _commands(summary.workers)),
        _table(
            "Where the time goes, after warm-up", [_time_components(pace) for pace in summary.pace]
        ),
        _table("Throughput", [row for pace in summary.pace if (row := _throughput(pace))]),
        _table("Step time", latency),
        _table(f"Latest metrics{_cut(metrics, summary.metric_count)}", metrics),
        _table("Peak memory", [_curve(curve) for curve in summary.memory]),
        _table("Costliest ops by time, per traced step", list(map(_op, summary.ops_by_time))),
        _table("Costliest ops by memory, per traced step", list(map(_op, summary.ops_by_memory))),
        _table("Timed operations", operations),
        _table(f"Alerts{_cut(alerts, summary.alert_count)}", alerts),
        _table("Memory by source line", [_site(site) for site in summary.sites]),
        *[_stack(site) for site in summary.sites[:1] if site.is_blamed],
    ]
    return [table for table in tables if table.rows]


def comparison_tables(comparison: Comparison, top: int) -> list[Table]:
    """Those that have rows. `top` bounds the operations outside steps, as it did the rest."""
    calls = [c for c in comparison.section("operation") if c.detail == "per call"]
    hidden = set(calls[top:])
    return [
        _table(title, [_change(change, name, detail) for change in changes if change not in hidden])
        for section, (title, name, detail) in _CHANGES.items()
        if (changes := comparison.section(section))
    ]


def _worker(worker: Worker) -> _Row:
    return {
        "worker": worker.worker,
        "status": worker.status,
        "host": worker.host,
        "commit": worker.git_commit,
        "GPU": worker.gpu_model,
        "mean CPU use": _figure(worker.cpu_percent, "{:,.0f}%".format),
        "mean GPU use": _figure(worker.gpu_percent, "{:.0f}%".format),
    }


def _commands(workers: Sequence[Worker]) -> list[_Row]:
    return [
        {
            "workers": ", ".join(worker.worker for worker in workers if worker.command == command),
            "command": command,
        }
        for command in dict.fromkeys(worker.command for worker in workers if worker.command)
    ]


def _time_components(pace: Pace) -> _Row:
    paused = f"{format_ms(pace.pause_ms)} ({pace.pause_percent:.0f}%)"
    return {
        "phase": pace.phase,
        "time a step": _ms(pace.ms_per_step),
        "in the step": _ms(pace.in_step_ms),
        "of which waiting for ranks": _ms(pace.sync_wait_ms),
        "between steps": _ms(pace.between_ms),
        "idle": _ms(pace.idle_ms),
        "pauses": _count(pace.pauses) if pace.pauses else None,
        "in pauses": Figure(paused) if pace.pauses else None,
    }


def _throughput(pace: Pace) -> _Row | None:
    rates: _Row = {
        "steps, each worker": _figure(pace.steps_per_second, format_rate),
        "samples, all workers": _figure(pace.samples_per_second, format_rate),
        "tokens, all workers": _figure(pace.tokens_per_second, format_rate),
    }
    phase = pace.phase if pace.idle_ms is None else f"{pace.phase}, while busy"
    return {"phase": phase, **rates} if any(rates.values()) else None


def _curve(curve: MemoryCurve) -> _Row:
    known = [point for point in curve.curve_bytes if point is not None]
    return {
        "phase": curve.phase,
        "allocator": curve.allocator,
        "curve": sparkline(curve.curve_bytes),
        "lowest bar": _bytes(min(known, default=None)),
        "peak": _bytes(curve.peak_bytes),
        "limit": _bytes(curve.limit_bytes),
        "method": curve.method,
    }


def _site(site: MemorySite) -> _Row:
    return {
        "allocator": site.allocator,
        "line": name_line(site.file, site.line, site.code) if site.line else None,
        "kind": site.kind,
        "holder": ", ".join(filter(None, (site.holder, site.contents))) or None,
        "size": _bytes(site.bytes),
        "a step": _bytes(site.bytes_per_step),
    }


def _stack(site: MemorySite) -> Table:
    rows: list[_Row] = [
        {"line": f"{f['file']}:{f['line']}", "function": f["function"], "code": f["code"]}
        for f in site.stack or ()
    ]
    return _table("Its stack, outermost call first", rows)


def _op(cost: OpCost) -> _Row:
    return {
        "phase": cost.phase,
        "lane": cost.lane,
        "op": cost.node,
        "type": cost.op_type,
        "calls": Figure(f"{cost.calls_per_step:,.1f}".removesuffix(".0")),
        "time": _ms(cost.ms_per_step),
        "of lane": _figure(cost.lane_percent, "{:.1f}%".format),
        "allocated": _bytes(cost.bytes_per_step),
    }


def _change(change: Change, name: str, detail: str) -> _Row:
    unit = _UNITS[change.unit]
    return {
        "phase": change.phase,
        "lane": change.lane,
        name: change.name,
        detail: None if change.detail == change.name else change.detail,
        "A": _figure(change.a, unit),
        "B": _figure(change.b, unit),
        "change": Figure("+" * (change.change > 0) + unit(change.change)),
        "%": _figure(change.change_percent, "{:+,.1f}".format),
        "noise": _figure(change.noise, lambda noise: f"±{unit(noise)}"),
        "n": Figure(f"{change.count_a}/{change.count_b}"),
        "verdict": change.verdict.value,
    }


def _table(title: str, rows: Sequence[_Row]) -> Table:
    """A column with nothing known is left out, and any other unknown is a dash."""
    headings = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    cells = tuple(tuple(row[name] or "-" for name in headings) for row in rows)
    return Table(title, tuple(headings), cells)


def _cut(rows: Sequence[_Row], total: int) -> str:
    return f" ({len(rows):,} of {total:,})" if total > len(rows) else ""


def _figure(value: float | None, unit: Callable[[float], str]) -> Figure | None:
    return None if value is None else Figure(unit(value))


def _ms(value: float | None) -> Figure | None:
    return _figure(value, format_ms)


def _bytes(value: float | None) -> Figure | None:
    return _figure(value, format_bytes)


def _count(value: int) -> Figure:
    return Figure(f"{value:,}")


def _length(run: Run) -> Figure:
    return Figure(format_seconds((run.last_seen_at - run.started_at).total_seconds()))


def _time(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
