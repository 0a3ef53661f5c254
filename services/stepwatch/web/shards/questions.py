"""What one shard may ask another. Only values travel, and the SQL is always the answerer's own."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, Field, TypeAdapter

from stepwatch.alerts.silence_scopes import NAME_LISTS
from stepwatch.reports.alerts import OF_JOB, AlertFilter, select_alerts
from stepwatch.reports.fleet import TAG_KEYS, select_start
from stepwatch.reports.hosts import CHOSEN_STAYS, STAYS
from stepwatch.reports.jobs import EVERY_JOB
from stepwatch.reports.run_figures import FIGURES
from stepwatch.reports.run_filter import RunFilter
from stepwatch.reports.runs import CANDIDATES, Statement, select_newest
from stepwatch.web.lists import HAS_HOSTS

Size = Annotated[int, Field(ge=1, le=10**12)]

_HOLDS = """
    SELECT 1 AS found FROM internal.workers
    WHERE job = $job AND $run IN (run, job || '/' || run) LIMIT 1"""


class Question(BaseModel, frozen=True):
    def for_store(self) -> dict[str, Statement]:
        """A statement for each table of the answer."""
        raise NotImplementedError

    def for_snapshot(self) -> dict[str, Statement]:
        """The same, for what is remembered of a shard that does not answer."""
        return self.for_store()


class Ping(Question, frozen=True):
    kind: Literal["ping"] = "ping"

    def for_store(self) -> dict[str, Statement]:
        return {"found": ("SELECT 1 AS found", {})}


class RankedRuns(Question, frozen=True):
    kind: Literal["ranked_runs"] = "ranked_runs"
    chosen: RunFilter
    now: datetime
    group: str
    show: str
    size: Size

    def for_store(self) -> dict[str, Statement]:
        start = select_start(self.chosen, self.now, self.group, self.show, self.size)
        return {"listing": start, "tag_keys": (TAG_KEYS, {})}


class Figures(Question, frozen=True):
    kind: Literal["figures"] = "figures"
    jobs: list[str]
    runs: list[str]

    def for_store(self) -> dict[str, Statement]:
        names = {"jobs": self.jobs, "runs": self.runs}
        return {name: (sql, names) for name, sql in FIGURES.items()}

    def for_snapshot(self) -> dict[str, Statement]:
        return {"firing": self.for_store()["firing"]}


class NewestRuns(Question, frozen=True):
    kind: Literal["newest_runs"] = "newest_runs"
    job: str | None
    status: str | None
    size: Size
    chosen: RunFilter

    def for_store(self) -> dict[str, Statement]:
        return {"runs": select_newest(self.job, self.status, self.size, self.chosen)}


class Candidates(Question, frozen=True):
    kind: Literal["candidates"] = "candidates"
    job: str | None
    name: str | None

    def for_store(self) -> dict[str, Statement]:
        return {"runs": (CANDIDATES, {"job": self.job, "name": self.name})}


class Holds(Question, frozen=True):
    kind: Literal["holds"] = "holds"
    job: str
    run: str

    def for_store(self) -> dict[str, Statement]:
        return {"found": (_HOLDS, {"job": self.job, "run": self.run})}


class Jobs(Question, frozen=True):
    kind: Literal["jobs"] = "jobs"

    def for_store(self) -> dict[str, Statement]:
        return {"jobs": (EVERY_JOB, {})}


class Stays(Question, frozen=True):
    kind: Literal["stays"] = "stays"
    words: list[str]
    since: AwareDatetime

    def for_store(self) -> dict[str, Statement]:
        return {"stays": (STAYS, {"words": self.words, "since": self.since})}

    def for_snapshot(self) -> dict[str, Statement]:
        return {"stays": (CHOSEN_STAYS, {"words": self.words, "since": self.since})}


class HasHosts(Question, frozen=True):
    kind: Literal["has_hosts"] = "has_hosts"

    def for_store(self) -> dict[str, Statement]:
        return {"found": (HAS_HOSTS, {})}


class RankedAlerts(Question, frozen=True):
    kind: Literal["ranked_alerts"] = "ranked_alerts"
    chosen: AlertFilter
    size: Size

    def for_store(self) -> dict[str, Statement]:
        return select_alerts(self.chosen, self.size)


class JobAlerts(Question, frozen=True):
    kind: Literal["job_alerts"] = "job_alerts"
    job: str | None
    size: Size

    def for_store(self) -> dict[str, Statement]:
        return {"alerts": (f"{OF_JOB} LIMIT $size", {"job": self.job, "size": self.size})}


class Names(Question, frozen=True):
    kind: Literal["names"] = "names"
    of: Literal["jobs", "runs", "workers", "rules", "open"]
    within: dict[str, list[str]]

    def for_store(self) -> dict[str, Statement]:
        return {"names": (NAME_LISTS[self.of], self.within)}


ANY_QUESTION: TypeAdapter[Question] = TypeAdapter(
    Annotated[
        Ping
        | RankedRuns
        | Figures
        | NewestRuns
        | Candidates
        | Holds
        | Jobs
        | Stays
        | HasHosts
        | RankedAlerts
        | JobAlerts
        | Names,
        Field(discriminator="kind"),
    ]
)
