"""Two runs side by side: a verdict, and then the figures behind it."""

from dataclasses import dataclass

from fastapi import APIRouter, Response

from stepwatch.errors import BadInputError
from stepwatch.reports.comparison import Comparison, compare_runs
from stepwatch.reports.noise import Change, Verdict
from stepwatch.reports.runs import Run, find_run
from stepwatch.web.dashboard.pages import Pages

_MOST_SUGGESTED = 100
_MOST_OPERATIONS = 20
_NOTABLE_PAUSE_PERCENT = 5

_JOBS = f"""
    SELECT job, count(*) AS runs, max(started_at) AS started_at,
           arg_max(run, (started_at, run)) AS latest
    FROM runs GROUP BY job ORDER BY started_at DESC, job LIMIT {_MOST_SUGGESTED}"""
_RUNS = f"""
    SELECT run, status, started_at FROM runs WHERE job = $job
    ORDER BY started_at DESC, run DESC LIMIT {_MOST_SUGGESTED}"""
_PREVIOUS = """
    SELECT run FROM runs WHERE job = $job AND (started_at, run) < ($started_at, $run)
    ORDER BY started_at DESC, run DESC LIMIT 1"""

# For a section: what B does if it is worse, or better, and what has changed if it is both.
_SPEED_WORDS = ("is slower", "is faster", "step time")
_WORDS = {
    "pace": _SPEED_WORDS,
    "latency": _SPEED_WORDS,
    "throughput": ("has lower throughput", "has higher throughput", "throughput"),
    "operation": ("has slower operations", "has faster operations", "time"),
    "memory": ("uses more memory", "uses less memory", "memory"),
}


@dataclass
class Picker:
    """What one side's fields hold, and the run that this means."""

    job: str
    name: str
    run: Run | None = None
    error: str | None = None


@dataclass(frozen=True)
class Headline:
    text: str
    tone: str
    # The figures that it rests on.
    changes: list[Change]


def add_routes(router: APIRouter, pages: Pages) -> None:
    @router.get("/compare")
    def compare(a_job: str = "", a_run: str = "", b_job: str = "", b_run: str = "") -> Response:
        """Without a run, B is its job's latest, and A is the one before B."""
        a, b = Picker(a_job or b_job, a_run), Picker(b_job or a_job, b_run)
        recent = {job: pages.rows(_RUNS, job=job) for job in {a.job, b.job} if job}
        if not b.name and recent.get(b.job):
            b.name = recent[b.job][0]["run"]
        _resolve(pages, b, recent_runs=len(recent.get(b.job, ())))
        if not a.name and b.run:
            a.job = a.job or b.job
            earlier = (
                pages.rows(_PREVIOUS, **b.run.key, started_at=b.run.started_at)
                if a.job == b.job
                else recent[a.job]
            )
            a.name = earlier[0]["run"] if earlier else ""
        _resolve(pages, a, recent_runs=len(recent.get(a.job, ())))
        comparison = compare_runs(pages.query, a.run, b.run) if a.run and b.run else None
        return pages.render(
            "compare.html",
            400 if a.error or b.error else 200,
            a=a,
            b=b,
            jobs=pages.rows(_JOBS),
            recent=recent,
            comparison=comparison,
            headline=_sum_up(comparison) if comparison else None,
            most_operations=_MOST_OPERATIONS,
        )


def _resolve(pages: Pages, picker: Picker, recent_runs: int) -> None:
    if picker.name:
        try:
            picker.run = find_run(pages.query, picker.name, picker.job or None)
        except BadInputError as error:
            picker.error = str(error)
        else:
            picker.job, picker.name = picker.run.job, picker.run.run
    elif picker.job and not recent_runs:
        picker.error = f"there is no job {picker.job!r}"


def _sum_up(comparison: Comparison) -> Headline:
    # A service without steps has only its operations to go by.
    timing = _timing(comparison) or comparison.section("operation")
    both = [c for c in (*timing, *comparison.section("memory")) if None not in (c.a, c.b)]
    moved = [c for c in both if c.is_worse or c.is_better]
    if not both:
        return Headline("These runs have no figure in common", "warn", [])
    if not moved:
        unjudged = [c for c in both if c.verdict is Verdict.UNJUDGED]
        if len(unjudged) == len(both):
            return Headline("Too few steps to tell a change from noise", "warn", both[:4])
        scope = ", where there are enough steps to tell" if unjudged else ""
        if any(pace.pause_percent >= _NOTABLE_PAUSE_PERCENT for pace in comparison.pace_b):
            scope += ", pauses aside"
        return Headline(f"No change beyond noise{scope}", "" if scope else "good", both[:4])
    phrases = []
    for words in dict.fromkeys(_WORDS.values()):
        worse, better, noun = words
        directions = {c.is_worse for c in moved if _WORDS[c.section] == words}
        if len(directions) > 1:
            phrases.append(f"has mixed changes in {noun}")
        elif directions:
            phrases.append(worse if directions.pop() else better)
    tone = "bad" if any(c.is_worse for c in moved) else "good"
    rates = [c for c in comparison.section("throughput") if c not in moved]
    return Headline(f"B {' and '.join(phrases)}", tone, [*moved[:6], *rates])


def _timing(comparison: Comparison) -> list[Change]:
    """The figures for speed. Without a time a step, the mean and p95 count too."""
    phases = {c.phase for c in comparison.speed if c.section == "latency"}
    phases -= {c.phase for c in comparison.section("pace")}
    others = [c for c in comparison.section("latency") if c.phase in phases]
    return list(dict.fromkeys([*comparison.speed, *others]))
