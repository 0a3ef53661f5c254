"""Runs rules, keeps their state, and applies what they find. It knows no rule by name."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache

import duckdb

from stepwatch.alert_settings import AlertSettings, Rules
from stepwatch.alerts.contract import Batch, Context, Finding, Replay, Rule, RuleState, Worker
from stepwatch.alerts.database import Database, Write
from stepwatch.alerts.ended_workers import end_alerts
from stepwatch.alerts.episodes import Episodes
from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.store.database import first_line

log = logging.getLogger(__name__)


class Evaluator:
    def __init__(
        self, rules: Sequence[Rule], settings: AlertSettings, replay: Replay | None = None
    ) -> None:
        self.rules = rules
        self.states: dict[str, RuleState] = {rule.name: {} for rule in rules}
        self.failures: dict[str, str] = {}
        """Why each failing rule last failed. The caller empties it."""
        self.settings_for: Callable[[str], Rules] = lru_cache(4096)(settings.for_job)
        self._replay = replay
        self._writes: list[Write] = []

    def feed(self, db: Database, now: datetime, episodes: Episodes, batch: Batch) -> None:
        for rule in self.rules:
            with self._guarded(rule):
                context = self._make_context(db, now, episodes, rule)
                findings = rule.feed(batch, self.states[rule.name], context)
                self._apply(rule, findings, None if batch.is_history else episodes)

    def check(self, db: Database, now: datetime, episodes: Episodes) -> None:
        for rule in self.rules:
            with self._guarded(rule):
                self._apply(rule, rule.check(self._make_context(db, now, episodes, rule)), episodes)
        end_alerts(db, self.rules, episodes, None if self._replay else now)

    def take_writes(self) -> list[Write]:
        """Those that the rules have asked for since the last call."""
        writes, self._writes = self._writes, []
        return writes

    def forget(self, workers: Collection[Worker], kept_runs: Collection[tuple[str, str]]) -> None:
        """Drops the state of those workers, and of every run but those."""
        for state in self.states.values():
            for key in [key for key in state if key[:3] in workers or key[:2] not in kept_runs]:
                del state[key]

    def _make_context(self, db: Database, now: datetime, episodes: Episodes, rule: Rule) -> Context:
        alerts = episodes.open[rule.name]
        return Context(db, now, self.settings_for, alerts, self._replay, self._writes)

    def _apply(self, rule: Rule, findings: Iterable[Finding], episodes: Episodes | None) -> None:
        for finding in findings:
            if episodes and rule.is_on(self.settings_for(finding.key.job)):
                episodes.apply(finding)

    @contextmanager
    def _guarded(self, rule: Rule) -> Iterator[None]:
        """A rule's failure is noted, and stops no other. The store's own failures pass through."""
        try:
            yield
        except (duckdb.Error, UnavailableError):
            raise
        except Exception as error:
            if rule.name not in self.failures and not isinstance(error, BadInputError):
                log.error("a fault in Stepwatch, in the rule %s", rule.name, exc_info=error)
            self.failures.setdefault(rule.name, first_line(error) or repr(error))
