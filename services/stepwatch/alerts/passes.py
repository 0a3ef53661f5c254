"""One live pass: it reads a snapshot, runs the rules, and returns what is to be committed."""

import logging
import time
from datetime import datetime
from typing import NamedTuple, Protocol

from stepwatch.alert_settings import OWN_JOB, RULE_FAILED, AlertSettings
from stepwatch.alerts.arrivals import Arrivals, ReadLimits
from stepwatch.alerts.contract import Alert, Finding, Key, Rule
from stepwatch.alerts.database import Database, Write
from stepwatch.alerts.episodes import Episodes
from stepwatch.alerts.evaluator import Evaluator
from stepwatch.alerts.rules import make_built_in_rules
from stepwatch.alerts.state_file import StateFile

log = logging.getLogger(__name__)


class Placeholder(Rule):
    """For alerts that no rule makes: those of a rule's failure, or of a rule that is gone."""

    def __init__(self, name: str) -> None:
        self.name = name


_FAILURES = Placeholder(RULE_FAILED)


class Setup(NamedTuple):
    """All that the built-in rules start from. It can be sent to another process."""

    settings: AlertSettings
    file: StateFile
    limits: ReadLimits


class Outcome(NamedTuple):
    writes: list[Write]
    """The pass's progress and its episodes."""
    waiting: int
    """How many workers it left for the next pass."""


class Runner(Protocol):
    """The built-in rules with their state, in this process or in another. One call at a time.

    Close it after any error, or if an outcome was not committed: its state is ahead of the store.
    """

    def run_pass(self, db: Database, now: datetime, adopting_seconds: float) -> Outcome:
        """Evaluate the followed workers, and adopt others for about that long."""

    def save(self) -> None:
        """Keep the state for the next runner."""

    def forget_run(self, job: str, run: str) -> None:
        """Drop the run from the state, and from what was saved."""

    def close(self) -> None:
        """Any thread may call it, at any time."""


class BuiltInRules:
    """The `Runner` that does the work."""

    def __init__(self, setup: Setup) -> None:
        self._evaluator = Evaluator(make_built_in_rules(setup.settings), setup.settings)
        self._arrivals = Arrivals(self._evaluator, setup.file, setup.limits)
        self._open_alerts: list[Alert] = []

    def run_pass(self, db: Database, now: datetime, adopting_seconds: float) -> Outcome:
        deadline, evaluator = time.monotonic() + adopting_seconds, self._evaluator
        episodes = load_episodes(db, evaluator)
        for batch in self._arrivals.read(db, now, lambda: time.monotonic() < deadline):
            evaluator.feed(db, now, episodes, batch)
        writes = [*self._arrivals.writes, *finish_pass(db, now, evaluator, episodes)]
        self._arrivals.forget_idle(now)
        self._open_alerts = episodes.list_open()
        return Outcome(writes, self._arrivals.waiting)

    def save(self) -> None:
        self._arrivals.save(self._open_alerts)

    def forget_run(self, job: str, run: str) -> None:
        self._arrivals.forget_run(job, run)
        self._arrivals.save(self._open_alerts)

    def close(self) -> None:
        """It holds only memory."""


def load_episodes(db: Database, evaluator: Evaluator) -> Episodes:
    return Episodes.load(db, [*evaluator.rules, _FAILURES])


def finish_pass(
    db: Database, now: datetime, evaluator: Evaluator, episodes: Episodes
) -> list[Write]:
    """Run the rules' checks, and raise or end an alert for each rule's own failure."""
    evaluator.check(db, now, episodes)
    for rule in evaluator.rules:
        key = Key(OWN_JOB, rule.name, None, None, None, RULE_FAILED)
        if (reason := evaluator.failures.pop(rule.name, None)) is None:
            episodes.apply(Finding(key, "quiet", now.timestamp()))
            continue
        summary = f"The rule {rule.name} is failing: {reason}"
        if key not in episodes.open[RULE_FAILED]:
            log.error(summary)
        episodes.apply(Finding(key, "firing", now.timestamp(), summary=summary))
    return [*evaluator.take_writes(), *episodes.list_writes(db)]
