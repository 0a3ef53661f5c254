"""The figures beside each run on the fleet's page: its pace, its memory and its firing alerts."""

from dataclasses import dataclass
from typing import Any

_WINDOW_SECONDS = 300
# A step is reported when it ends, and then takes a moment to arrive.
_ALLOWED_STEPS, _ALLOWED_SECONDS = 2, 15

_OF_RUNS = """
    SEMI JOIN (SELECT unnest($jobs::VARCHAR[]) AS job, unnest($runs::VARCHAR[]) AS run)
        USING (job, run)"""
# As in the rule `stalled`, a server goes by its own clock, up to the time that ingest has reached.
# Of operations, and of what a command stored, there are only the worker's own times.
_PACES = f"""
    WITH live AS (
        SELECT job, run, max(last_seen_at) AS last_seen_at,
               median(if(heard_at IS NULL, epoch(heartbeat_at) - epoch(last_step_at),
                         epoch((SELECT max(caught_up_at) FROM internal.progress))
                         - epoch(stepped_at))) FILTER (last_step_at IS NOT NULL) AS quiet_seconds
        FROM internal.workers {_OF_RUNS} WHERE status = 'running' GROUP BY ALL
    )
    SELECT job, run, operation, coalesce(steps_per_second, calls_per_second) AS per_second, p95_ms,
           if(operation IS NULL, quiet_seconds, epoch(last_seen_at) - epoch(last_ended_at))
               AS quiet_seconds
    FROM (FROM internal.run_paces UNION ALL BY NAME FROM internal.operation_paces) {_OF_RUNS}
    LEFT JOIN live USING (job, run)
    QUALIFY row_number() OVER (PARTITION BY job, run ORDER BY phase DESC NULLS LAST) = 1"""
_CURVES = f"SELECT job, run, allocator, points FROM internal.run_curves {_OF_RUNS}"
_FIRING = f"""
    SELECT job, run, rule, list(DISTINCT worker) AS workers FROM alerts {_OF_RUNS}
    WHERE state = 'firing' GROUP BY ALL ORDER BY rule"""
# Each takes the lists `$jobs` and `$runs`, which name the runs pair by pair.
FIGURES = {"paces": _PACES, "curves": _CURVES, "firing": _FIRING}


@dataclass(frozen=True)
class RecentPace:
    """Over the last five minutes, or a run's last five if it has ended."""

    operation: str | None
    """What is counted, in a run that takes no steps."""
    per_second: float | None
    p95_ms: float | None


def read_recent_paces(rows: list[dict[str, Any]]) -> dict[tuple[str, str], RecentPace]:
    """By job and run. Training counts before inference, and both before operations."""
    return {
        (row["job"], row["run"]): _bring_up_to_date(
            RecentPace(row["operation"], row["per_second"], row["p95_ms"]), row["quiet_seconds"]
        )
        for row in rows
    }


def _bring_up_to_date(pace: RecentPace, quiet_seconds: float | None) -> RecentPace:
    """A summary ends at the last step. The time since then is part of the last five minutes too."""
    if quiet_seconds is None:
        return pace
    step_seconds = 1 / pace.per_second if pace.per_second else 0
    overdue_seconds = quiet_seconds - _ALLOWED_STEPS * step_seconds - _ALLOWED_SECONDS
    if overdue_seconds >= _WINDOW_SECONDS:
        return RecentPace(pace.operation, 0, None)
    if overdue_seconds <= 0 or pace.per_second is None:
        return pace
    busy_share = 1 - overdue_seconds / _WINDOW_SECONDS
    return RecentPace(pace.operation, pace.per_second * busy_share, pace.p95_ms)
