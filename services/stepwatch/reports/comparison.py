"""What changed between a baseline run, A, and another, B."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from stepwatch.reports.causes import compare_calls, compare_ops, compare_step_operations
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
from stepwatch.reports.noise import Change, Verdict, judge, level_noise
from stepwatch.reports.runs import Query, Run, side_by_side

SECTIONS = ("latency", "memory", "op_time", "op_memory", "operation")


@dataclass(frozen=True)
class Comparison:
    a: Run
    b: Run
    # How many steps of A and of B have a duration.
    timed_steps: tuple[int, int]
    # In the order of `SECTIONS`. Ops whose change is within noise are left out.
    changes: tuple[Change, ...]
    # Sentences on what was not compared, and on what makes the runs unlike.
    notes: tuple[str, ...]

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
) -> Comparison:
    """`drift_percent` is how far the times of two runs of the same code differ on this machine."""
    drift = drift_percent / 100
    counts_a, counts_b = side_by_side(lambda: count_steps(query, a), lambda: count_steps(query, b))

    @cache
    def steady(phase: str, traced: bool) -> tuple[SteadySteps, SteadySteps]:
        return side_by_side(
            lambda: steady_steps(query, a, phase, traced, counts_a[phase][traced]),
            lambda: steady_steps(query, b, phase, traced, counts_b[phase][traced]),
        )

    def compare_steps() -> tuple[list[Change], list[str]]:
        changes: list[Change] = []
        notes = []
        for phase in sorted(counts_a.keys() & counts_b.keys(), reverse=True):
            traced = shared_kind(counts_a[phase], counts_b[phase])
            if traced is None:
                continue
            changes += _compare_latency(*steady(phase, traced), traced, drift)
            changes += compare_step_operations(query, *steady(phase, traced), drift, top)
            if True in counts_a[phase] and True in counts_b[phase]:
                ops = compare_ops(query, *steady(phase, True), drift, top, by)
                changes += ops
                if not ops:
                    notes.append(f"{phase}: no traced op changed by more than its noise.")
        return changes, notes

    (changes, step_notes), ((peaks, peak_notes), calls) = side_by_side(
        compare_steps,
        lambda: (compare_peaks(query, a, b, counts_a, counts_b), compare_calls(query, a, b, drift)),
    )
    changes += [*peaks, *calls]
    notes = [*_unlike_runs(a, b), *_unlike_steps(counts_a, counts_b), *peak_notes, *step_notes]
    if any(change.verdict is Verdict.UNJUDGED for change in changes):
        notes.append(
            f'Where it says "{Verdict.UNJUDGED}", a run has too few steps or calls, so noise '
            "cannot be judged: the change may be chance."
        )
    changes.sort(key=lambda change: SECTIONS.index(change.section))
    steps_a, steps_b = (
        sum(sum(kinds.values()) for kinds in c.values()) for c in (counts_a, counts_b)
    )
    return Comparison(a, b, (steps_a, steps_b), tuple(changes), tuple(notes))


def _compare_latency(
    a: SteadySteps, b: SteadySteps, traced: bool, drift: float
) -> Iterator[Change]:
    kind = "traced" if traced else "untraced"
    for name, old in a.estimates.items():
        new = b.estimates[name]
        noise = level_noise(old, new, drift, robust=name == "p50")
        yield judge("latency", a.phase, name, old, new, noise, detail=kind)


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
