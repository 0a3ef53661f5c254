"""Two runs side by side: a verdict, and then the figures behind it."""

from dataclasses import dataclass

from fastapi import APIRouter, Response

from stepwatch.errors import BadInputError
from stepwatch.reports.comparison import Comparison
from stepwatch.reports.headline import write_headline
from stepwatch.reports.runs import Run, fetch, find_run, side_by_side
from stepwatch.web.dashboard.pages import Pages
from stepwatch.web.lists import Lists

_MOST_SUGGESTED = 100
_MOST_OPERATIONS = 20
_MOST_JOBS_NAMED = 8

_NAMED = f"""
    SELECT job FROM internal.workers WHERE $name IN (run, job || '/' || run)
    GROUP BY job, run ORDER BY job = $likely DESC, job LIMIT {_MOST_JOBS_NAMED + 1}"""
_LATEST = """
    SELECT run FROM internal.workers WHERE job = $job
    GROUP BY run ORDER BY min(started_at) DESC, run DESC LIMIT 1"""
_PREVIOUS = """
    SELECT run FROM internal.workers WHERE job = $job
    GROUP BY run HAVING (min(started_at), run) < ($started_at, $run)
    ORDER BY min(started_at) DESC, run DESC LIMIT 1"""
_RUNS = f"""
    SELECT run, status, started_at FROM runs WHERE job = $job
    ORDER BY started_at DESC, run DESC LIMIT {_MOST_SUGGESTED}"""


@dataclass
class Picker:
    """What one side's fields hold, and the run that this means."""

    job: str
    name: str
    run: Run | None = None
    error: str | None = None


def add_routes(router: APIRouter, pages: Pages) -> None:
    @router.get("/compare")
    def compare(a_job: str = "", a_run: str = "", b_job: str = "", b_run: str = "") -> Response:
        """Without a run, B is its job's latest, and A is the one before B."""
        lists = pages.lists()
        a, b = Picker(a_job or b_job, a_run), Picker(b_job or a_job, b_run)
        _choose_runs(lists, a, b)

        def compare_chosen() -> Comparison | None:
            return lists.compare(a.run, b.run) if a.run and b.run else None

        def read_choices() -> dict[str, object]:
            recent = {job: fetch(lists.look_up, _RUNS, job=job) for job in {a.job, b.job} if job}
            return {"recent": recent, "jobs": lists.recent_jobs(names_only=bool(a.run and b.run))}

        comparison, choices = side_by_side(compare_chosen, read_choices)
        return pages.render(
            "compare.html",
            400 if a.error or b.error else 200,
            a=a,
            b=b,
            is_first=bool(b.run and not a.name and not a.error),
            comparison=comparison,
            headline=write_headline(comparison) if comparison else None,
            most_operations=_MOST_OPERATIONS,
            missing=lists.missing,
            **choices,
        )


def _choose_runs(lists: Lists, a: Picker, b: Picker) -> None:
    if a.name and not (b.job or b.name):
        _resolve(lists, a)
        b.job = a.job
        _resolve(lists, b)
    elif a.name and a.job:
        side_by_side(lambda: _resolve(lists, a), lambda: _resolve(lists, b))
    else:
        _resolve(lists, b)
        if b.run and not a.name and a.job in ("", b.job):
            a.job = b.job
            if not (
                earlier := fetch(lists.look_up, _PREVIOUS, **b.run.key, started_at=b.run.started_at)
            ):
                return
            a.name = earlier[0]["run"]
        if a.name or a.job != b.job:
            _resolve(lists, a, likely_job=b.job)


def _resolve(lists: Lists, picker: Picker, likely_job: str = "") -> None:
    """Finds the run, or says why not. A job alone means its latest run."""
    try:
        if picker.job and not picker.name:
            if not (latest := fetch(lists.look_up, _LATEST, job=picker.job)):
                raise BadInputError(f"there is no job {picker.job!r}")
            picker.name = latest[0]["run"]
        elif picker.name and not picker.job:
            picker.job = _find_job(lists, picker.name, likely_job)
        if picker.name:
            picker.run = find_run(lists.look_up, picker.name, picker.job or None)
            picker.job, picker.name = picker.run.job, picker.run.run
    except BadInputError as error:
        picker.error = str(error)


def _find_job(lists: Lists, name: str, likely: str) -> str:
    """The job that has a run of this name, or nothing if none has."""
    jobs: list[str] = [row["job"] for row in fetch(lists.look_up, _NAMED, name=name, likely=likely)]
    if len(jobs) > 1 and likely not in jobs:
        named = ", ".join(map(repr, jobs[:_MOST_JOBS_NAMED]))
        more = ", and more" if len(jobs) > _MOST_JOBS_NAMED else ""
        raise BadInputError(f"several jobs have a run {name!r}, so fill in the job: {named}{more}")
    return jobs[0] if jobs else ""
