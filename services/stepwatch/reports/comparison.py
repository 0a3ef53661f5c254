"""What changed between a baseline run, A, and another, B."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from stepwatch.reports.causes import (
    compare_calls,
    compare_ops,
    compare_step_operations,
    has_operations,
)
from stepwatch.reports.costs import Grouping
from stepwatch.reports.latency import (
    MOST_SAMPLED_STEPS,
    Counts,
    SteadySteps,
    count_steps,
    shared_kind,
    steady_steps,
)
from stepwatch.reports.memory import compare_peaks
from stepwatch.reports.noise import Change, Verdict, compare_estimates, level_noise
from stepwatch.reports.pace import Pace, estimate_paces
from stepwatch.reports.pace_changes import TIME_A_STEP, PaceChanges, compare_paces
from stepwatch.reports.runs import Query, Run, side_by_side
from stepwatch.reports.workers import compare_workers, read_worker_blocks

SECTIONS = (
    "pace",
    "throughput",
    "latency",
    "worker",
    "memory",
    "op_time",
    "op_memory",
    "operation",
)
_APART = (
    "The runs are on different shards, so the traced ops and timed operations in their steps are "
    "not compared."
)


@dataclass(frozen=True)
class Comparison:
    a: Run
    b: Run
    # How many steps of A and of B have a duration.
    timed_steps: tuple[int, int]
    # In the order of `SECTIONS`. Workers and ops whose change is within noise are left out.
    changes: tuple[Change, ...]
    # Sentences on what was not compared, and on what makes the runs unlike.
    notes: tuple[str, ...]
    pace_a: tuple[Pace, ...]
    pace_b: tuple[Pace, ...]
    # The changes that say whether B is slower, as `_choose_speed` picks them.
    speed: tuple[Change, ...]

    def section(self, name: str) -> tuple[Change, ...]:
        return tuple(change for change in self.changes if change.section == name)


def compare_runs(
    query: Query,
    a: Run,
    b: Run,
    *,
    top: int = 10,
    drift_percent: float = 5.0,
    by: Grouping = Grouping.NODE,
    are_apart: bool = False,
) -> Comparison:
    """`drift_percent` is how far the times of two runs of the same code differ on this machine.

    If the runs `are_apart`, on two shards, every query is of the one run in its `$job` and `$run`.
    """
    drift = drift_percent / 100
    counts_a, counts_b = side_by_side(lambda: count_steps(query, a), lambda: count_steps(query, b))
    kinds = {
        phase: traced
        for phase in sorted(counts_a.keys() & counts_b.keys(), reverse=True)
        if (traced := shared_kind(counts_a[phase], counts_b[phase])) is not None
    }

    @cache
    def steady(phase: str, traced: bool) -> tuple[SteadySteps, SteadySteps]:
        return side_by_side(
            lambda: steady_steps(query, a, phase, traced, counts_a[phase][traced]),
            lambda: steady_steps(query, b, phase, traced, counts_b[phase][traced]),
        )

    def compare_steps() -> tuple[list[Change], list[str]]:
        changes: list[Change] = []
        notes = [_APART] if are_apart else []
        operate = not are_apart and has_operations(query, a, b)
        for phase, traced in kinds.items():
            changes += _compare_latency(*steady(phase, traced), traced, drift)
            if operate:
                changes += compare_step_operations(query, *steady(phase, traced), drift, top)
            if True in counts_a[phase] and True in counts_b[phase] and not are_apart:
                ops = compare_ops(query, *steady(phase, True), drift, top, by)
                changes += ops
                if not ops:
                    notes.append(f"{phase}: no traced op changed by more than its noise.")
        calls = compare_calls(query, a, b, drift) if operate or are_apart else []
        return changes + calls, notes

    def compare_each_worker() -> Iterator[Change]:
        for phase, traced in kinds.items() if min(a.workers, b.workers) > 1 else ():
            old = read_worker_blocks(query, a, phase, traced, counts_a[phase][traced])
            new = read_worker_blocks(query, b, phase, traced, counts_b[phase][traced])
            yield from compare_workers(old, new, phase, drift, top)

    ((changes, step_notes), workers), ((peaks, peak_notes), (paces_a, paces_b)) = side_by_side(
        lambda: side_by_side(compare_steps, lambda: list(compare_each_worker())),
        lambda: side_by_side(
            lambda: compare_peaks(query, a, b, counts_a, counts_b),
            lambda: side_by_side(
                lambda: estimate_paces(query, a, counts_a.keys()),
                lambda: estimate_paces(query, b, counts_b.keys()),
            ),
        ),
    )
    paces = compare_paces(paces_a, paces_b, drift)
    changes += [*workers, *peaks, *paces.changes]
    notes = [*_unlike_runs(a, b), *_unlike_steps(counts_a, counts_b), *paces.notes]
    if "train" in counts_a.keys() & counts_b.keys() & (paces_a.keys() ^ paces_b.keys()):
        side = "A" if "train" in paces_a else "B"
        notes.append(f"train: only {side} has the time between steps, so that is not compared.")
    notes += [*peak_notes, *step_notes]
    if any(change.verdict is Verdict.UNJUDGED for change in changes):
        notes.append(
            f'Where it says "{Verdict.UNJUDGED}", a run has too few steps or calls, so noise '
            "cannot be judged: the change may be chance."
        )
    changes.sort(key=lambda change: SECTIONS.index(change.section))
    steps_a, steps_b = (
        sum(sum(kinds.values()) for kinds in c.values()) for c in (counts_a, counts_b)
    )
    return Comparison(
        a=a,
        b=b,
        timed_steps=(steps_a, steps_b),
        changes=tuple(changes),
        notes=tuple(notes),
        pace_a=tuple(side.pace for side in paces_a.values()),
        pace_b=tuple(side.pace for side in paces_b.values()),
        speed=tuple(_choose_speed(changes, paces)),
    )


def _choose_speed(changes: list[Change], paces: PaceChanges) -> Iterator[Change]:
    """Throughput where batches differ in size. Elsewhere the time a step, and the median step.

    The median is the steadier of the two, but means nothing if steps are a sliver of the time, or
    if work has moved into them from between them and the whole is faster for it.
    """
    whole = {c.phase: c for c in changes if (c.section, c.name) == ("pace", TIME_A_STEP)}
    for change in changes:
        figure, same_phase = (change.section, change.name), whole.get(change.phase)
        if change.phase in paces.resized:
            if figure == ("throughput", paces.resized[change.phase]):
                yield change
        elif change is same_phase:
            yield change
        elif figure == ("latency", "p50") and change.phase not in paces.brief_steps:
            has_moved = same_phase and same_phase.is_better and change.change > 0
            if not has_moved:
                yield change


def _compare_latency(
    a: SteadySteps, b: SteadySteps, traced: bool, drift: float
) -> Iterator[Change]:
    kind = "traced" if traced else "untraced"
    for name, old in a.estimates.items():
        new = b.estimates[name]
        noise = level_noise(old, new, drift, robust=name == "p50")
        yield compare_estimates("latency", a.phase, name, old, new, noise, detail=kind)


def _unlike_runs(a: Run, b: Run) -> Iterator[str]:
    if a.key == b.key:
        yield "A and B are the same run."
    for side, run in (("A", a), ("B", b)):
        if run.status != "finished":
            yield f"{side} has not finished: its status is {run.status}."
    if a.workers != b.workers:
        yield f"The number of workers differs: {a.workers:,} in A and {b.workers:,} in B."


def _unlike_steps(counts_a: Counts, counts_b: Counts) -> Iterator[str]:
    for phase in sorted(counts_a.keys() | counts_b.keys(), reverse=True):
        a, b = counts_a.get(phase, {}), counts_b.get(phase, {})
        if not a or not b:
            yield f"{phase}: only {'A' if a else 'B'} has timed steps, so times are not compared."
            continue
        if shared_kind(a, b) is None:
            yield (
                f"{phase}: all steps of {'A' if True in a else 'B'} are traced and none of the "
                "other's. Tracing slows a step, so times are not compared."
            )
        elif (True in a) != (True in b):
            yield (
                f"{phase}: only {'A' if True in a else 'B'} has traces, so ops are not compared. "
                "Tracing may also have raised its process's memory."
            )
        total_a, total_b = sum(a.values()), sum(b.values())
        if max(total_a, total_b) > 2 * min(total_a, total_b):
            yield (
                f"{phase}: steps number {total_a:,} in A and {total_b:,} in B, and a longer run "
                "has more chances to peak."
            )
        if max(*a.values(), *b.values()) > MOST_SAMPLED_STEPS:
            yield f"{phase}: times are from a sample of up to {MOST_SAMPLED_STEPS:,} steps a run."
