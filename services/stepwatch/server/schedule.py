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
from stepwatch.alerts.live import LiveAlerts
from stepwatch.alerts.notify.outbox import check_receivers, notify
from stepwatch.consumer.dead_letters import evict
from stepwatch.errors import UnavailableError
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.settings import Settings, http_url, split_address
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.database import Store, first_line
from stepwatch.web.api.status import Task

log = logging.getLogger(__name__)

_LAST_PASS_SECONDS = 2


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
        self._alerts = alerts = LiveAlerts(store, settings.alerts)
        self._store, self._settings = store, settings.alerts
        self._public_url = settings.public_url or http_url(*split_address(settings.http))
        self._rolling = _Job(
            "rollups", settings.rollup_seconds, lambda: refresh_rollups(store, datetime.now(UTC))
        )
        self._judging = _Job(
            "alerts", settings.alert_seconds, lambda: alerts.run_pass(datetime.now(UTC))
        )
        self._querying = _Job(
            "sql_rules", settings.alert_seconds, lambda: alerts.run_sql_rules(datetime.now(UTC))
        )
        self._retention = Retention(store)
        self._ages = ages = Ages(
            *(settings.archive_detail_days, settings.archive_steps_days),
            *(settings.delete_detail_days, settings.delete_steps_days),
        )
        retaining = _Job(
            "retention",
            settings.retention_seconds,
            lambda: self._retention.run(ages, datetime.now(UTC)),
        )
        most_bytes = settings.dead_letters_mb << 20
        self._evicting = _Job("dead_letters", 10, lambda: evict(store, most_bytes))
        self._jobs = [self._rolling, self._judging, self._querying, retaining, self._evicting]
        self._notifying = _Job("notifications", 1, lambda: self._notify(self._settings))
        self._stopped = threading.Event()

    @property
    def problem(self) -> str | None:
        return next((job.problem for job in (*self._jobs, self._notifying) if job.problem), None)

    def report(self) -> list[Task]:
        """Never waits for a pass."""
        return [
            Task(j.name, j.seconds, j.succeeded_at, j.duration_seconds, j.failures, j.problem)
            for j in (*self._jobs, self._notifying)
        ]

    def run_now(self) -> None:
        """Returns when everything stored so far is rolled up and judged."""
        with self._rolling.lock:
            refresh_rollups(self._store)
        with self._judging.lock:
            while self._alerts.run_pass(datetime.now(UTC)):
                pass
        for job in (self._querying, self._evicting):
            with job.lock:
                job.work()

    def retain_now(
        self, detail_days: float | None = None, steps_days: float | None = None
    ) -> dict[str, int]:
        """A retention pass, perhaps with other ages for archiving. Returns the rows moved."""
        given = {"archive_detail": detail_days, "archive_steps": steps_days}
        ages = replace(self._ages, **{k: days for k, days in given.items() if days is not None})
        return self._retention.run(ages, datetime.now(UTC))

    def delete_run(self, job: str, run: str) -> None:
        with self._rolling.lock, self._judging.lock, self._querying.lock:
            self._retention.delete_run(job, run)
            self._alerts.forget_run(job, run)
            refresh_rollups(self._store)

    def save_alerts(self) -> None:
        """For a process about to end. Behind a long pass it gives up, and the last save stands."""
        if self._judging.lock.acquire(timeout=_LAST_PASS_SECONDS):
            try:
                self._alerts.save()
            finally:
                self._judging.lock.release()

    def notify_now(self) -> None:
        """For a process that will not be there later, so it waits for no group to gather."""
        check_receivers(self._settings.notify)
        self._notify(self._settings.model_copy(update={"group_seconds": 0}))

    def _notify(self, settings: AlertSettings) -> None:
        notify(self._store, settings, datetime.now(UTC), self._public_url)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Leaving hardly waits for a pass: closing the store interrupts it."""
        # It warns whenever a pass outlasts its interval, which here is no fault.
        logging.getLogger("apscheduler").setLevel(logging.ERROR)
        self._alerts.drop_removed_rules(datetime.now(UTC))
        scheduler = BackgroundScheduler(timezone=UTC)
        for job in (*self._jobs, self._notifying):
            # glibc has a heap for each thread, and the rules' state would leave holes in them all.
            scheduler.add_executor(ThreadPoolExecutor(1), job.name)
            scheduler.add_job(
                self._tick,
                "interval",
                [job, scheduler],
                id=job.name,
                executor=job.name,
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
            self.save_alerts()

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
            problem = f"the {job.name} job failed: {first_line(error)}"
            if problem != job.problem and not self._stopped.is_set():
                log.error(problem, exc_info=not isinstance(error, UnavailableError))
            job.problem = problem
            job.failures += 1
            # The failure shows in /readyz, so it must not outlive its cause by a whole interval.
            job.retry_seconds = min(2 * job.retry_seconds or 1, job.seconds)
            if job.retry_seconds < job.seconds and not self._stopped.is_set():
                retry_at = datetime.now(UTC) + timedelta(seconds=job.retry_seconds)
                scheduler.modify_job(job.name, next_run_time=retry_at)
        else:
            job.retry_seconds = 0
            job.problem, job.succeeded_at = None, datetime.now(UTC)
        job.duration_seconds = time.monotonic() - began
