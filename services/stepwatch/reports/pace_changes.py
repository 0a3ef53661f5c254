"""How the time a step and the throughput differ between two runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from stepwatch.reports.noise import Change, compare_estimates, level_noise
from stepwatch.reports.pace import AMOUNTS, PaceEstimates
from stepwatch.units import format_ms

TIME_A_STEP = "time a step"

_COMPONENTS = {
    "ms_per_step": TIME_A_STEP,
    "in_step_ms": "in the step",
    "sync_wait_ms": "of which waiting for ranks",
    "between_ms": "between steps",
}
# Batches whose sizes differ by less than this are the same work.
_SAME_AMOUNT = 0.05
# A step under this share of the time a step says little about the run's speed.
_SMALL_SHARE = 0.1


@dataclass
class PaceChanges:
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # For each phase whose steps process different amounts in A and B, the amount's name.
    resized: dict[str, str] = field(default_factory=dict)
    # The phases whose time is nearly all outside the median step, as when steps only queue work.
    brief_steps: list[str] = field(default_factory=list)


def compare_paces(
    paces_a: Mapping[str, PaceEstimates], paces_b: Mapping[str, PaceEstimates], drift: float
) -> PaceChanges:
    found = PaceChanges()
    for phase in sorted(paces_a.keys() & paces_b.keys(), reverse=True):
        a, b = paces_a[phase], paces_b[phase]
        if phase == "train":
            found.changes += _compare_times(a, b, drift)
            found.notes += _describe_pauses(a, b)
            if a.pauses.queues_work or b.pauses.queues_work or (_is_brief(a) and _is_brief(b)):
                found.brief_steps.append(phase)
        for name in AMOUNTS:
            if name in a.rates and name in b.rates:
                old, new = a.rates[name], b.rates[name]
                noise = level_noise(old, new, drift, robust=False)
                detail = None if phase == "train" else "while busy"
                found.changes.append(
                    compare_estimates("throughput", phase, name, old, new, noise, detail=detail)
                )
                if abs(b.amounts[name] / a.amounts[name] - 1) > _SAME_AMOUNT:
                    found.resized.setdefault(phase, name)
            elif name in a.rates or name in b.rates:
                found.notes.append(f"{phase}: only {'A' if name in a.rates else 'B'} logs {name}.")
        if amount := found.resized.get(phase):
            found.notes.append(
                f"{phase}: a worker's step has {a.amounts[amount]:,.6g} {amount} in A and "
                f"{b.amounts[amount]:,.6g} in B, so speed is judged by throughput."
            )
    return found


def _compare_times(a: PaceEstimates, b: PaceEstimates, drift: float) -> Iterator[Change]:
    for component, name in _COMPONENTS.items():
        if component in a.times and component in b.times:
            old, new = a.times[component], b.times[component]
            # Each drifts with the whole, so that a gap of microseconds may double unremarked.
            share = a.pace.ms_per_step / old.value if old.value else 0
            noise = level_noise(old, new, drift * share, robust=False)
            yield compare_estimates("pace", a.pace.phase, name, old, new, noise)


def _describe_pauses(a: PaceEstimates, b: PaceEstimates) -> Iterator[str]:
    for side, pace in (("A", a.pace), ("B", b.pace)):
        if pace.pause_percent >= 1:
            pauses = "1 pause" if pace.pauses == 1 else f"{pace.pauses:,} pauses"
            yield (
                f"{pace.phase}: {side} spent {format_ms(pace.pause_ms)}, {pace.pause_percent:.0f}% "
                f"of its time, in {pauses}. Pauses are left out of the time a step."
            )


def _is_brief(side: PaceEstimates) -> bool:
    return side.pace.in_step_ms < _SMALL_SHARE * side.pace.ms_per_step
