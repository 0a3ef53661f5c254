"""How long a run's steps take. Traced steps are slower, so they are never mixed with the rest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from stepwatch.reports.noise import BLOCKS, FEWEST_BLOCKS, Estimate
from stepwatch.reports.runs import Query, Run, fetch, side_by_side

MOST_SAMPLED_STEPS = 10_000
MOST_WARM_UP_STEPS = 20
_LATEST_STEPS = 200
# With fewer steps than this, a block's p95 is only its maximum.
_STEPS_PER_TAIL = 20

Counts = Mapping[str, Mapping[bool, int]]

_PERCENTILES = """
    SELECT phase, traced, count(*) AS steps, arg_min_null(duration_ms, started_at) AS first_ms,
           avg(duration_ms) AS mean_ms, quantile_disc(duration_ms, [0.5, 0.95, 0.99]) AS quantiles,
           max(duration_ms) AS max_ms
    FROM steps WHERE job = $job AND run = $run
    GROUP BY ALL ORDER BY phase DESC, traced"""

_SLOWEST_WORKERS = """
    SELECT phase, traced, arg_max(worker, p50_ms) AS worker, max(p50_ms) AS p50_ms
    FROM (SELECT phase, traced, worker, quantile_disc(duration_ms, 0.5) AS p50_ms
          FROM steps WHERE job = $job AND run = $run GROUP BY ALL)
    GROUP BY ALL HAVING count(p50_ms) > 1"""

_COUNTS = """
    SELECT phase, traced, count(*) AS steps
    FROM steps WHERE job = $job AND run = $run AND duration_ms IS NOT NULL GROUP BY ALL"""

# A long run is sampled by hash, which cannot fall into step with anything periodic.
_STEADY = """
    WITH steady AS MATERIALIZED (
        SELECT worker, step, step_id, started_at, duration_ms FROM steps
        WHERE job = $job AND run = $run AND phase = $phase AND traced = $traced
          AND duration_ms IS NOT NULL AND ($stride = 1 OR hash(step_id) % $stride::UBIGINT = 0)
        QUALIFY row_number() OVER (PARTITION BY worker ORDER BY started_at, step)
            > least(ceil(count(*) OVER (PARTITION BY worker) / 10),
                    count(*) OVER (PARTITION BY worker) - 1, $warm_up)
    ), blocked AS (
        SELECT *, ntile($blocks) OVER (ORDER BY started_at, step) AS block,
               ntile(greatest(1, least($blocks, (SELECT count(*) FROM steady) // $per_tail)))
                   OVER (ORDER BY started_at, step) AS tail_block
        FROM steady
    )
    SELECT block, tail_block, count(*) AS steps, avg(duration_ms) AS mean,
           quantile_disc(duration_ms, 0.5) AS p50, quantile_disc(duration_ms, 0.95) AS p95,
           arg_max([step_id, epoch_us(started_at)], started_at, $latest) AS latest
    FROM blocked GROUP BY GROUPING SETS ((), (block), (tail_block)) ORDER BY block, tail_block"""


@dataclass(frozen=True)
class Latency:
    """Over all workers and all steps, the first included."""

    phase: str
    traced: bool
    steps: int
    first_ms: float | None
    mean_ms: float | None
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    max_ms: float | None
    slowest_worker: str | None
    slowest_worker_p50_ms: float | None


@dataclass(frozen=True)
class SteadySteps:
    """The steps of one phase, traced or not, after each worker's warm-up."""

    run: Run
    phase: str
    # By name: p50, mean and p95.
    estimates: Mapping[str, Estimate]
    # The newest first: a step's id, and its start in microseconds since 1970.
    latest: tuple[tuple[int, int], ...]


def step_latency(query: Query, run: Run) -> tuple[Latency, ...]:
    kinds, rows = side_by_side(
        lambda: fetch(query, _PERCENTILES, **run.key),
        lambda: fetch(query, _SLOWEST_WORKERS, **run.key) if run.workers > 1 else [],
    )
    slowest = {(row["phase"], row["traced"]): (row["worker"], row["p50_ms"]) for row in rows}
    found = []
    for row in kinds:
        p50, p95, p99 = row.pop("quantiles") or (None, None, None)
        worker, worker_ms = slowest.get((row["phase"], row["traced"]), (None, None))
        row |= {"slowest_worker": worker, "slowest_worker_p50_ms": worker_ms}
        found.append(Latency(p50_ms=p50, p95_ms=p95, p99_ms=p99, **row))
    return tuple(found)


def count_steps(query: Query, run: Run) -> dict[str, dict[bool, int]]:
    """Timed steps, by phase and then by whether they were traced."""
    counts: dict[str, dict[bool, int]] = {}
    for row in fetch(query, _COUNTS, **run.key):
        counts.setdefault(row["phase"], {})[row["traced"]] = row["steps"]
    return counts


def shared_kind(a: Mapping[bool, int], b: Mapping[bool, int]) -> bool | None:
    """Whether to compare traced steps, given each run's counts; None if they share neither kind."""
    untraced, traced = (min(a.get(kind, 0), b.get(kind, 0)) for kind in (False, True))
    if not untraced and not traced:
        return None
    return untraced <= FEWEST_BLOCKS and traced > untraced


def steady_steps(query: Query, run: Run, phase: str, traced: bool, count: int) -> SteadySteps:
    """`count` is from `count_steps`, and is not 0."""
    *blocks, whole = fetch(
        query,
        _STEADY,
        **run.key,
        phase=phase,
        traced=traced,
        stride=math.ceil(count / MOST_SAMPLED_STEPS),
        warm_up=MOST_WARM_UP_STEPS,
        blocks=BLOCKS,
        per_tail=_STEPS_PER_TAIL,
        latest=_LATEST_STEPS,
    )
    estimates = {
        name: Estimate(whole[name], [row[name] for row in blocks if row[block]], whole["steps"])
        for name, block in (("p50", "block"), ("mean", "block"), ("p95", "tail_block"))
    }
    return SteadySteps(run, phase, estimates, tuple(map(tuple, whole["latest"])))
