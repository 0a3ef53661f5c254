"""The one record behind `/metrics` and `stepwatch status`, and what in it counts as wrong."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from stepwatch.errors import UnavailableError
from stepwatch.store.database import Store
from stepwatch.units import format_seconds
from stepwatch.web.api.counts import Counts, Totals, read_counts

# deploy/prometheus/rules.yml has the same thresholds.
_BEHIND_SECONDS = 120
_OVERDUE_SECONDS = 900
_LAKE_BEHIND_SECONDS = 300


@dataclass(frozen=True)
class Ingest:
    lag_messages: Mapping[str, int]
    """By topic, as of the last look at the topics."""
    behind_seconds: float
    """All that was published before this long ago is stored."""
    problem: str | None


@dataclass(frozen=True)
class Task:
    """A scheduled job, since the process started."""

    name: str
    interval_seconds: float
    succeeded_at: datetime | None
    duration_seconds: float | None
    failures: int
    problem: str | None


@dataclass(frozen=True)
class Publishing:
    url: str
    published_at: datetime | None
    """All that the store held at this moment is in the lake."""


@dataclass(frozen=True)
class Sharding:
    shards: int
    """The number in force, which is the old one until every new shard has started."""
    passed_on_messages: int
    wait: str | None


@dataclass(frozen=True)
class Running:
    started_at: datetime
    ingest: Ingest
    tasks: list[Task]
    lake: Publishing | None = None
    sharding: Sharding | None = None

    def measure_lake_lag(self, now: datetime) -> float | None:
        """In seconds. A lake that never had everything is behind since the start."""
        if self.lake is None:
            return None
        return (now - (self.lake.published_at or self.started_at)).total_seconds()


@dataclass(frozen=True)
class Status:
    taken_at: datetime
    running: Running | None
    """None for a folder that no server holds."""
    counts: Counts | None
    store_problem: str | None
    """Why there are no counts."""

    @property
    def has_lake(self) -> bool:
        return self.running is not None and self.running.lake is not None


def collect_status(store: Store, running: Running | None, most_jobs: int, now: datetime) -> Status:
    """A store that is down is reported, not raised."""
    try:
        return Status(now, running, read_counts(store, most_jobs, now), None)
    except UnavailableError as error:
        return Status(now, running, None, str(error))


def find_problems(status: Status) -> Iterator[str]:
    """What is wrong with Stepwatch itself. A job's trouble is an alert instead."""
    if status.running is None:
        yield "nothing is running: no server holds this folder"
    else:
        yield from _in_process(status.running, status.taken_at)
    if status.store_problem:
        yield status.store_problem
    if status.counts:
        yield from _in_store(status.counts.totals)
        if failing := status.counts.alerts["rule_failed"]["firing"]:
            yield f"{failing} alert rule(s) fail: see `stepwatch alerts`"


def _in_process(running: Running, now: datetime) -> Iterator[str]:
    if running.ingest.problem:
        yield f"ingest has stopped: {running.ingest.problem}"
    elif running.ingest.behind_seconds > _BEHIND_SECONDS:
        yield f"ingest is {format_seconds(running.ingest.behind_seconds)} behind"
    if running.sharding and running.sharding.wait:
        yield running.sharding.wait
    lake_lag = running.measure_lake_lag(now) or 0
    for task in running.tasks:
        waited = (now - (task.succeeded_at or running.started_at)).total_seconds()
        if task.problem:
            yield task.problem
        if task.name == "lake" and lake_lag > task.interval_seconds + _LAKE_BEHIND_SECONDS:
            yield f"the lake is {format_seconds(lake_lag)} behind"
        elif not task.problem and waited > task.interval_seconds + _OVERDUE_SECONDS:
            yield f"the {task.name} job has not finished a pass for {format_seconds(waited)}"


def _in_store(totals: Totals) -> Iterator[str]:
    if count := totals.recent_dead_letters:
        yield f"{count:,} dead letter(s) in the last 15 minutes: see the dead_letters table"
    if count := totals.recent_drops:
        yield f"{count:,} record(s) dropped in the last 15 minutes: see the drops table"
    if count := totals.recent_gaps:
        yield f"{count:,} gap(s) found in the topics in the last 15 minutes: see the gaps table"
    if count := totals.notifications_retrying:
        yield f"{count:,} notification(s) cannot be delivered: see the notifications table"
