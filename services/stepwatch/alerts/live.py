"""Live passes: the built-in rules over what ingest has stored, and users' SQL rules apart."""

import logging
import time
from collections.abc import Callable
from datetime import datetime

from duckdb import DuckDBPyConnection

from stepwatch.alert_settings import OWN_JOB, RULE_FAILED, AlertSettings, Rules
from stepwatch.alerts.arrivals import Arrivals
from stepwatch.alerts.contract import Finding, Key, Rule
from stepwatch.alerts.episodes import Episodes
from stepwatch.alerts.evaluator import Evaluator
from stepwatch.alerts.rules import make_built_in_rules, make_sql_rules
from stepwatch.alerts.state_file import StateFile
from stepwatch.store.database import Store

log = logging.getLogger(__name__)

SAVE_EVERY_SECONDS = 120
# A large fleet's state is saved less often, so that saving takes no more than this share of time.
_SAVING_SHARE = 0.02
_ADOPTING_SECONDS = 4

# When the store was made. A backup shares it, and `Arrivals` tells that apart by its progress.
_STORE_ID = "SELECT min(applied_at)::VARCHAR FROM internal.migrations"
_OPEN_RULES = "SELECT DISTINCT rule FROM alerts WHERE state <> 'resolved'"


class _Placeholder(Rule):
    """For alerts that no rule makes: those of a rule's failure, or of a rule that is gone."""

    def __init__(self, name: str) -> None:
        self.name = name


_FAILURES = _Placeholder(RULE_FAILED)


class LiveAlerts:
    """Runs beside ingest. `run_sql_rules` may run beside the rest, but nothing beside itself."""

    def __init__(
        self, store: Store, settings: AlertSettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._store = store
        self._settings = settings
        self._clock = clock
        self._next_save = clock() + SAVE_EVERY_SECONDS
        with store.cursor() as db:
            [(store_id,)] = db.execute(_STORE_ID).fetchall()
        self._file = StateFile(store.folder, settings, store_id)
        self._sql_rules = make_sql_rules(settings, store)
        self._start_over()

    def _start_over(self) -> None:
        self._evaluator = Evaluator(make_built_in_rules(self._settings), self._settings)
        self._arrivals = Arrivals(self._evaluator, self._file)

    def run(self, now: datetime) -> None:
        """Judge all that is stored, in as many passes as that takes."""
        while self.run_pass(now):
            pass
        self.run_sql_rules(now)

    def run_pass(self, now: datetime) -> int:
        """Judge the followed workers, and adopt others for a few seconds. Returns how many wait."""
        began, evaluator = self._clock(), self._evaluator
        saving = began >= self._next_save
        # A save takes the place of most of the adopting, so that the pass is no longer for it.
        deadline = began + (0 if saving else _ADOPTING_SECONDS)
        try:
            with self._store.transaction() as db:
                episodes = Episodes.load(db, [*evaluator.rules, _FAILURES])
                arrivals = self._arrivals.read(db, now, lambda: self._clock() < deadline)
                for batch, was_evaluated in self._store.turns.between(arrivals):
                    evaluator.feed(db, now, episodes, batch, was_evaluated)
                _finish(db, now, evaluator, episodes)
        except BaseException:
            # It has seen points that the store still counts as new.
            self._start_over()
            raise
        self._arrivals.forget_idle(now)
        if saving:
            self.save()
        return self._arrivals.waiting

    def run_sql_rules(self, now: datetime) -> None:
        """Each commits alone, so that a slow one holds back no other's alerts for longer."""
        for rule in self._sql_rules:
            with self._store.transaction() as db:
                episodes = Episodes.load(db, [rule, _FAILURES])
                _finish(db, now, Evaluator([rule], self._settings), episodes)

    def save(self) -> None:
        """Keep the rules' state for the next process. It needs no store, and no pass may run."""
        began = self._clock()
        self._arrivals.save(self._store.turns.between)
        ended = self._clock()
        self._next_save = ended + max(SAVE_EVERY_SECONDS, (ended - began) / _SAVING_SHARE)

    def forget_run(self, job: str, run: str) -> None:
        """So that a deleted run is judged afresh if it is imported again. No pass may run."""
        self._arrivals.forget_run(job, run)
        self.save()

    def drop_removed_rules(self, now: datetime) -> None:
        """Resolve what is open of rules that are gone or turned off. Only a server knows that."""
        rules = {rule.name: rule for rule in (*self._evaluator.rules, *self._sql_rules)}

        def is_on(name: str, settings: Rules) -> bool:
            return name in rules and rules[name].is_on(settings)

        with self._store.transaction() as db:
            names = [name for (name,) in db.execute(_OPEN_RULES).fetchall()]
            episodes = Episodes.load(db, [rules.get(name) or _Placeholder(name) for name in names])
            for key in [key for alerts in episodes.open.values() for key in alerts]:
                name = key.run if key.rule == RULE_FAILED else key.rule
                if not is_on(name, self._evaluator.settings_for(key.job)):
                    episodes.apply(Finding(key, "quiet", now.timestamp()))
            episodes.save(db)


def _finish(
    db: DuckDBPyConnection, now: datetime, evaluator: Evaluator, episodes: Episodes
) -> None:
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
    episodes.save(db)
