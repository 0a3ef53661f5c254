"""The scheduled jobs. Each works from stored progress, so a missed tick loses nothing."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.live import LiveAlerts, start_in_process
from stepwatch.alerts.notify.outbox import check_receivers, notify
from stepwatch.alerts.process.handle import RulesProcessError
from stepwatch.consumer.dead_letters import evict
from stepwatch.errors import StepwatchError, UnavailableError
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.server.lake import Lake
from stepwatch.settings import Settings, http_url, split_address
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.database import Store, first_line
from stepwatch.web.api.status import Task

log = logging.getLogger(__name__)

# At a stop, how long a pass that is under way may take, and then the saving of the rules' state.
_LAST_PASS_SECONDS, _LAST_SAVE_SECONDS = 2, 10


@dataclass
class _Job:
    name: str
    seconds: float
    work: Callable[[], object]
    lock: threading.Lock = field(default_factory=threading.Lock)
    problem: str | None = None
    failures: int = 0
    retry_seconds: float = 0
    succeeded_at: datetime | None = None
    duration_seconds: float | None = None


class Schedule:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._alerts = LiveAlerts(store, settings.alerts)
        self._store, self._settings = store, settings.alerts
        self._public_url = settings.public_url or http_url(*split_address(settings.http))
        self._rolling = _Job(
            "rollups", settings.rollup_seconds, lambda: refresh_rollups(store, datetime.now(UTC))
        )
        self._evaluating = _Job(
            "alerts", settings.alert_seconds, lambda: self._alerts.run_pass(datetime.now(UTC))
        )
        self._querying = _Job(
            "sql_rules",
            settings.alert_seconds,
            lambda: self._alerts.run_sql_rules(datetime.now(UTC)),
        )
        self._retention = Retention(store)
        self._ages = ages = Ages(
            *(settings.archive_detail_days, settings.archive_steps_days),
            *(settings.delete_detail_days, settings.delete_steps_days),
            archive_after_mb=settings.archive_after_mb,
        )
        retaining = _Job(
            "retention",
            settings.retention_seconds,
            lambda: self._retention.run(ages, datetime.now(UTC), waits_for_rules=True),
        )
        most_bytes = settings.dead_letters_mb << 20
        self._evicting = _Job("dead_letters", 10, lambda: evict(store, most_bytes))
        self._jobs = [self._rolling, self._evaluating, self._querying, retaining, self._evicting]
        self._notifying = _Job("notifications", 1, lambda: self._notify(self._settings))
        self.lake = Lake(store, settings)
        # Its failure is no `problem`: the consumer is of use without its lake.
        publishing = [_Job("lake", settings.lake_seconds, self.lake.publish)]
        self._all = [*self._jobs, self._notifying, *(publishing if settings.lake else [])]
        self._stopped = threading.Event()

    @property
    def problem(self) -> str | None:
        return next((job.problem for job in (*self._jobs, self._notifying) if job.problem), None)

    def report(self) -> list[Task]:
        """Never waits for a pass."""
        return [
            Task(j.name, j.seconds, j.succeeded_at, j.duration_seconds, j.failures, j.problem)
            for j in self._all
        ]

    def publish_now(self) -> None:
        """Returns when the lake, if there is one, has everything stored so far."""
        self.lake.publish()

    def run_now(self) -> None:
        """Returns when everything stored so far is rolled up and evaluated."""
        with self._rolling.lock:
            refresh_rollups(self._store)
        with self._evaluating.lock:
            try:
                self._evaluate_all()
            except RulesProcessError as error:
                # It may have died long ago, while idle. The caller need not pay for that.
                self._note_failure(self._evaluating, error)
                self._evaluate_all()
            self._evaluating.problem = None
        for job in (self._querying, self._evicting):
            with job.lock:
                job.work()

    def _evaluate_all(self) -> None:
        while self._alerts.run_pass(datetime.now(UTC)):
            pass

    def retain_now(
        self, detail_days: float | None = None, steps_days: float | None = None
    ) -> dict[str, int]:
        """A retention pass, perhaps with other ages for archiving. Returns the rows moved."""
        self.lake.start()
        ages = replace(
            self._ages,
            archive_detail=self._ages.archive_detail if detail_days is None else detail_days,
            archive_steps=self._ages.archive_steps if steps_days is None else steps_days,
        )
        return self._retention.run(ages, datetime.now(UTC))

    def deletion_days(self) -> dict[str, float | None]:
        ages = self._ages
        return {"delete_steps_days": ages.delete_steps, "delete_detail_days": ages.delete_detail}

    def delete_run(self, job: str, run: str) -> None:
        if self.lake.delete_history(job, run):
            return
        # In this order, rollups go on while it waits for a slow pass of the rules.
        with self._evaluating.lock, self._querying.lock, self._rolling.lock:
            self._retention.delete_run(job, run)
            self._alerts.forget_run(job, run)
            refresh_rollups(self._store)

    def save_alerts(self) -> None:
        """For a process about to end. Behind a long pass it gives up, and the last save stands."""
        if self._evaluating.lock.acquire(timeout=_LAST_PASS_SECONDS):
            try:
                self._alerts.save()
            except UnavailableError as error:
                log.warning("the rules' state is not saved, so a restart will be slower: %s", error)
            finally:
                self._evaluating.lock.release()

    def notify_now(self) -> None:
        """For a process that will not be there later, so it waits for no group to gather."""
        check_receivers(self._settings.notify)
        self._notify(self._settings.model_copy(update={"group_seconds": 0}))

    def _notify(self, settings: AlertSettings) -> None:
        notify(self._store, settings, datetime.now(UTC), self._public_url)

    @contextmanager
    def running(self) -> Iterator[None]:
        """From here on the built-in rules work in a process of their own.

        Leaving ends that process, and hardly waits for a job: closing the store interrupts it.
        """
        with self._evaluating.lock:
            self._alerts = LiveAlerts(
                self._store, self._settings, start=start_in_process(self._store)
            )
            self._alerts.save_start()
        # It warns whenever a pass outlasts its interval, which here is no fault.
        logging.getLogger("apscheduler").setLevel(logging.ERROR)
        self._alerts.drop_removed_rules(datetime.now(UTC))
        jobs = self._all
        executors = {"default": ThreadPoolExecutor(len(jobs))}
        scheduler = BackgroundScheduler(timezone=UTC, executors=executors)
        for job in jobs:
            scheduler.add_job(
                self._tick,
                "interval",
                [job, scheduler],
                id=job.name,
                seconds=job.seconds,
                next_run_time=datetime.now(UTC),
                misfire_grace_time=None,
            )
        scheduler.start()
        threading.Thread(target=self._follow_clock, args=[scheduler], daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()
            scheduler.shutdown(wait=False)
            self.lake.close()
            giving_up = threading.Timer(_LAST_PASS_SECONDS + _LAST_SAVE_SECONDS, self._alerts.close)
            giving_up.start()
            try:
                self.save_alerts()
            finally:
                giving_up.cancel()
                self._alerts.close()

    def _follow_clock(self, scheduler: BackgroundScheduler) -> None:
        """The scheduler goes by the wall clock, and would pause for as long as that is set back."""
        while not self._stopped.wait(1):
            now = datetime.now(UTC)
            for job in scheduler.get_jobs():
                if job.next_run_time > now + 2 * job.trigger.interval:
                    job.modify(next_run_time=now)

    def _tick(self, job: _Job, scheduler: BackgroundScheduler) -> None:
        began = time.monotonic()
        try:
            with job.lock:
                job.work()
        except Exception as error:
            self._note_failure(job, error)
            # The failure shows in /readyz, so it must not outlive its cause by a whole interval.
            job.retry_seconds = min(2 * job.retry_seconds or 1, job.seconds)
            if job.retry_seconds < job.seconds and not self._stopped.is_set():
                retry_at = datetime.now(UTC) + timedelta(seconds=job.retry_seconds)
                scheduler.modify_job(job.name, next_run_time=retry_at)
        else:
            job.retry_seconds = 0
            job.problem, job.succeeded_at = None, datetime.now(UTC)
        job.duration_seconds = time.monotonic() - began

    def _note_failure(self, job: _Job, error: Exception) -> None:
        problem = f"the {job.name} job failed: {first_line(error)}"
        if problem != job.problem and not self._stopped.is_set():
            log.error(problem, exc_info=not isinstance(error, StepwatchError))
        job.problem = problem
        job.failures += 1
