"""A comparison in one sentence, for the Compare page and the `compare` command."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from stepwatch.reports.comparison import Comparison
from stepwatch.reports.noise import FEWEST_BLOCKS, Change, Verdict
from stepwatch.units import format_ms

_NOTABLE_PAUSE_PERCENT = 5
# An op or an operation is named if its change is this share of a step.
_NOTABLE_SHARE = 0.01
_MOST_NAMED = 3
_MOST_FIGURES = 6
_UNCHANGED_FIGURES = 4

# For a section: what B does if it is worse, or better, and what has changed if it is both.
_SPEED_WORDS = ("is slower", "is faster", "step time")
_WORDS = {
    "pace": _SPEED_WORDS,
    "latency": _SPEED_WORDS,
    "throughput": ("has lower throughput", "has higher throughput", "throughput"),
    "memory": ("uses more memory", "uses less memory", "memory"),
}
_NOUNS = {"worker": "worker", "op_time": "op", "operation": "operation", "latency": "the"}
_UNPAIRED = (Verdict.ADDED, Verdict.REMOVED)


@dataclass(frozen=True)
class Headline:
    """`text` holds users' names as they are, so whoever draws it must escape it."""

    text: str
    tone: Literal["bad", "good", "warn", ""]
    # The figures that it rests on.
    changes: Sequence[Change]


def write_headline(comparison: Comparison) -> Headline:
    """What changed in the whole run, and then the workers, ops and operations that changed most.

    It says only that nothing changed if no figure of the comparison says otherwise.
    """
    timing = _choose_timing(comparison)
    whole = [c for c in (*timing, *comparison.section("memory")) if c.verdict not in _UNPAIRED]
    moved = [c for c in whole if _has_moved(c)]
    named = _choose_named(comparison, with_tail=not any(map(_has_moved, timing)))
    if not moved and not named:
        # A service without steps has only its operations to go by.
        calls = [] if timing else comparison.section("operation")
        return _write_unchanged(
            comparison, [c for c in calls if c.verdict not in _UNPAIRED] + whole
        )
    clauses = [f"B {_join(list(_describe_whole(moved)))}"] if moved else []
    if named:
        clauses.append(("" if moved else "In B, ") + _join([_describe(c) for c in named]))
    figures = [*moved, *named][:_MOST_FIGURES]
    context = comparison.section("throughput") if moved else timing[:1]
    return Headline(
        "; ".join(clauses),
        "bad" if any(map(_is_worse, [*moved, *named])) else "good",
        list(dict.fromkeys([*figures, *context])),
    )


def _write_unchanged(comparison: Comparison, whole: list[Change]) -> Headline:
    figures = whole[:_UNCHANGED_FIGURES]
    unjudged = [c for c in whole if c.verdict is Verdict.UNJUDGED]
    if not whole:
        return Headline("These runs have no figure in common", "warn", [])
    if len(unjudged) == len(whole):
        return Headline("Too few steps to tell a change from noise", "warn", figures)
    has_pauses = any(pace.pause_percent >= _NOTABLE_PAUSE_PERCENT for pace in comparison.pace_b)
    aside = ", pauses aside" if has_pauses else ""
    if any(_has_moved(c) or c.verdict in _UNPAIRED for c in comparison.changes):
        return Headline(f"No change overall{aside}, but some figures below differ", "", figures)
    scope = (", where there are enough steps to tell" if unjudged else "") + aside
    return Headline(f"No change beyond noise{scope}", "" if scope else "good", figures)


def _choose_timing(comparison: Comparison) -> list[Change]:
    """The figures for speed. Without a time a step, the mean and p95 count too."""
    phases = {c.phase for c in comparison.speed if c.section == "latency"}
    phases -= {c.phase for c in comparison.section("pace")}
    others = [c for c in comparison.section("latency") if c.phase in phases]
    return list(dict.fromkeys([*comparison.speed, *others]))


def _choose_named(comparison: Comparison, with_tail: bool) -> list[Change]:
    """Of each kind, the largest rise and the largest fall. Rises come first."""
    kinds = [
        list(comparison.section("worker")),
        _find_notable(comparison, "op_time"),
        _find_notable(comparison, "operation"),
    ]
    if with_tail and not any(kinds):
        phases = {c.phase for c in comparison.speed if c.section == "latency"}
        tails = [c for c in comparison.section("latency") if c.name == "p95" and c.phase in phases]
        kinds = [[c for c in tails if _has_moved(c)]]
    return [
        max(alike, key=lambda c: abs(c.change))
        for is_worse in (True, False)
        for kind in kinds
        if (alike := [c for c in kind if _is_worse(c) == is_worse])
    ][:_MOST_NAMED]


def _find_notable(comparison: Comparison, section: str) -> list[Change]:
    step_ms = {c.phase: c.a or 0 for c in comparison.section("latency") if c.name == "p50"}
    step_ms |= {pace.phase: pace.ms_per_step for pace in comparison.pace_a}
    changes = comparison.section(section)
    # Where some names have come and others have gone, they may be the same work under new names.
    is_renamed = {c.verdict for c in changes} >= set(_UNPAIRED)

    def is_sure(change: Change) -> bool:
        if change.verdict not in _UNPAIRED:
            return _has_moved(change)
        is_regular = max(change.count_a, change.count_b) >= FEWEST_BLOCKS
        return is_regular and not is_renamed and change.detail != "per call"

    shortest_ms = min(step_ms.values(), default=0)
    return [
        c
        for c in changes
        if is_sure(c) and abs(c.change) >= _NOTABLE_SHARE * step_ms.get(c.phase, shortest_ms)
    ]


def _describe_whole(moved: list[Change]) -> Iterator[str]:
    for words in dict.fromkeys(_WORDS.values()):
        worse, better, noun = words
        directions = {c.is_worse for c in moved if _WORDS[c.section] == words}
        if len(directions) > 1:
            yield f"has mixed changes in {noun}"
        elif directions:
            yield worse if directions.pop() else better


def _describe(change: Change) -> str:
    subject = f"{_NOUNS[change.section]} {change.name}" + " step" * (change.section == "latency")
    if change.verdict in _UNPAIRED:
        state = "new" if change.verdict is Verdict.ADDED else "gone"
        return f"{subject} is {state} ({format_ms(abs(change.change))} a step)"
    percent = change.change_percent
    size = format_ms(abs(change.change)) if percent is None else f"{abs(percent):,.0f}%"
    return f"{subject} takes {size} {'longer' if change.is_worse else 'less time'}"


def _has_moved(change: Change) -> bool:
    return change.is_worse or change.is_better


def _is_worse(change: Change) -> bool:
    return change.is_worse or change.verdict is Verdict.ADDED


def _join(phrases: list[str]) -> str:
    *first, last = phrases
    return f"{', '.join(first)} and {last}" if first else last
