"""A run's memory over time, and how its peaks differ from another's.

Every point is the highest peak of its steps on any worker, so thinning loses no spike.
"""

from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

from stepwatch.reports.latency import MOST_SORTED_ROWS, Counts, is_rolled_up, shared_kind
from stepwatch.reports.noise import BLOCKS, Change, Estimate, compare_estimates, peak_noise
from stepwatch.reports.runs import Query, Run, fetch, side_by_side

_SLOTS_PER_POINT = 20
# What the operating system and malloc give a process differs between launches of the same code.
_PROCESS_ALLOCATORS = ("host", "heap", "children")
_PROCESS_DRIFT = 0.02

_EXTENT = """
    SELECT count(*) AS readings, epoch_us(max(started_at)) - epoch_us(min(started_at)) AS span_us
    FROM step_memory WHERE job = $job AND run = $run"""

# Points hold equal numbers of steps, so a pause or a slow first step takes no room. Sorting a long
# run would be slow, so its steps are first gathered into slots of time.
_CURVES = """
    WITH slots AS (
        SELECT phase, allocator, epoch_us(started_at) // $slot_us AS slot, count(*) AS steps,
               max(peak_bytes) AS peak_bytes, max(limit_bytes) AS limit_bytes,
               min(started_at) AS first_at, arg_max(method, peak_bytes) AS method
        FROM step_memory
        WHERE job = $job AND run = $run
        GROUP BY ALL
    ), placed AS (
        SELECT *, ntile(greatest(1, least($points, total // $together)))
                      OVER (PARTITION BY phase, allocator ORDER BY slot) AS point
        FROM (SELECT *, count(*) OVER (PARTITION BY phase, allocator) AS total FROM slots)
    )
    SELECT phase, allocator, point, sum(steps)::BIGINT AS steps, max(peak_bytes) AS peak_bytes,
           arg_max(limit_bytes, slot) AS limit_bytes, min(first_at) AS first_at,
           arg_max(method, peak_bytes) AS method
    FROM placed GROUP BY ALL ORDER BY phase DESC, allocator, point"""

_BLOCK_PEAKS = """
    WITH slots AS (
        SELECT phase, allocator, epoch_us(started_at) // $slot_us AS slot,
               step_id IN (SELECT step_id FROM steps WHERE job = $job AND run = $run AND traced)
                   AS traced,
               count(*) AS steps, max(peak_bytes) AS peak_bytes,
               bool_and(method IS NOT DISTINCT FROM 'lower_bound') AS is_bound
        FROM step_memory WHERE job = $job AND run = $run AND peak_bytes IS NOT NULL GROUP BY ALL
    ), blocks AS (
        SELECT phase, allocator, traced, block, sum(steps) AS steps, max(peak_bytes) AS peak_bytes,
               bool_and(is_bound) AS is_bound
        FROM (SELECT *, ntile($points) OVER (PARTITION BY phase, allocator, traced ORDER BY slot)
                            AS block FROM slots)
        GROUP BY ALL
    )
    SELECT phase, allocator, traced, sum(steps)::BIGINT AS steps, bool_and(is_bound) AS is_bound,
           list(peak_bytes ORDER BY block) AS peaks
    FROM blocks GROUP BY ALL"""

# The same for a long run without traces, whose peaks its rollups already hold.
_ROLLED_UP_PEAKS = """
    SELECT phase, allocator, false AS traced, sum(steps)::BIGINT AS steps, false AS is_bound,
           list(peak_bytes ORDER BY block) AS peaks
    FROM (
        SELECT phase, allocator, block, sum(known_peaks) AS steps, max(max_peak_bytes) AS peak_bytes
        FROM (SELECT *, ntile($points) OVER (PARTITION BY phase, allocator ORDER BY window_end)
                            AS block
              FROM rollup_memory
              WHERE job = $job AND run = $run AND window_minutes = 1 AND known_peaks > 0)
        GROUP BY ALL
    ) GROUP BY ALL"""


@dataclass(frozen=True)
class MemoryCurve:
    phase: str
    allocator: str
    steps: int
    peak_bytes: int | None
    # How that peak was got.
    method: str | None
    limit_bytes: int | None
    curve_bytes: tuple[int | None, ...]
    # When the first step of each point started.
    curve_at: tuple[datetime, ...]


