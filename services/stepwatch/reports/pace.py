"""A run's time a step, where that time goes, and its throughput.

A training step is counted with the gap before it. An inference step is counted alone, since the
time between a service's requests is idle.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwatch.reports.latency import MOST_WARM_UP_STEPS
from stepwatch.reports.noise import BLOCKS, Estimate
from stepwatch.reports.pauses import Pauses, Timings, gather_cycles, remove_pauses
from stepwatch.reports.runs import Query, Run, fetch

# The metrics that count what a step processed. The first is the finer measure of work.
AMOUNTS = ("tokens", "samples")

MOST_SINGLE_STEPS = 20_000
_MOST_SLOTS = 200
_PHASE_NAMES = ("train", "infer")

_Row = dict[str, Any]

_SPANS = """
    SELECT phase, count(*) AS steps, count(gap_ms) AS gaps, false AS is_rolled_up,
           epoch_us(min(started_at)) AS first_us, epoch_us(max(started_at)) AS last_us
    FROM steps WHERE job = $job AND run = $run AND phase = $phase GROUP BY phase, worker"""
_ROLLED_UP_SPANS = """
    SELECT phase, sum(steps) AS steps, sum(known_gaps) AS gaps, true AS is_rolled_up,
           epoch_us(min(window_end) - INTERVAL 1 MINUTE) AS first_us,
           epoch_us(max(window_end)) AS last_us
    FROM rollup_latency WHERE job = $job AND run = $run AND window_minutes = 1
    GROUP BY phase, worker"""
# Workers that replaced one another under new names did not all work at once.
_PHASES = """
    SELECT phase, sum(steps)::BIGINT AS steps, sum(gaps)::BIGINT AS gaps, count(*) AS workers,
           greatest(count(*) FILTER (middle_us BETWEEN first_us AND last_us), 1) AS at_once,
           max(last_us) - min(first_us) AS span_us, bool_or(is_rolled_up) AS is_rolled_up,
           EXISTS (FROM steps WHERE job = $job AND run = $run AND traced) AS has_traces
    FROM (SELECT *, quantile_disc((first_us + last_us) // 2, 0.5) OVER (PARTITION BY phase)
                        AS middle_us FROM ({spans}))
    GROUP BY phase"""

_TIMED = """
    FROM steps WHERE job = $job AND run = $run AND phase = $phase AND NOT traced
      AND duration_ms IS NOT NULL AND gap_ms IS NOT NULL"""
# The gap after a traced step holds the profiler's export.
_TIMED_AMONG_TRACES = f"""
    FROM ({_TIMED}) AS timed
    ANTI JOIN (FROM steps WHERE job = $job AND run = $run AND phase = $phase AND traced) AS traced
        ON timed.worker = traced.worker AND timed.step = traced.step + 1"""

_SINGLE_STEPS = """
    SELECT dense_rank() OVER (ORDER BY worker) AS worker, epoch_us(started_at) AS at_micros,
           1 AS steps, duration_ms AS step_ms, gap_ms, sync_wait_ms
    FROM ({timed})"""
# A long run's steps are gathered by when they ran, and by how long they took to a factor of two.
# Both are packed into one integer, by which DuckDB groups in two thirds of the time.
_GATHERED_STEPS = """
    SELECT 0 AS worker, (cell >> 6) << $slot_bits AS at_micros, count(*) AS steps,
           avg(duration_ms) AS step_ms, avg(gap_ms) AS gap_ms, avg(sync_wait_ms) AS sync_wait_ms
    FROM (SELECT *, (epoch_us(started_at) >> $slot_bits) * 64
                    + floor(log2((duration_ms + gap_ms) * 1000 + 1))::INTEGER AS cell
          FROM ({timed}))
    GROUP BY cell"""
# One row, so that no limit on rows cuts it.
_ENTRIES = "SELECT list(entry) AS entries FROM ({entries}) AS entry"

# A count is of the step in which it was logged, so it need not be logged in every step.
_AMOUNTS = """
    SELECT name, sum(value) / count(DISTINCT (worker, step_id)) AS per_step,
           count(DISTINCT worker) AS workers
    FROM metrics
    WHERE job = $job AND run = $run AND phase = $phase AND name IN ('tokens', 'samples')
      AND isfinite(value) AND step IS NOT NULL
    GROUP BY name"""
_ROLLED_UP_AMOUNTS = """
    SELECT name, weighted_avg(per_second / steps_per_second, steps) AS per_step,
           count(DISTINCT worker) AS workers
    FROM (FROM rollup_metrics
          WHERE job = $job AND run = $run AND phase = $phase AND per_second IS NOT NULL)
    JOIN (FROM rollup_latency
          WHERE job = $job AND run = $run AND phase = $phase AND window_minutes = 1)
        USING (worker, window_end)
    GROUP BY name"""


@dataclass(frozen=True)
class Pace:
    """Means over one phase's untraced steps, after warm-up and without pauses."""

    phase: str
    steps: int
    # `in_step_ms` plus `between_ms`.
    ms_per_step: float
    in_step_ms: float
    # The part of `in_step_ms` that was spent waiting for other ranks.
    sync_wait_ms: float | None
    # Training has the first of these, and inference the second.
    between_ms: float | None
    idle_ms: float | None
    # The count and the time are those of the average worker. The share is of its whole time.
    pauses: int
    pause_ms: float
    pause_percent: float
    # Of one worker. It is None for inference, where requests set the rate.
    steps_per_second: float | None
    # Of all workers together, while they are not idle.
    samples_per_second: float | None
    tokens_per_second: float | None


@dataclass(frozen=True)
class PaceEstimates:
    """A pace, and what is needed to compare it with another."""

    pace: Pace
    # By the name of the field in `Pace`.
    times: Mapping[str, Estimate]
    # These two are by the names in `AMOUNTS`: for a step of one worker, and for a second of all.
    amounts: Mapping[str, float]
    rates: Mapping[str, Estimate]
    pauses: Pauses


def estimate_paces(
    query: Query, run: Run, phases: Collection[str] = _PHASE_NAMES
) -> dict[str, PaceEstimates]:
    """By phase, for those of `phases` whose gaps are known."""
    found = {}
    for phase in _read_phases(query, run, phases):
        # Where most steps have no gap, they overlap, and their lengths do not give their rate.
        if 2 * phase["gaps"] >= phase["steps"] and (timings := _read_timings(query, run, phase)):
            found[phase["phase"]] = _estimate(timings, phase, _read_amounts(query, run, phase))
    return found


def _read_phases(query: Query, run: Run, phases: Collection[str]) -> list[_Row]:
    """A long phase is counted from its rollups, which is quicker and a little behind."""
    rolled_up = fetch(query, _PHASES.format(spans=_ROLLED_UP_SPANS), **run.key)
    long = {row["phase"]: [row] for row in rolled_up if row["steps"] > MOST_SINGLE_STEPS}
    return [
        row
        for name in _PHASE_NAMES
        if name in phases
        for row in long.get(name)
        or fetch(query, _PHASES.format(spans=_SPANS), **run.key, phase=name)
    ]


def _read_timings(query: Query, run: Run, phase: _Row) -> Timings | None:
    params: dict[str, Any] = {**run.key, "phase": phase["phase"]}
    entries, warm_up = _SINGLE_STEPS, MOST_WARM_UP_STEPS
    if phase["steps"] > MOST_SINGLE_STEPS:
        entries, warm_up = _GATHERED_STEPS, MOST_WARM_UP_STEPS * phase["workers"]
        params["slot_bits"] = (phase["span_us"] // _MOST_SLOTS).bit_length()
    entries = entries.format(timed=_TIMED_AMONG_TRACES if phase["has_traces"] else _TIMED)
    rows = query(_ENTRIES.format(entries=entries), params)["entries"].combine_chunks().flatten()
    if not len(rows):
        return None
    columns = [rows.field(field.name).to_numpy(zero_copy_only=False) for field in fields(Timings)]
    order = np.lexsort((columns[1], columns[0]))
    timings = Timings(*(column[order].astype(np.float64) for column in columns))
    is_warm = np.ones(len(order), bool)
    for own in timings.split_by_worker():
        steps, at_micros = timings.steps[own], timings.at_micros[own]
        last = np.searchsorted(np.cumsum(steps), min(steps.sum() / 10, warm_up))
        if at_micros[last] < at_micros[-1]:
            is_warm[own] = at_micros > at_micros[last]
    return timings.where(is_warm)


def _read_amounts(query: Query, run: Run, phase: _Row) -> list[_Row]:
    sql = _ROLLED_UP_AMOUNTS if phase["is_rolled_up"] else _AMOUNTS
    rows = fetch(query, sql, **run.key, phase=phase["phase"])
    return [row for row in rows if 0 < row["per_step"] < np.inf]


def _estimate(timings: Timings, phase: _Row, amounts: list[_Row]) -> PaceEstimates:
    workers, trains = phase["workers"], phase["phase"] == "train"
    total_ms = float(timings.whole_ms @ timings.steps)
    steady, pauses = timings, Pauses(0, 0.0, np.inf, False)
    if trains:
        steady, pauses = remove_pauses(timings, workers)
        steady = gather_cycles(steady)
    components = {
        "ms_per_step": steady.whole_ms if trains else steady.step_ms,
        "in_step_ms": steady.step_ms,
        "between_ms" if trains else "idle_ms": steady.gap_ms,
    }
    if not np.isnan(steady.sync_wait_ms).all():
        components["sync_wait_ms"] = np.nan_to_num(steady.sync_wait_ms)
    times = _estimate_means(steady, components)
    whole = times["ms_per_step"]
    rates = {
        row["name"]: _per_second(row["per_step"] * min(row["workers"], phase["at_once"]), whole)
        for row in amounts
        if min(whole.blocks) > 0
    }
    values = {name: estimate.value for name, estimate in (times | rates).items()}
    pace = Pace(
        phase=phase["phase"],
        steps=whole.count,
        ms_per_step=whole.value,
        in_step_ms=values["in_step_ms"],
        sync_wait_ms=values.get("sync_wait_ms"),
        between_ms=values.get("between_ms"),
        idle_ms=values.get("idle_ms"),
        pauses=-(-pauses.count // workers),
        pause_ms=pauses.total_ms / workers,
        pause_percent=100 * pauses.total_ms / total_ms if pauses.count else 0.0,
        steps_per_second=1000 / whole.value if trains and whole.value else None,
        samples_per_second=values.get("samples"),
        tokens_per_second=values.get("tokens"),
    )
    per_step = {row["name"]: row["per_step"] for row in amounts}
    return PaceEstimates(pace, times, per_step, rates, pauses)


def _estimate_means(
    timings: Timings, components: Mapping[str, NDArray[np.float64]]
) -> dict[str, Estimate]:
    """Entries that share a time, as those of one cycle do, stay in one block."""
    _, moments = np.unique(timings.at_micros, return_inverse=True)
    steps = np.bincount(moments, timings.steps)
    shares = (np.cumsum(steps) - steps) / steps.sum()
    blocks = np.unique((shares * BLOCKS).astype(int), return_inverse=True)[1][moments]
    sizes = np.bincount(blocks, timings.steps)
    return {
        name: Estimate(
            timings.mean(values),
            (np.bincount(blocks, values * timings.steps) / sizes).tolist(),
            int(sizes.sum()),
        )
        for name, values in components.items()
    }


def _per_second(amount: float, ms: Estimate) -> Estimate:
    return Estimate(1000 * amount / ms.value, [1000 * amount / b for b in ms.blocks], ms.count)
