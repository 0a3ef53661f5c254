"""Where a run's workers ran and what they were started with, and the numbers they last logged."""

from dataclasses import dataclass

from stepwatch.reports.filters import WHOLE_RUN, Filters
from stepwatch.reports.runs import Query, Run, fetch

_WORKERS = """
    WITH busy AS (
        SELECT worker, avg(percent) FILTER (device = 'cpu') AS cpu_percent,
               avg(percent) FILTER (device <> 'cpu') AS gpu_percent
        FROM utilization WHERE {chosen} GROUP BY worker
    )
    SELECT worker, status, host, command, git_commit, gpu_model, cpu_percent, gpu_percent
    FROM (FROM workers WHERE job = $job AND run = $run AND $worker IN ('', worker))
    LEFT JOIN busy USING (worker)
    WHERE coalesce(host, command, git_commit, gpu_model) IS NOT NULL
    ORDER BY status IN ('failed', 'lost') DESC, length(worker), worker
    LIMIT $top"""

# A name may be logged for each micro-batch and by each worker. One NaN among them makes the mean.
_LATEST = """
    WITH ends AS (
        SELECT phase, name, worker, max(started_at) AS started_at,
               arg_max_null(step, started_at) AS step
        FROM metrics WHERE job = $job AND run = $run AND name NOT IN ('samples', 'tokens')
        GROUP BY ALL
    ), latest AS (
        FROM ends QUALIFY step IS NOT DISTINCT FROM
            arg_max_null(step, started_at) OVER (PARTITION BY phase, name)
    )
    SELECT phase, name, latest.step, avg(value) AS value, count(*) OVER () AS total
    FROM latest JOIN (FROM metrics WHERE job = $job AND run = $run)
        USING (phase, name, worker, started_at)
    GROUP BY phase, name, latest.step ORDER BY name <> 'loss', phase DESC, name LIMIT $top"""


@dataclass(frozen=True)
class Worker:
    worker: str
    status: str | None
    host: str | None
    command: str | None
    git_commit: str | None
    gpu_model: str | None
    # Means over the chosen time. For the CPU, 100 is one core.
    cpu_percent: float | None
    gpu_percent: float | None


@dataclass(frozen=True)
class Metric:
    """The mean of what was logged under a name in the latest step that has it."""

    phase: str
    name: str
    step: int | None
    value: float


def describe_workers(
    query: Query, run: Run, top: int, filters: Filters = WHOLE_RUN
) -> tuple[Worker, ...]:
    """Those that reported any of this: those that died, then the rest.

    Utilization belongs to no phase and no step, so those two filters do not apply.
    """
    used = Filters(micros=filters.micros)
    sql = _WORKERS.format(chosen=used.condition)
    rows = fetch(query, sql, **run.key, **used.params, worker=filters.worker, top=top)
    return tuple(Worker(**row) for row in rows)


def latest_metrics(query: Query, run: Run, top: int) -> tuple[tuple[Metric, ...], int]:
    """The loss and then the others by name, and how many there are in all."""
    rows = fetch(query, _LATEST, **run.key, top=top)
    total = max((row.pop("total") for row in rows), default=0)
    return tuple(Metric(**row) for row in rows), total
