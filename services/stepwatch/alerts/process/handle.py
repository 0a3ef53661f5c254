"""The consumer's side: it starts the rules process, answers its look-ups, and ends it."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from multiprocessing import Pipe
from typing import Any

from stepwatch.alerts.database import Database
from stepwatch.alerts.passes import Outcome, Setup
from stepwatch.alerts.process.messages import Call, Failed, Logged, Lookup, Returned
from stepwatch.errors import UnavailableError

MODULE = "stepwatch.alerts.process"
_WATCH_SECONDS = 0.2


class RulesProcessError(UnavailableError):
    """The process could not start, ended, failed or hung. Nothing of its pass was stored."""


class RulesProcess:
    """A `Runner` in a child process. Any call may raise `RulesProcessError`.

    The child is killed if it keeps a call waiting for `silent_seconds` without a message, or as
    soon as `is_wanted` turns false: a call holds a cursor, for which closing the store would wait.
    """

    def __init__(self, setup: Setup, silent_seconds: float, is_wanted: Callable[[], bool]) -> None:
        self._setup: Setup | None = setup
        self._silent_seconds, self._is_wanted = silent_seconds, is_wanted
        self._waiting_since: float | None = None
        self._killed_for: UnavailableError | None = None
        self._closed = threading.Event()
        try:
            self._connection, theirs = Pipe()
            with theirs:
                self._process = _start(theirs.fileno())
        except OSError as error:
            raise RulesProcessError(f"cannot start the rules process: {error}") from error
        threading.Thread(target=self._watch, name="rules-watchdog", daemon=True).start()

    def run_pass(self, db: Database, now: datetime, adopting_seconds: float) -> Outcome:
        outcome: Outcome = self._call(Call("run_pass", (now, adopting_seconds)), db)
        return outcome

    def save(self) -> None:
        self._call(Call("save", ()))

    def forget_run(self, job: str, run: str) -> None:
        self._call(Call("forget_run", (job, run)))

    def close(self) -> None:
        self._closed.set()
        self._kill(UnavailableError("the rules process was stopped"))
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()

    def _call(self, call: Call, db: Database | None = None) -> Any:
        with self._waiting():
            if self._setup is not None:
                self._connection.send(self._setup)
                self._setup = None
            self._connection.send(call)
        while True:
            with self._waiting():
                message = self._connection.recv()
            match message:
                case Returned(value):
                    return value
                case Failed(reason):
                    raise RulesProcessError(f"the rules process failed: {reason}")
                case Lookup() if db is not None:
                    result = _look_up(db, message)
                    with self._waiting():
                        self._connection.send(result)
                    del result
                case Logged(logger, level, text):
                    logging.getLogger(logger).log(level, "%s", text)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._waiting_since = time.monotonic()
        try:
            yield
        except (EOFError, OSError) as error:
            status = self._process.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise self._killed_for or RulesProcessError(f"the rules process {how}") from error
        finally:
            self._waiting_since = None

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            if (since := self._waiting_since) is None:
                continue
            if not self._is_wanted():
                self._kill(UnavailableError("the store is closed"))
            elif time.monotonic() - since > self._silent_seconds:
                silence = f"gave no answer for {self._silent_seconds:g} s, and was killed"
                self._kill(RulesProcessError(f"the rules process {silence}"))

    def _kill(self, reason: UnavailableError) -> None:
        self._killed_for = self._killed_for or reason
        self._process.kill()


def _start(descriptor: int) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-m", MODULE, str(descriptor)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=[descriptor],
        # The same code as ours, wherever that came from, and no idle thread for each core.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        # Out of reach of Ctrl-C, even while it starts.
        process_group=0,
    )


def _look_up(db: Database, lookup: Lookup) -> object:
    for name, table in lookup.tables.items():
        db.register(name, table)
    if lookup.as_arrow:
        return db.sql(lookup.sql, params=lookup.params).to_arrow_table()
    return db.execute(lookup.sql, lookup.params).fetchall()
