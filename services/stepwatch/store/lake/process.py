"""The process that talks to the lake, and the consumer's handle on it.

A call into a hung mount or object store cannot be interrupted, but a process can be killed. It also
keeps deltalake's memory, and its hold on the GIL, away from ingest.
"""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from stepwatch.errors import StepwatchError, UnavailableError

MODULE = "stepwatch.store.lake.process"
SILENT_SECONDS = 120
"""The process reports each file that it has dealt with, and is killed after this long without."""


class LakeProcess:
    """One thread calls, and any may close. The process starts when it is needed."""

    def __init__(self, url: str, shard: int, store_id: int, silent_seconds: float) -> None:
        self._url, self._silent_seconds = url, silent_seconds
        self._arguments = [url, str(shard), str(store_id)]
        self._lock = threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._is_closed = False

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of `Writer`. Raises `StepwatchError`."""
        try:
            connection = self._connect()
            connection.send((method, arguments))
            while connection.poll(self._silent_seconds):
                match connection.recv():
                    case (StepwatchError() as error,):
                        raise error
                    case (value,):
                        return value
            problem = f"the lake at {self._url} gave no answer for {self._silent_seconds:g} s"
        except (EOFError, OSError) as error:
            problem = f"the process that writes to the lake has ended: {error!r}"
        self._kill()
        raise UnavailableError(problem)

    def forget_if_dead(self) -> None:
        """Between passes. It may have died long ago, while idle, and no pass need fail for that."""
        if (child := self._child) and child[0].poll() is not None:
            self._kill()

    def close(self) -> None:
        self._is_closed = True
        self._kill()

    def _connect(self) -> Connection:
        with self._lock:
            if self._is_closed:
                raise UnavailableError("publishing has stopped")
            if self._child is None:
                ours, theirs = Pipe()
                with theirs:
                    self._child = _start(theirs.fileno(), self._arguments), ours
            return self._child[1]

    def _kill(self) -> None:
        with self._lock:
            child, self._child = self._child, None
        if child is not None:
            child[0].kill()
            # A process inside a hung mount may outlast even this.
            with suppress(subprocess.TimeoutExpired):
                child[0].communicate(timeout=1)


def _start(descriptor: int, arguments: list[str]) -> "subprocess.Popen[bytes]":
    # The same code as ours, wherever that came from, and no idle thread for each core.
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", MODULE, str(descriptor), *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=[descriptor],
        # deltalake's own log could show what a server answered.
        env=os.environ | environment | {"RUST_LOG": "off", "RUST_BACKTRACE": "0"},
        # Out of reach of Ctrl-C.
        process_group=0,
    )


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def _serve(descriptor: str, url: str, shard: str, store_id: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    from stepwatch.store.lake.place import Place
    from stepwatch.store.lake.writer import Writer

    connection, place = Connection(int(descriptor)), Place(url)
    writer = Writer(place, int(shard), int(store_id), lambda: connection.send(()))
    while True:
        method, arguments = connection.recv()
        try:
            with place.explained("publish to"):
                answer = getattr(writer, method)(*arguments)
        except StepwatchError as error:
            answer = error
        connection.send((answer,))


if __name__ == "__main__":
    with suppress(EOFError, OSError):
        _serve(*sys.argv[1:])
    os._exit(0)
