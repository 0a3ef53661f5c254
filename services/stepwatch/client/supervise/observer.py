"""Decides who speaks for the command: its own processes, or the samples taken from outside."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from stepwatch.client.options import Options
from stepwatch.client.supervise.exits import Exit, conclude
from stepwatch.client.supervise.naming import is_python
from stepwatch.client.supervise.oom_kills import OomKills
from stepwatch.client.supervise.outside import Outside
from stepwatch.client.supervise.sending import Channels
from stepwatch.client.supervise.startup.programs import PROGRAM, find_role, find_script
from stepwatch.client.supervise.workers import Workers
from stepwatch.client.warn import warn_once
from stepwatch.wire.v1.payload_pb2 import STATUS_FINISHED, Heartbeat

# A shell script gets this long to reach its next Python program.
_WITHOUT_PYTHON_SECONDS = 5.0
# A job that still runs long after any scheduler's grace period has ignored SIGTERM.
_IGNORED_SECONDS = 600
_CLOSE_SECONDS = 4


class Observer:
    def __init__(
        self, options: Options, command: Sequence[str], pid: int, folder: str, oom_kills: OomKills
    ) -> None:
        self._pid, self._oom_kills = pid, oom_kills
        self._channels = Channels(options.spool_bytes)
        self._workers = Workers(Path(folder), self._channels, self._conclude)
        self._outside = Outside(options, folder, command, pid, self._channels)
        self._ticked_at = time.monotonic()
        self._seconds_without_python = 0.0
        self._asked_to_end_at: float | None = None

    def note_sigterm(self) -> None:
        self._asked_to_end_at = time.monotonic()

    def tick(self, command_exit: Exit | None = None) -> None:
        workers, outside = self._workers, self._outside
        elapsed, self._ticked_at = time.monotonic() - self._ticked_at, time.monotonic()
        self._oom_kills.read()
        endings = list(workers.ended.values())
        workers.update(self._pid, command_exit)
        if workers.has_workers() or endings != list(workers.ended.values()):
            outside.give_way()
            self._seconds_without_python = 0
            return
        outside.sample()
        if workers.has_python():
            return
        self._seconds_without_python += elapsed
        if (
            command_exit is None
            and not outside.is_worker
            and self._seconds_without_python > _WITHOUT_PYTHON_SECONDS
            # A worker's failure stays in sight while its script waits to try again.
            and all(e.heartbeat.status == STATUS_FINISHED for e in workers.ended.values())
        ):
            outside.join(next(reversed(workers.ended.values()), None))
            self._warn_of_python()

    def finish(self, command_exit: Exit) -> None:
        """A worker that outlives the command goes on reporting by itself."""
        workers = self._workers
        self.tick(command_exit)
        if self._outside.is_worker or not (workers.ended or workers.has_workers()):
            self._outside.end(command_exit, workers.crash, self._conclude)
        elif command_exit.code != 0 and workers.ended:
            workers.blame_last(command_exit)

    def close(self) -> None:
        self._channels.close(_CLOSE_SECONDS)

    def _conclude(self, last: Heartbeat, ended: Exit) -> Heartbeat:
        asked_at = self._asked_to_end_at
        was_asked = asked_at is not None and time.monotonic() < asked_at + _IGNORED_SECONDS
        return conclude(last, ended, was_asked, self._oom_kills.claim)

    def _warn_of_python(self) -> None:
        with suppress(psutil.Error):
            command = psutil.Process(self._pid)
            for process in (command, *command.children(recursive=True)):
                program, *arguments = process.cmdline() or [""]
                if is_python(program) and find_role(find_script(arguments)[0]) == PROGRAM:
                    warn_once(
                        "outside",
                        f"{program} is sampled from outside, so it has no steps. For those it "
                        "needs Python 3.11 or later, no protobuf older than 4.25, and the "
                        "PYTHONPATH that `stepwatch run` gave it",
                    )
