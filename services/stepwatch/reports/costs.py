"""Where a run's time and memory go: its traced ops, and its timed operations."""

from dataclasses import dataclass
from enum import StrEnum

from stepwatch.reports.filters import WHOLE_RUN, Filters
from stepwatch.reports.runs import Query, Run, fetch

# A trace has thousands of rows, so only the latest ones are read.
MOST_TRACED_STEPS = 50

# The first traced step of a worker pays for warm-up, and is read only if it is alone.
_LATEST_TRACED = """
    WITH traced AS MATERIALIZED (
        SELECT phase, worker, step_id, started_at
        FROM steps WHERE {chosen} AND traced
    ), firsts AS (
        SELECT phase, worker, min(started_at) AS first_at FROM steps
        WHERE job = $job AND run = $run AND traced GROUP BY ALL
    )
    SELECT phase, arg_max([step_id, epoch_us(started_at)], started_at, $most) AS latest
    FROM (SELECT *, max(started_at) OVER (PARTITION BY phase, worker) AS last_at FROM traced)
    JOIN firsts USING (phase, worker)
    WHERE started_at > first_at OR first_at = last_at
    GROUP BY phase ORDER BY phase DESC"""

_OPS = """
    WITH chosen AS MATERIALIZED (
        SELECT step_id, lane, CASE WHEN $by_node THEN node END AS node, op_type, duration_ns,
               allocated_bytes
        FROM ops
        WHERE {chosen} AND step_id IN (SELECT unnest($ids::BIGINT[]))
          AND started_at BETWEEN make_timestamptz($since::BIGINT)
                             AND make_timestamptz($until::BIGINT)
    ), totals AS (
        SELECT lane, node, op_type, count(*) AS calls, sum(duration_ns) / 1e6 AS ms,
               sum(allocated_bytes) AS bytes
        FROM chosen GROUP BY ALL
    )
    SELECT lane, node, op_type, traced_steps, calls / traced_steps AS calls_per_step,
           ms / traced_steps AS ms_per_step,
           100 * ms / nullif(sum(ms) OVER (PARTITION BY lane), 0) AS lane_percent,
           bytes / traced_steps AS bytes_per_step,
           row_number() OVER (PARTITION BY lane ORDER BY ms DESC, node, op_type) AS time_rank,
           row_number() OVER (ORDER BY bytes DESC, node, op_type) AS memory_rank
    FROM totals, (SELECT count(DISTINCT step_id) AS traced_steps FROM chosen)
    QUALIFY time_rank <= $top OR memory_rank <= $top
    ORDER BY lane = 'copy', lane = 'host', time_rank"""

_OPERATIONS = """
    SELECT phase, operation, count(*) AS calls, sum(duration_ms) AS total_ms,
           avg(duration_ms) AS mean_ms, max(duration_ms) AS max_ms,
           max(memory_after) AS max_memory_bytes
    FROM operations WHERE {chosen}
    GROUP BY ALL ORDER BY total_ms DESC, operation LIMIT $top"""


class Grouping(StrEnum):
    NODE = "node"
    TYPE = "type"


@dataclass(frozen=True)
class OpCost:
    """Means over `traced_steps` steps. Lanes run at the same time, so never add them up."""

    phase: str
    lane: str
    # None when ops are grouped by type.
    node: str | None
    op_type: str | None
    traced_steps: int
    calls_per_step: float
    ms_per_step: float | None
    lane_percent: float | None
    bytes_per_step: float | None


@dataclass(frozen=True)
class OperationCost:
    """Times include those of nested operations."""

    phase: str | None
    operation: str
    calls: int
    total_ms: float
    mean_ms: float
    max_ms: float
    max_memory_bytes: int | None


def costliest_ops(
    query: Query,
    run: Run,
    top: int = 10,
    by: Grouping = Grouping.NODE,
    filters: Filters = WHOLE_RUN,
) -> tuple[tuple[OpCost, ...], tuple[OpCost, ...]]:
    """The top by time in each phase and lane, and the top by allocated bytes in each phase."""
    by_time: list[OpCost] = []
    by_memory: list[OpCost] = []
    latest, ops = (sql.format(chosen=filters.condition) for sql in (_LATEST_TRACED, _OPS))
    params = run.key | filters.params
    for traced in fetch(query, latest, **params, most=MOST_TRACED_STEPS):
        ids, starts = zip(*traced["latest"], strict=True)
        steps = {"ids": list(ids), "since": min(starts), "until": max(starts)}
        allocating = {}
        for row in fetch(query, ops, **params, **steps, by_node=by is Grouping.NODE, top=top):
            time_rank, memory_rank = row.pop("time_rank"), row.pop("memory_rank")
            cost = OpCost(traced["phase"], **row)
            if time_rank <= top:
                by_time.append(cost)
            if memory_rank <= top and cost.bytes_per_step:
                allocating[memory_rank] = cost
        by_memory += [allocating[rank] for rank in sorted(allocating)]
    return tuple(by_time), tuple(by_memory)


def costliest_operations(
    query: Query, run: Run, top: int = 10, filters: Filters = WHOLE_RUN
) -> tuple[OperationCost, ...]:
    sql = _OPERATIONS.format(chosen=filters.condition)
    rows = fetch(query, sql, **run.key, **filters.params, top=top)
    return tuple(OperationCost(**row) for row in rows)
