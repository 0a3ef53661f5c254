"""Which ops and timed operations account for a difference between two runs.

A cost per step is its median over the steps in which it ran, times the share of steps in which it
ran. One preempted step does not move that, and work that runs more often does.
"""

from collections.abc import Sequence
from statistics import median
from typing import Any

from stepwatch.reports.costs import MOST_TRACED_STEPS, Grouping
from stepwatch.reports.latency import SteadySteps
from stepwatch.reports.noise import Change, Estimate, Verdict, compare_estimates, level_noise
from stepwatch.reports.runs import Query, Run, fetch

_CANDIDATES = 100
_LATEST_CALLS = 1000
# An op of microseconds can take ten times as long in another launch, and accounts for nothing.
_SMALLEST_SHARE_OF_LANE = 0.01

_OPS_OF = """
    SELECT '{side}' AS side, step_id, started_at, lane, op_type, duration_ns, allocated_bytes,
           coalesce(CASE WHEN $by_node THEN node END, op_type, node, 'unnamed') AS name
    FROM ops
    WHERE job = $job_{side} AND run = $run_{side}
      AND step_id IN (SELECT unnest($ids_{side}::BIGINT[]))
      AND started_at BETWEEN make_timestamptz($since_{side}::BIGINT)
                         AND make_timestamptz($until_{side}::BIGINT)"""

# Bytes are ranked as a lane of their own, whose name is NULL.
_OP_COSTS = f"""
    WITH work AS MATERIALIZED ({_OPS_OF.format(side="a")} UNION ALL {_OPS_OF.format(side="b")})
    SELECT side, step_id, started_at, lane, name, op_type AS detail, sum(duration_ns) / 1e6 AS cost
    FROM work WHERE duration_ns IS NOT NULL GROUP BY ALL
    UNION ALL
    SELECT side, step_id, started_at, NULL, name, op_type, sum(allocated_bytes)::DOUBLE
    FROM work WHERE allocated_bytes IS NOT NULL GROUP BY ALL"""

# Step numbers repeat after a restore, so an operation must also start within its step.
_OPERATIONS_OF = """
    SELECT '{side}' AS side, s.step_id, s.started_at, NULL::VARCHAR AS lane, o.operation AS name,
           'per step' AS detail, sum(o.duration_ms) AS cost
    FROM (FROM steps
          WHERE job = $job_{side} AND run = $run_{side}
            AND started_at >= make_timestamptz($since_{side}::BIGINT)
            AND started_at <= make_timestamptz($until_{side}::BIGINT)
            AND step_id IN (SELECT unnest($ids_{side}::BIGINT[]))) s
    JOIN (FROM operations
          WHERE job = $job_{side} AND run = $run_{side}
            AND started_at >= make_timestamptz($since_{side}::BIGINT)) o USING (worker, step)
    WHERE o.phase = s.phase
      AND epoch_us(o.started_at) - epoch_us(s.started_at) BETWEEN 0 AND s.duration_ms * 1000 + 1
    GROUP BY ALL"""

_OPERATION_COSTS = f"{_OPERATIONS_OF.format(side='a')} UNION ALL {_OPERATIONS_OF.format(side='b')}"

# A lane that only one run recorded says nothing about the other, so it is left out.
_LARGEST_CHANGES = """
    WITH costs AS MATERIALIZED ({costs}), seen AS (
        SELECT count(DISTINCT step_id) FILTER (side = 'a') AS steps_a,
               count(DISTINCT step_id) FILTER (side = 'b') AS steps_b
        FROM costs
    ), paired AS (
        SELECT lane, name, detail,
               list((started_at, cost)) FILTER (side = 'a') AS timed_a,
               list((started_at, cost)) FILTER (side = 'b') AS timed_b,
               median(cost) FILTER (side = 'a') * count(*) FILTER (side = 'a') AS total_a,
               median(cost) FILTER (side = 'b') * count(*) FILTER (side = 'b') AS total_b
        FROM costs GROUP BY ALL
    ), ranked AS (
        SELECT *, count(*) OVER (PARTITION BY lane) AS tests,
               sum(total_a / steps_a) OVER (PARTITION BY lane) AS lane_total
        FROM paired, seen
        QUALIFY count(total_a) OVER (PARTITION BY lane) > 0
            AND count(total_b) OVER (PARTITION BY lane) > 0
            AND row_number() OVER (
                PARTITION BY lane
                ORDER BY abs(coalesce(total_b / steps_b, 0) - coalesce(total_a / steps_a, 0)) DESC,
                         name, detail) <= $most
    )
    SELECT lane, name, detail, tests, lane_total, steps_a, steps_b,
           [pair[2] FOR pair IN list_sort(timed_a)] AS a,
           [pair[2] FOR pair IN list_sort(timed_b)] AS b
    FROM ranked"""

