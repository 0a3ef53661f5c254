"""Runs a command as its parent. No fault of ours may end it or change its exit."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from stepwatch.client.options import read_options
from stepwatch.client.supervise.environment import describe_launch
from stepwatch.client.supervise.exits import Exit
from stepwatch.client.supervise.naming import SHELLS, name_job, read_given_names
from stepwatch.client.supervise.observer import Observer
from stepwatch.client.supervise.oom_kills import OomKills
from stepwatch.client.supervise.registry import is_alive
from stepwatch.client.supervise.signals import Signals, pass_on
from stepwatch.client.supervise.startup import folder
from stepwatch.client.warn import warn_once

_TICK_SECONDS = 0.2
_NOT_FOUND, _CANNOT_RUN = 127, 126
_FROM_SCHEDULERS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def supervise(command: Sequence[str]) -> int:
    """Returns the command's exit code, or minus the signal that killed it."""
    signals = Signals()
    root = _make_folder()
    try:
        return Supervisor(command, signals, root).run()
    finally:
        signals.close()
        if root is not None:
            shutil.rmtree(root, ignore_errors=True)


def _make_folder() -> str | None:
    """None if the command is not to be watched from here."""
    if folder.OWN is not None and Path(folder.OWN).is_dir():
        # Under another `stepwatch run`, which watches all that it starts.
        return None
    try:
        root = tempfile.mkdtemp(prefix="stepwatch-run-")
        Path(folder.name_folder(root)).mkdir()
    except OSError as error:
        warn_once("folder", f"the command runs unwatched, for lack of a temporary folder: {error}")
        return None
    return root


class Supervisor:
    def __init__(self, command: Sequence[str], signals: Signals, root: str | None) -> None:
        self._command, self._signals, self._root = command, signals, root
        self._observer: Observer | None = None
        self._children_by_signal: dict[int, tuple[list[int], bool]] = {}
        """Those of a shell when each signal came, and whether it came to the whole group."""

    def run(self) -> int:
        env, root = dict(os.environ), self._root
        options = read_options(job=read_given_names().get("job") or name_job(self._command))
        if root is not None:
            env.pop(folder.PARENT, None)
            env |= describe_launch(options, root)
        oom_kills = OomKills()
        try:
            process = _start(self._command, env)
        except OSError as error:
            return _explain(self._command[0], error)
        self._signals.start_witness(process.pid, root or "")
        if root is not None:
            try:
                place = folder.name_folder(root)
                self._observer = Observer(options, self._command, process.pid, place, oom_kills)
            except Exception as error:
                warn_once("observer", f"the command's end will not be reported: {error!r}")
        while (returncode := process.poll()) is None:
            self._observe(Observer.tick)
            self._pass_next_signal([process.pid])
            _reap_orphans(process.pid)
        if -returncode in _FROM_SCHEDULERS:
            self._wait_for_orphans(-returncode)
        self._signals.close()
        self._observe(lambda observer: observer.finish(Exit.of(returncode)))
        self._observe(Observer.close)
        return returncode

    def _pass_next_signal(self, pids: list[int]) -> None:
        if (number := self._signals.wait(_TICK_SECONDS)) is None:
            return
        children = _list_shells_children(pids[0])
        was_sent_to_group = self._signals.was_sent_to_group(number)
        self._children_by_signal[number] = (children, was_sent_to_group)
        if number == signal.SIGTERM:
            self._observe(Observer.note_sigterm)
        for pid in pids:
            pass_on(number, pid, was_sent_to_group)
        if number == signal.SIGTSTP:
            self._signals.suspend()

    def _wait_for_orphans(self, number: int) -> None:
        """A shell with no trap dies of the scheduler's signal, and never tells the job under it."""
        children, was_sent_to_group = self._children_by_signal.get(number, ([], False))
        for pid in children:
            pass_on(number, pid, was_sent_to_group)
        while children := list(filter(is_alive, children)):
            self._observe(Observer.tick)
            self._pass_next_signal(children)

    def _observe(self, work: Callable[[Observer], None]) -> None:
        try:
            if self._observer is not None:
                work(self._observer)
        except Exception as error:
            warn_once("observer", f"a fault in watching the command: {error!r}")


def _start(command: Sequence[str], env: dict[str, str]) -> "subprocess.Popen[bytes]":
    """It inherits our terminal, our process group and the files that we were given."""
    try:
        return subprocess.Popen(command, env=env, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # As in a shell, a script needs no `#!` line.
    script = shutil.which(command[0]) or command[0]
    return subprocess.Popen(["/bin/sh", script, *command[1:]], env=env, close_fds=False)


def _explain(program: str, error: OSError) -> int:
    is_missing = isinstance(error, FileNotFoundError)
    reason = error.strerror
    if is_missing:
        reason = "its interpreter was not found" if shutil.which(program) else "command not found"
    if program.endswith(".py") and Path(program).is_file():
        reason = f"{reason}; try `stepwatch run -- python {program}`"
    print(f"stepwatch: {program}: {reason}", file=sys.stderr)
    return _NOT_FOUND if is_missing else _CANNOT_RUN


def _list_shells_children(pid: int) -> list[int]:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if Path(process.exe()).name in SHELLS:
            return [child.pid for child in process.children()]
    return []


def _reap_orphans(command_pid: int) -> None:
    """The first process of a container inherits them."""
    if os.getpid() == 1:
        with suppress(OSError):
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            while (ended := os.waitid(os.P_ALL, 0, flags)) and ended.si_pid != command_pid:
                os.waitpid(ended.si_pid, 0)