@dataclass(frozen=True)
class _Peak:
    estimate: Estimate
    is_bound: bool


def memory_curves(query: Query, run: Run, points: int = 40) -> tuple[MemoryCurve, ...]:
    """One for each phase and allocator, of at most `points` points."""
    slot_us = _slot_us(query, run, points)
    # A point of fewer steps than there are workers would draw their differences as a sawtooth.
    together = run.workers if slot_us == 1 else 1
    rows = fetch(query, _CURVES, **run.key, slot_us=slot_us, points=points, together=together)
    curves = []
    for (phase, allocator), group in groupby(rows, lambda row: (row["phase"], row["allocator"])):
        series = list(group)
        highest = max(series, key=lambda row: row["peak_bytes"] or 0)
        limits = [row["limit_bytes"] for row in series if row["limit_bytes"] is not None]
        curves.append(
            MemoryCurve(
                phase=phase,
                allocator=allocator,
                steps=sum(row["steps"] for row in series),
                peak_bytes=highest["peak_bytes"],
                method=highest["method"],
                limit_bytes=limits[-1] if limits else None,
                curve_bytes=tuple(row["peak_bytes"] for row in series),
                curve_at=tuple(row["first_at"] for row in series),
            )
        )
    return tuple(curves)


def compare_peaks(
    query: Query, a: Run, b: Run, counts_a: Counts, counts_b: Counts
) -> tuple[list[Change], list[str]]:
    """The changes, and notes on what could not be compared. Warm-up counts: it can run out too."""
    peaks_a, peaks_b = side_by_side(
        lambda: _peaks(query, a, counts_a), lambda: _peaks(query, b, counts_b)
    )
    changes, notes = [], []
    for key in sorted(peaks_a.keys() | peaks_b.keys(), key=lambda key: (key[0] != "train", key)):
        phase, allocator = key
        if allocator == "pool":
            # It has the neighbours' memory in it.
            continue
        sides = peaks_a.get(key, {}), peaks_b.get(key, {})
        if not all(sides):
            old, new = (
                max((p.estimate for p in side.values()), key=lambda e: e.value, default=None)
                for side in sides
            )
            changes.append(compare_estimates("memory", phase, allocator, old, new, None))
            continue
        traced = shared_kind(*({k: p.estimate.count for k, p in s.items()} for s in sides))
        if traced is None:
            notes.append(
                f"{phase}: {allocator} is not compared, as one run measured it only in traced "
                "steps and the other only in untraced ones."
            )
            continue
        before, after = (side[traced] for side in sides)
        if before.is_bound != after.is_bound:
            notes.append(f"{phase}: {allocator} is not compared, as one run has a lower bound.")
            continue
        drift = _PROCESS_DRIFT if allocator in _PROCESS_ALLOCATORS else 0.0
        old, new = before.estimate, after.estimate
        kind = ("traced" if traced else "untraced") + (", lower bound" if before.is_bound else "")
        noise = peak_noise(old, new, drift)
        changes.append(compare_estimates("memory", phase, allocator, old, new, noise, detail=kind))
    return changes, notes


def _peaks(query: Query, run: Run, counts: Counts) -> dict[tuple[str, str], dict[bool, _Peak]]:
    found: dict[tuple[str, str], dict[bool, _Peak]] = {}
    steps = sum(sum(kinds.values()) for kinds in counts.values())
    if is_rolled_up(run, steps) and not any(True in kinds for kinds in counts.values()):
        rows = fetch(query, _ROLLED_UP_PEAKS, **run.key, points=BLOCKS)
    else:
        slot_us = _slot_us(query, run, BLOCKS)
        rows = fetch(query, _BLOCK_PEAKS, **run.key, slot_us=slot_us, points=BLOCKS)
    for row in rows:
        peak = _Peak(Estimate(max(row["peaks"]), row["peaks"], row["steps"]), row["is_bound"])
        found.setdefault((row["phase"], row["allocator"]), {})[row["traced"]] = peak
    return found


def _slot_us(query: Query, run: Run, points: int) -> int:
    [extent] = fetch(query, _EXTENT, **run.key)
    if extent["readings"] <= MOST_SORTED_ROWS:
        return 1
    return int(extent["span_us"]) // max(points * _SLOTS_PER_POINT, 1000) + 1
