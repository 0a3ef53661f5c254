"""Live passes: the built-in rules over what ingest has stored, and users' SQL rules apart."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime

from stepwatch.alert_settings import RULE_FAILED, AlertSettings, Rules
from stepwatch.alerts.arrivals import ReadLimits
from stepwatch.alerts.contract import Finding
from stepwatch.alerts.database import Database, Write
from stepwatch.alerts.episodes import Episodes
from stepwatch.alerts.evaluator import Evaluator
from stepwatch.alerts.passes import (
    BuiltInRules,
    Placeholder,
    Runner,
    Setup,
    finish_pass,
    load_episodes,
)
from stepwatch.alerts.process.handle import RulesProcess, RulesProcessError
from stepwatch.alerts.rules import make_built_in_rules, make_sql_rules
from stepwatch.alerts.state_file import Saved, StateFile
from stepwatch.errors import UnavailableError
from stepwatch.store.database import Store

log = logging.getLogger(__name__)

SAVE_EVERY_SECONDS = 120
# A large fleet's state is saved less often, so that saving takes no more than this share of time.
_SAVING_SHARE = 0.02
_LONGEST_PAUSE_SECONDS = 60
_MOST_DOUBLINGS = 6

# When the store was made. A backup shares it, and `Arrivals` tells that apart by its progress.
_STORE_ID = "SELECT min(applied_at)::VARCHAR FROM internal.migrations"
_OPEN_RULES = "SELECT DISTINCT rule FROM alerts WHERE state <> 'resolved'"
_HAS_DATA = """
    SELECT EXISTS (FROM internal.workers) OR EXISTS (FROM internal.letters) OR EXISTS (FROM drops)
        OR EXISTS (FROM alerts)"""

Start = Callable[[Setup, int], Runner]
"""Starts the built-in rules. It is told how many of their processes have failed in a row."""


def start_here(setup: Setup, failures: int) -> Runner:
    return BuiltInRules(setup)


def start_in_process(store: Store, silent_seconds: float = 60) -> Start:
    """After each failure a process may be silent for twice as long, since it may only be slow."""
    return lambda setup, failures: RulesProcess(
        setup, silent_seconds * 2 ** min(failures, _MOST_DOUBLINGS), lambda: store.is_open
    )


class LiveAlerts:
    """Runs beside ingest, one call at a time. `run_sql_rules` and `close` may run beside another.

    A pass only reads until the rules are done. Then its progress and its episodes commit together,
    so a pass that fails at any point is done again in full, by new rules, from the saved state.
    """

    def __init__(
        self,
        store: Store,
        settings: AlertSettings,
        clock: Callable[[], float] = time.monotonic,
        start: Start = start_here,
        limits: ReadLimits | None = None,
    ) -> None:
        self._store, self._settings, self._clock, self._start = store, settings, clock, start
        self._next_save = clock() + SAVE_EVERY_SECONDS
        with store.cursor() as db:
            [(store_id,)] = db.execute(_STORE_ID).fetchall()
        self._file = StateFile(store.folder, settings, store_id)
        self._setup = Setup(settings, self._file, limits or ReadLimits())
        self._sql_rules = make_sql_rules(settings, store)
        self._runner: Runner | None = None
        self._starting = threading.Lock()
        self._refusal, self._refused_until, self._failures = "", -float("inf"), 0
        self._is_closed = False

    def run(self, now: datetime) -> None:
        """Evaluate all that is stored, in as many passes as that takes."""
        while self.run_pass(now):
            pass
        self.run_sql_rules(now)

    def run_pass(self, now: datetime) -> int:
        """Evaluate the followed workers, and adopt others for a while. Returns how many wait."""
        if self._runner is None and not self._has_data():
            return 0
        saving = self._clock() >= self._next_save
        with self._running() as runner, self._store.transaction() as db:
            # A save takes the place of most of the adopting, so that the pass is no longer for it.
            outcome = runner.run_pass(db, now, 0 if saving else self._setup.limits.adopting_seconds)
            _write(db, outcome.writes)
        if saving:
            self.save()
        self._failures = 0
        return outcome.waiting

    def run_sql_rules(self, now: datetime) -> None:
        """Each commits alone, so that a slow one holds back no other's alerts for longer."""
        for rule in self._sql_rules:
            evaluator = Evaluator([rule], self._settings)
            with self._store.transaction() as db:
                _write(db, finish_pass(db, now, evaluator, load_episodes(db, evaluator)))

    def save(self) -> None:
        """Keep the rules' state for the next start."""
        if self._runner is None:
            return
        began = self._clock()
        with self._running() as runner:
            runner.save()
        ended = self._clock()
        self._next_save = ended + max(SAVE_EVERY_SECONDS, (ended - began) / _SAVING_SHARE)

    def save_start(self) -> None:
        """Save an empty state if there is none, from which new workers can be restored exactly."""
        if not self._file.is_ours():
            with self._store.cursor() as db:
                [(batch,)] = db.execute("SELECT batch FROM internal.judged").fetchall()
            self._file.write(Saved(batch, {}, [], {}).split())

    def forget_run(self, job: str, run: str) -> None:
        """So that a deleted run is evaluated afresh if it is imported again."""
        try:
            if self._runner is not None:
                with self._running() as runner:
                    runner.forget_run(job, run)
        except UnavailableError as error:
            log.warning("%s, so its saved state is dropped", error)
        if self._runner is None:
            self._file.remove()

    def drop_removed_rules(self, now: datetime) -> None:
        """Resolve what is open of rules that are gone or turned off. Only a server knows that."""
        built_in = make_built_in_rules(self._settings)
        rules = {rule.name: rule for rule in (*built_in, *self._sql_rules)}
        settings_for = Evaluator(built_in, self._settings).settings_for

        def is_on(name: str, settings: Rules) -> bool:
            return name in rules and rules[name].is_on(settings)

        with self._store.transaction() as db:
            names = [name for (name,) in db.execute(_OPEN_RULES).fetchall()]
            episodes = Episodes.load(db, [rules.get(name) or Placeholder(name) for name in names])
            for key in [key for alerts in episodes.open.values() for key in alerts]:
                name = key.run if key.rule == RULE_FAILED else key.rule
                if not is_on(name, settings_for(key.job)):
                    episodes.apply(Finding(key, "quiet", now.timestamp()))
            _write(db, episodes.list_writes(db))

    def close(self) -> None:
        """Ends the rules without saving. A call that waits for their process fails."""
        with self._starting:
            self._is_closed = True
        self._drop_runner()

    def _has_data(self) -> bool:
        with self._store.cursor() as db:
            return bool(db.execute(_HAS_DATA).fetchall()[0][0])

    @contextmanager
    def _running(self) -> Iterator[Runner]:
        """A process that failed is replaced at once, and then after 1, 2, 4... seconds."""
        if self._clock() < self._refused_until:
            raise UnavailableError(self._refusal)
        try:
            with self._starting:
                if self._is_closed:
                    raise UnavailableError("the rules have been stopped")
                runner = self._runner = self._runner or self._start(self._setup, self._failures)
            yield runner
        except BaseException as error:
            # It may have seen points that the store still counts as new.
            self._drop_runner()
            if isinstance(error, RulesProcessError):
                pause = min(2**self._failures // 2, _LONGEST_PAUSE_SECONDS)
                self._refusal, self._refused_until = str(error), self._clock() + pause
                self._failures += 1
            raise

    def _drop_runner(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()


def _write(db: Database, writes: Iterable[Write]) -> None:
    for sql, tables in writes:
        for name, table in tables.items():
            db.register(name, table)
        db.execute(sql)
