"""Which workers became slower or faster between two runs, apart from the rest.

One slow worker among many hardly moves a figure over all of them. In a synchronous job it moves
every worker's, so the time that a worker spends waiting for the others is taken out.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from statistics import median

from stepwatch.reports.latency import MOST_SORTED_ROWS, is_rolled_up
from stepwatch.reports.noise import (
    BLOCKS,
    FALSE_ALARM_RATE,
    Change,
    Estimate,
    compare_estimates,
    level_noise,
    t_quantile,
)
from stepwatch.reports.runs import Query, Run, fetch

# Each launch may put a worker on another machine, and machines differ by this share.
_SMALLEST_SHARE = 0.15
# The standard deviation of a normal distribution, over its median absolute deviation.
_DEVIATIONS_PER_MAD = 1.4826
# An estimate by that deviation is as good as the usual one from this share of the values.
_MAD_EFFICIENCY = 0.37
_LEAST_FREEDOM = 4
_MOST_STEPS = 2 * MOST_SORTED_ROWS

_STEPS = """
    SELECT worker, started_at, 1 AS steps, duration_ms, gap_ms, sync_wait_ms FROM steps
    WHERE job = $job AND run = $run AND phase = $phase AND traced = $traced
      AND duration_ms IS NOT NULL AND ($stride = 1 OR hash(step_id) % $stride::UBIGINT = 0)"""
_MINUTES = """
    SELECT worker, window_end AS started_at, steps, mean_ms AS duration_ms, mean_gap_ms AS gap_ms,
           mean_sync_wait_ms AS sync_wait_ms
    FROM rollup_latency
    WHERE job = $job AND run = $run AND phase = $phase AND window_minutes = 1
      AND mean_ms IS NOT NULL"""
# One row, so that no limit on rows cuts it.
_BLOCKS = """
    SELECT list(block) AS blocks FROM (
        SELECT worker, place, sum(steps)::BIGINT AS steps, avg(duration_ms) AS step_ms,
               avg(gap_ms) AS gap_ms, avg(sync_wait_ms) AS sync_wait_ms
        FROM (SELECT *, ntile($blocks) OVER (PARTITION BY worker ORDER BY started_at) AS place
              FROM ({times}))
        GROUP BY ALL) AS block"""


@dataclass(frozen=True)
class Block:
    """Means over consecutive steps of one worker."""

    steps: int
    step_ms: float
    gap_ms: float | None
    sync_wait_ms: float | None


WorkerBlocks = Mapping[str, list[Block]]


def read_worker_blocks(
    query: Query, run: Run, phase: str, traced: bool, count: int
) -> WorkerBlocks:
    """Each worker's, in the order of time. `count` is from `count_steps`."""
    if not traced and is_rolled_up(run, count) and (found := _read(query, run, phase, _MINUTES)):
        return found
    return _read(query, run, phase, _STEPS, traced=traced, stride=math.ceil(count / _MOST_STEPS))


def _read(query: Query, run: Run, phase: str, times: str, **params: int) -> WorkerBlocks:
    sql = _BLOCKS.format(times=times)
    [row] = fetch(query, sql, **run.key, **params, phase=phase, blocks=BLOCKS)
    found: dict[str, list[Block]] = {}
    for block in sorted(row["blocks"] or (), key=itemgetter("place")):
        times_ms = block["step_ms"], block["gap_ms"], block["sync_wait_ms"]
        found.setdefault(block["worker"], []).append(Block(block["steps"], *times_ms))
    return found


def compare_workers(
    a: WorkerBlocks, b: WorkerBlocks, phase: str, drift: float, top: int
) -> list[Change]:
    """The largest changes that are beyond noise, and that the other workers do not share."""
    if min(len(a), len(b)) < 2:
        return []
    sides = [[block for blocks in side.values() for block in blocks] for side in (a, b)]
    with_gaps = phase == "train" and all(any(x.gap_ms is not None for x in s) for s in sides)
    with_waits = all(any(x.sync_wait_ms is not None for x in s) for s in sides)
    before, after = (
        {worker: _estimate(blocks, with_gaps, with_waits) for worker, blocks in side.items()}
        for side in (a, b)
    )
    # Workers may be named after their machines. A new name is then held against A's slowest.
    slowest = max(before.values(), key=lambda estimate: estimate.value)
    pairs = {worker: (before.get(worker, slowest), new) for worker, new in after.items()}
    ratios = {
        worker: new.value / old.value for worker, (old, new) in pairs.items() if old.value > 0
    }
    if len(ratios) < 2:
        return []
    middle = median(ratios.values())
    changes = []
    for worker in sorted(ratios, key=lambda w: (-abs(ratios[w] - middle), w))[: max(top, 2)]:
        old, new = pairs[worker]
        if (noise := level_noise(old, new, drift, tests=len(ratios))) is None:
            continue
        others = [ratio for name, ratio in ratios.items() if name != worker]
        noise = max(noise, old.value * max(_SMALLEST_SHARE, _find_spread(others)))
        rise, excess = new.value - old.value, new.value - old.value * median(others)
        is_slower = min(rise, excess) > noise
        is_faster = max(rise, excess) < -noise and worker in before
        if is_slower or is_faster:
            detail = None if worker in before else "against A's slowest"
            changes.append(
                compare_estimates("worker", phase, worker, old, new, noise, detail=detail)
            )
    return changes[:top]


def _estimate(blocks: list[Block], with_gaps: bool, with_waits: bool) -> Estimate:
    """The middle block's, so that neither the warm-up nor a pause counts."""
    times = [
        block.step_ms + with_gaps * (block.gap_ms or 0) - with_waits * (block.sync_wait_ms or 0)
        for block in blocks
    ]
    return Estimate(median(times), times, sum(block.steps for block in blocks))


def _find_spread(ratios: list[float]) -> float:
    """How far from their middle chance would put one more worker like these."""
    middle = median(ratios)
    deviation = _DEVIATIONS_PER_MAD * median(abs(ratio - middle) for ratio in ratios)
    freedom = max(_MAD_EFFICIENCY * len(ratios), _LEAST_FREEDOM)
    return t_quantile(FALSE_ALARM_RATE / 2 / (len(ratios) + 1), freedom) * deviation
