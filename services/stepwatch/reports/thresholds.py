"""Whether a comparison passes the thresholds that a CI job sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from stepwatch.reports.comparison import Comparison
from stepwatch.reports.noise import Change, Verdict


class Outcome(StrEnum):
    PASSED = "passed"
    # Over the threshold but within noise, or measured in only one run.
    INCONCLUSIVE = "inconclusive"
    REGRESSED = "regressed"
    NOTHING_TO_COMPARE = "nothing to compare"


@dataclass(frozen=True)
class Thresholds:
    """The rises that are allowed. None leaves that figure unchecked."""

    p50_percent: float | None = None
    p95_percent: float | None = None
    peak_percent: float | None = None


@dataclass(frozen=True)
class Check:
    outcome: Outcome
    message: str

    @property
    def fails(self) -> bool:
        return self.outcome in (Outcome.REGRESSED, Outcome.NOTHING_TO_COMPARE)


def check_thresholds(comparison: Comparison, thresholds: Thresholds) -> tuple[Check, ...]:
    """A regression exceeds its threshold and its noise. Unknown noise excuses nothing."""
    latency = comparison.section("latency")
    speed = comparison.speed if any(comparison.timed_steps) else comparison.section("operation")
    wanted = (
        ("median time", thresholds.p50_percent, speed),
        ("p95 step time", thresholds.p95_percent, [c for c in latency if c.name == "p95"]),
        ("peak memory", thresholds.peak_percent, comparison.section("memory")),
    )
    return tuple(
        check
        for figure, percent, changes in wanted
        if percent is not None
        for check in _check(figure, percent, changes)
    )


def _check(figure: str, percent: float, changes: Sequence[Change]) -> Iterator[Check]:
    if all(change.a is None or change.b is None for change in changes):
        yield Check(Outcome.NOTHING_TO_COMPARE, f"the runs have no {figure} in common")
        return
    for change in changes:
        subject = " ".join(filter(None, (change.phase, change.name)))
        subject += {"memory": " peak", "latency": " step time"}.get(change.section, "")
        if change.a is None or change.b is None:
            yield Check(Outcome.INCONCLUSIVE, f"{subject} is {change.verdict}")
            continue
        rise, base = change.change, change.a
        if change.section == "throughput":
            # The threshold is on time, so this is the rise in the time that a fixed amount takes.
            rise, base = -change.change, change.b
            subject = f"{change.phase} time a {change.name.removesuffix('s')}"
        if base:
            size = f"changed by {100 * rise / base:+.1f}%"
        else:
            size = "rose from zero" if change.change else "stayed at zero"
        message = f"{subject} {size}, and {percent:g}% is allowed"
        if change.verdict is Verdict.UNJUDGED:
            message += " (noise cannot be judged)"
        if 100 * rise <= percent * base:
            yield Check(Outcome.PASSED, message)
        elif change.verdict is Verdict.WITHIN_NOISE:
            yield Check(Outcome.INCONCLUSIVE, f"{message}, but noise could explain it")
        else:
            yield Check(Outcome.REGRESSED, message)
