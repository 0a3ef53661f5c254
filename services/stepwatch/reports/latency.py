"""How long a run's steps take. Traced steps are slower, so they are never mixed with the rest."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import numpy as np
from numpy.typing import NDArray

from stepwatch.errors import BadInputError
from stepwatch.reports.noise import BLOCKS, FEWEST_BLOCKS, Estimate
from stepwatch.reports.runs import Query, Run, fetch, side_by_side

MOST_SAMPLED_STEPS = 10_000
MOST_SORTED_ROWS = 20_000
MOST_WARM_UP_STEPS = 20
_LONG = timedelta(minutes=2 * BLOCKS)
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

# The minutes whose rollups are up to date: those before the first that has changed since.
_ROLLED_UP_COUNTS = """
    SELECT phase, sum(steps)::BIGINT AS steps, epoch_us(max(window_end)) AS until_us
    FROM rollup_latency
    WHERE job = $job AND run = $run AND window_minutes = 1
      AND window_end < (SELECT coalesce(min(window_end), 'infinity') FROM internal.stale_minutes
                        WHERE job = $job AND run = $run AND has_steps)
    GROUP BY phase"""
# What to add to those counts, which take every step for timed and untraced. Each scan can skip
# nearly all of the table, as one with OR could not.
_CORRECTIONS = """
    WITH own AS NOT MATERIALIZED (
        SELECT phase, traced, duration_ms, started_at FROM steps WHERE job = $job AND run = $run
    )
    SELECT phase, traced, count(duration_ms) AS timed, 0 AS miscounted FROM own
    WHERE started_at >= make_timestamptz($until_us::BIGINT) GROUP BY phase, traced
    UNION ALL
    SELECT phase, true, count(duration_ms), count(*) FROM own
    WHERE started_at < make_timestamptz($until_us::BIGINT) AND traced GROUP BY phase
    UNION ALL
    SELECT phase, false, 0, count(*) FROM own
    WHERE started_at < make_timestamptz($until_us::BIGINT) AND NOT traced AND duration_ms IS NULL
    GROUP BY phase"""

# A long run is sampled by hash, which cannot fall into step with anything periodic. The result is
# one row, so that no limit on rows cuts it.
_SAMPLE = """
    SELECT list(sampled) AS steps FROM (
        SELECT worker, step, step_id, epoch_us(started_at) AS at_micros, duration_ms FROM steps
        WHERE job = $job AND run = $run AND phase = $phase AND traced = $traced
          AND duration_ms IS NOT NULL AND hash(step_id) <= $top_hash::UBIGINT
    ) AS sampled"""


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


def is_rolled_up(run: Run, steps: int) -> bool:
    """Whether it has too many steps to sort quickly, and enough minutes to go by those instead."""
    return steps > MOST_SORTED_ROWS and run.last_seen_at - run.started_at > _LONG


def count_steps(query: Query, run: Run) -> dict[str, dict[bool, int]]:
    """Timed steps, by phase and then by whether they were traced. It is exact for long runs too."""
    is_long = run.last_seen_at - run.started_at > _LONG
    rolled_up = fetch(query, _ROLLED_UP_COUNTS, **run.key) if is_long else []
    totals = Counter({(row["phase"], False): row["steps"] for row in rolled_up})
    if totals.total() > MOST_SORTED_ROWS:
        until_us = max(row["until_us"] for row in rolled_up)
        for row in fetch(query, _CORRECTIONS, **run.key, until_us=until_us):
            totals[row["phase"], row["traced"]] += row["timed"]
            totals[row["phase"], False] -= row["miscounted"]
    else:
        rows = fetch(query, _COUNTS, **run.key)
        totals = Counter({(row["phase"], row["traced"]): row["steps"] for row in rows})
    counts: dict[str, dict[bool, int]] = {}
    for (phase, traced), steps in (+totals).items():
        counts.setdefault(phase, {})[traced] = steps
    return counts


def shared_kind(a: Mapping[bool, int], b: Mapping[bool, int]) -> bool | None:
    """Whether to compare traced steps, given each run's counts; None if they share neither kind."""
    untraced, traced = (min(a.get(kind, 0), b.get(kind, 0)) for kind in (False, True))
    if not untraced and not traced:
        return None
    return untraced <= FEWEST_BLOCKS and traced > untraced


def steady_steps(query: Query, run: Run, phase: str, traced: bool, count: int) -> SteadySteps:
    """`count` is from `count_steps`, and is not 0."""
    top_hash = (2**64 - 1) // math.ceil(count / MOST_SAMPLED_STEPS)
    found = query(_SAMPLE, {**run.key, "phase": phase, "traced": traced, "top_hash": top_hash})
    rows = found["steps"].combine_chunks().flatten()
    if not len(rows):
        raise BadInputError(f"the steps of {run.name!r} were deleted while they were being read")
    numbers, ids, starts, durations = (
        rows.field(name).to_numpy(zero_copy_only=False)
        for name in ("step", "step_id", "at_micros", "duration_ms")
    )
    order = np.lexsort((ids, numbers, starts))
    order = order[_mark_warm(rows.field("worker").dictionary_encode().indices.to_numpy()[order])]
    times, tail_blocks = durations[order], min(BLOCKS, len(order) // _STEPS_PER_TAIL)
    estimates = {
        "p50": _estimate(times, partial(_percentile, 0.5), BLOCKS),
        "mean": _estimate(times, np.mean, BLOCKS),
        "p95": _estimate(times, partial(_percentile, 0.95), max(tail_blocks, 1)),
    }
    latest = order[::-1][:_LATEST_STEPS]
    pairs = zip(ids[latest].tolist(), starts[latest].tolist(), strict=True)
    return SteadySteps(run, phase, estimates, tuple(pairs))


def _mark_warm(workers: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Given each step's worker in the order of time. Every worker keeps at least one step."""
    is_warm = np.ones(len(workers), bool)
    ends = np.cumsum(np.bincount(workers))
    for own in np.split(np.argsort(workers, kind="stable"), ends[:-1]):
        is_warm[own[: min(math.ceil(len(own) / 10), len(own) - 1, MOST_WARM_UP_STEPS)]] = False
    return is_warm


def _estimate(
    times: NDArray[np.float64], figure: Callable[[NDArray[np.float64]], float], blocks: int
) -> Estimate:
    parts = np.array_split(times, min(blocks, len(times)))
    return Estimate(float(figure(times)), [float(figure(part)) for part in parts], len(times))


def _percentile(share: float, times: NDArray[np.float64]) -> float:
    """One of the times, as SQL's `quantile_disc` gives."""
    return float(np.quantile(times, share, method="inverted_cdf"))
