"""The scheduled jobs. Each works from stored progress, so a missed tick loses nothing."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime

from apscheduler.schedulers.background import BackgroundScheduler

from stepwatch.alerts.evaluate import evaluate_alerts
from stepwatch.alerts.non_finite import evaluate_non_finite
from stepwatch.errors import UnavailableError
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.settings import Settings
from stepwatch.store.database import Store, first_line

log = logging.getLogger(__name__)


@dataclass
class _Job:
    name: str
    seconds: float
    work: Callable[[Store], None]
    lock: threading.Lock = field(default_factory=threading.Lock)
    problem: str | None = None


class Schedule:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._jobs = [
            _Job("memory_growth", settings.alert_seconds, evaluate_alerts),
            _Job("non_finite", settings.alert_seconds, evaluate_non_finite),
            _Job("rollups", settings.rollup_seconds, refresh_rollups),
        ]
        self._stopped = False

    @property
    def problem(self) -> str | None:
        return next((job.problem for job in self._jobs if job.problem), None)

    def run_now(self) -> None:
        for job in self._jobs:
            with job.lock:
                job.work(self._store)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Leaving does not wait for a pass: closing the store interrupts it."""
        # It warns whenever a pass outlasts its interval, which here is no fault.
        logging.getLogger("apscheduler").setLevel(logging.ERROR)
        scheduler = BackgroundScheduler(timezone=UTC)
        for job in self._jobs:
            scheduler.add_job(
                self._tick,
                "interval",
                [job],
                seconds=job.seconds,
                next_run_time=datetime.now(UTC),
                misfire_grace_time=None,
            )
        scheduler.start()
        try:
            yield
        finally:
            self._stopped = True
            scheduler.shutdown(wait=False)

    def _tick(self, job: _Job) -> None:
        try:
            with job.lock:
                job.work(self._store)
        except Exception as error:
            problem = f"the {job.name} job failed: {first_line(error)}"
            if problem != job.problem and not self._stopped:
                log.error(problem, exc_info=not isinstance(error, UnavailableError))
            job.problem = problem
        else:
            job.problem = None