_OPERATING = """
    SELECT worker FROM internal.workers
    WHERE has_operations AND (job = $job_a AND run = $run_a OR job = $job_b AND run = $run_b)
    LIMIT 1"""

_CALLS = """
    SELECT phase, operation, arg_max(duration_ms, started_at, $latest) AS latest
    FROM operations WHERE job = $job AND run = $run AND step IS NULL
    GROUP BY ALL ORDER BY sum(duration_ms) DESC, operation LIMIT $most"""


def has_operations(query: Query, a: Run, b: Run) -> bool:
    """Whether either has any. It is quicker to ask than to compare none."""
    return bool(fetch(query, _OPERATING, job_a=a.job, run_a=a.run, job_b=b.job, run_b=b.run))


def compare_ops(
    query: Query, a: SteadySteps, b: SteadySteps, drift: float, top: int, by: Grouping
) -> list[Change]:
    """Of traced steps: the `top` changes that are not known to be noise, by lane and in bytes."""
    rows = fetch(
        query,
        _LARGEST_CHANGES.format(costs=_OP_COSTS),
        **_steps(a, b, MOST_TRACED_STEPS),
        by_node=by is Grouping.NODE,
        most=max(top, _CANDIDATES),
    )
    changes: list[Change] = []
    # Whatever unsettles whole steps, such as a neighbour's load, can slow any op on the host.
    step = a.estimates["p50"]
    step_noise = level_noise(step, b.estimates["p50"], drift)
    host_drift = step_noise / step.value if step_noise and step.value else drift
    for lane, allowed in (("kernel", drift), ("host", host_drift), ("copy", drift), (None, 0.0)):
        section = "op_time" if lane else "op_memory"
        compared = [
            _compare_row(section, a.phase, row, allowed) for row in rows if row["lane"] == lane
        ]
        changes += _largest([c for c in compared if c.change and not _is_noise(c)], top)
    return changes


def compare_step_operations(
    query: Query, a: SteadySteps, b: SteadySteps, drift: float, top: int
) -> list[Change]:
    """The operations that ran inside these steps."""
    sql = _LARGEST_CHANGES.format(costs=_OPERATION_COSTS)
    rows = fetch(query, sql, **_steps(a, b, None), most=max(top, _CANDIDATES))
    return _largest([_compare_row("operation", a.phase, row, drift) for row in rows], top)


def compare_calls(query: Query, a: Run, b: Run, drift: float) -> list[Change]:
    """The operations that ran outside any step, by the median of their latest calls."""
    before, after = (
        {
            (row["phase"], row["operation"]): Estimate.median_of(row["latest"][::-1])
            for row in fetch(query, _CALLS, **run.key, latest=_LATEST_CALLS, most=_CANDIDATES)
        }
        for run in (a, b)
    )
    changes = []
    keys = list(before | after)
    for key in keys:
        old, new = before.get(key), after.get(key)
        # A full list may only have cut it off.
        if (old or len(before) < _CANDIDATES) and (new or len(after) < _CANDIDATES):
            noise = level_noise(old, new, drift, tests=len(keys))
            changes.append(compare_estimates("operation", *key, old, new, noise, detail="per call"))
    return _largest(changes, len(changes))


def _steps(a: SteadySteps, b: SteadySteps, most: int | None) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for side, steps in (("a", a), ("b", b)):
        ids, starts = zip(*steps.latest[:most], strict=True)
        values = {**steps.run.key, "ids": list(ids), "since": min(starts), "until": max(starts)}
        params |= {f"{name}_{side}": value for name, value in values.items()}
    return params


def _compare_row(section: str, phase: str, row: dict[str, Any], drift: float) -> Change:
    sides = [(row[side] or [], row[f"steps_{side}"]) for side in "ab"]
    old, new = (
        Estimate.median_of(costs, len(costs) / steps) if costs else None for costs, steps in sides
    )
    noise = level_noise(old, new, drift, tests=row["tests"])
    if noise is not None:
        # Work that skips steps falls into one step more or fewer by chance.
        noise += max(median(costs) / steps * (len(costs) < steps) for costs, steps in sides)
        if section == "op_time":
            noise = max(noise, _SMALLEST_SHARE_OF_LANE * row["lane_total"])
    return compare_estimates(
        section, phase, row["name"], old, new, noise, detail=row["detail"], lane=row["lane"]
    )


def _is_noise(change: Change) -> bool:
    return change.verdict is Verdict.WITHIN_NOISE


def _largest(changes: Sequence[Change], top: int) -> list[Change]:
    return sorted(changes, key=lambda c: (_is_noise(c), -abs(c.change), c.name))[:top]
