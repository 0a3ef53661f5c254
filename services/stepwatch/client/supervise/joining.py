"""Inside a supervised process: when it becomes a worker, and the one run that it then has.

It joins when it calls `init`, when a framework takes a step, or when it has worked for a while.
"""

import os
import re
import sys
import threading
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from stepwatch.client.adapters import automatic
from stepwatch.client.context.command import describe_command, find_git_commit
from stepwatch.client.ending import describe
from stepwatch.client.measure.gauge import Reading
from stepwatch.client.measure.host import HostGauge
from stepwatch.client.measure.meter import is_higher
from stepwatch.client.measure.pool import Pool
from stepwatch.client.options import Options, read_options
from stepwatch.client.reporter import Reporter
from stepwatch.client.run import Run
from stepwatch.client.supervise.naming import name_run, read_given_names
from stepwatch.client.supervise.oom_kills import OomKills
from stepwatch.client.supervise.registry import Membership
from stepwatch.client.supervise.startup import folder
from stepwatch.client.warn import warn_once
from stepwatch.wire.frames import remove_source
from stepwatch.wire.v1.payload_pb2 import STATUS_FINISHED, Heartbeat

_POLL_SECONDS = 0.5
# What a data loader, a process pool or subprocess raises when its child has been killed.
_LOST_CHILD = re.compile(r"killed|SIGKILL|abruptly|exited unexpectedly", re.IGNORECASE)


class SupervisedReporter(Reporter):
    """Shows each heartbeat to the supervisor, which repeats the last with the exit code."""

    def __init__(self, membership: Membership, options: Options, tags: dict[str, str]) -> None:
        self._membership, self._oom_kills = membership, OomKills()
        earlier, pool = HostGauge().read(may_reset=False), Pool()
        super().__init__(options, tags)
        # The meter starts from now, and the highest mark so far may be that of loading a model.
        pool.read()
        limit = min(filter(None, (earlier.limit_bytes, pool.least_limit_bytes)), default=None)
        reading = Reading("host", earlier.peak_bytes, earlier.held_bytes, limit, "sampled")
        if is_higher(reading, earlier.held_bytes):
            self._add_sample([reading])

    def _heartbeat(self) -> Heartbeat | None:
        membership, has_ended = self._membership, self._ending is not None
        if (heartbeat := super()._heartbeat()) is None or membership.is_replaced():
            return None
        heartbeat.started_at_micros = membership.heartbeat.started_at_micros
        self._oom_kills.read()
        if _LOST_CHILD.search(heartbeat.error) and self._oom_kills.claim():
            heartbeat.error += "\nThe kernel killed one of its processes, out of memory"
        membership.update(heartbeat, has_ended=has_ended)
        return heartbeat


class _Process:
    """A forked child gets a new one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.run: Run | None = None
        self.membership: Membership | None = None
        self.asked_for: Options | None = None
        self.is_settled = False
        """Whether `run` is the answer to the adapters from now on."""
        self.inits = 0

    def open(self, options: Options, tags: dict[str, str], membership: Membership) -> Run:
        earlier = None if self.inits else self.run
        if earlier is not None:
            earlier.close()
        folder.announce()
        self.membership, self.asked_for = membership, options
        named = replace(options, origin=membership.origin)
        self.run = Run(named, tags, partial(SupervisedReporter, membership))
        return self.run


_process = _Process()


def find_steps() -> None:
    automatic.install(get_run)


def get_run() -> Run | None:
    """For the adapters, at every step. The first call makes this process a worker."""
    process = _process
    if not process.is_settled:
        with process.lock:
            if not process.is_settled:
                try:
                    _join_by_step(process)
                except Exception as error:
                    warn_once("join", f"this process cannot report its steps: {error!r}")
                process.is_settled = True
    return process.run


def _join_by_step(process: _Process) -> None:
    if _is_data_loader():
        return
    options, membership = _read_options({}), process.membership
    # A script may set its rank, or its launcher's variables, long after it has started.
    if process.run and membership and process.asked_for == options and not membership.is_replaced():
        membership.update(is_provisional=False)
    else:
        process.open(options, {}, Membership(folder.OWN, options))


def join_by_init(arguments: dict[str, Any], tags: dict[str, str]) -> Run:
    """The program's own run takes the place of any that was opened for it."""
    process = _process
    with process.lock:
        options = _read_options(arguments)
        may_rename = arguments.get("worker") is None
        run = process.open(options, tags, Membership(folder.OWN, options, may_rename=may_rename))
        process.inits += 1
        process.is_settled = True
        return run


def join_by_time(is_copy: bool, is_exiting: threading.Event) -> None:
    """On a thread of its own, which it keeps for as long as another process may take the name.

    A copy of its parent's script joins only as another rank.
    """
    process = _process
    try:
        with process.lock:
            if process.is_settled or is_exiting.is_set():
                return
            options = _read_options({})
            if is_copy and os.environ.get("LOCAL_RANK", "0") == "0":
                return
            membership = Membership(folder.OWN, options, is_provisional=True)
            run = process.open(options, {}, membership)
        while not process.is_settled and not is_exiting.wait(_POLL_SECONDS):
            if membership.is_replaced():
                run.close()
                return
    except Exception as error:
        warn_once("join", f"this process cannot report its memory: {error!r}")


def leave_ending(error: BaseException | None, is_rank: bool) -> None:
    """At exit, for a process that never joined, or that crashed after its run had finished.

    The supervisor sends it, since some versions of Python start no thread by now.
    """
    membership, options = _process.membership, _process.asked_for or _read_options({})
    if membership is None or membership.is_replaced():
        membership = Membership(folder.OWN, options, is_worker=is_rank)
        heartbeat = membership.heartbeat
        heartbeat.command = describe_command(sys.orig_argv, options.with_source)
        heartbeat.git_commit = find_git_commit(sys.argv[0], Path(), os.environ)
    elif error is None or (heartbeat := membership.heartbeat).status != STATUS_FINISHED:
        return
    ending = describe(error)
    if not options.with_source:
        ending = replace(ending, traceback=remove_source(ending.traceback))
    heartbeat.MergeFrom(Heartbeat(at_micros=time.time_ns() // 1000, **asdict(ending)))
    membership.update(heartbeat, has_ended=True, is_sent=False)


def _read_options(arguments: dict[str, Any]) -> Options:
    if arguments.get("run") in (None, "") and "run" not in read_given_names():
        arguments = arguments | {"run": name_run(os.environ, _process.inits)}
    return read_options(**arguments)


def _is_data_loader() -> bool:
    find_worker = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return find_worker is not None and find_worker() is not None


def _after_fork() -> None:
    """The child of a program that called `init` goes on with that run, as it would unsupervised."""
    global _process
    parents, _process = _process, _Process()
    if parents.inits:
        _process.run, _process.is_settled, _process.inits = parents.run, True, parents.inits


os.register_at_fork(after_in_child=_after_fork)
