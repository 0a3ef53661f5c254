"""The workers of one command, each in a file that the others and the supervisor read."""

import base64
import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from stepwatch.client.delivery.destination import Destination
from stepwatch.client.options import Options, as_name
from stepwatch.client.supervise.startup.folder import write_note
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.payload_pb2 import STATUS_RUNNING, Heartbeat


@dataclass(frozen=True)
class Entry:
    pid: int
    origin: Origin
    destination: Destination
    spool: Path
    heartbeat: Heartbeat
    is_provisional: bool = False
    """It joined by time. If it turns out to be a launcher, a process under it takes its name."""
    has_ended: bool = False
    is_sent: bool = True
    """If not, the process had no open run, and the supervisor sends the heartbeat."""
    is_worker: bool = True
    """If not, it crashed before it joined, which matters only if the command fails with it."""

    def write(self) -> str:
        heartbeat = base64.b64encode(self.heartbeat.SerializeToString()).decode()
        return json.dumps(asdict(self) | {"heartbeat": heartbeat}, default=str)

    @classmethod
    def read(cls, file: Path) -> "Entry | None":
        """None if it is gone."""
        try:
            fields = json.loads(file.read_bytes())
        except FileNotFoundError:
            return None
        return cls(
            origin=Origin(**fields.pop("origin")),
            destination=Destination(**fields.pop("destination")),
            spool=Path(fields.pop("spool")),
            heartbeat=Heartbeat.FromString(base64.b64decode(fields.pop("heartbeat"))),
            **fields,
        )


class Membership:
    """One worker's hold on its name. Without a folder, the name is simply its own."""

    def __init__(
        self,
        folder: str | None,
        options: Options,
        *,
        is_provisional: bool = False,
        may_rename: bool = True,
        is_worker: bool = True,
    ) -> None:
        """If another process has the name, this one becomes `<worker>.<pid>`."""
        self._folder = folder
        self._lock = threading.RLock()
        self._name = f"{os.getpid()}-{os.urandom(4).hex()}.worker"
        self._entry = Entry(
            os.getpid(),
            options.origin,
            options.destination,
            options.spool,
            identify(os.getpid(), options),
            is_provisional,
            is_worker=is_worker,
        )
        if folder is not None and is_worker:
            with suppress(OSError), _locked(folder):
                self._claim(Path(folder), may_rename)
                write_note(self._name, self._entry.write(), folder)
        self.origin = self._entry.origin

    @property
    def heartbeat(self) -> Heartbeat:
        return self._entry.heartbeat

    def is_replaced(self) -> bool:
        return self._folder is not None and Path(self._folder, f"{self._name}.replaced").exists()

    def update(self, heartbeat: Heartbeat | None = None, **changes: Any) -> None:
        with self._lock:
            self._entry = replace(self._entry, heartbeat=heartbeat or self.heartbeat, **changes)
            write_note(self._name, self._entry.write(), self._folder)

    def _claim(self, folder: Path, may_rename: bool) -> None:
        own = self._entry
        for file in folder.glob("*.worker"):
            other, mark = Entry.read(file), Path(f"{file}.replaced")
            if other is None or other.origin != own.origin or other.has_ended or mark.exists():
                continue
            if other.pid == own.pid or (other.is_provisional and _is_ancestor(other.pid)):
                mark.touch()
                # To the server, a later start with no ending before it would be a death.
                own.heartbeat.started_at_micros = other.heartbeat.started_at_micros
            elif may_rename and is_alive(other.pid):
                origin = replace(own.origin, worker=f"{own.origin.worker[:240]}.{own.pid}")
                self._entry = replace(own, origin=origin)


def identify(pid: int, options: Options) -> Heartbeat:
    """The heartbeat of a process that has yet to send one of its own."""
    now = time.time_ns() // 1000
    return Heartbeat(
        at_micros=now,
        status=STATUS_RUNNING,
        tags=options.tags,
        host=as_name(socket.gethostname()),
        pid=pid,
        started_at_micros=now,
    )


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_ancestor(pid: int) -> bool:
    try:
        return any(parent.pid == pid for parent in psutil.Process().parents())
    except psutil.Error:
        return False


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    with ExitStack() as stack:
        lock = os.open(f"{folder}/lock", os.O_CREAT | os.O_RDWR, 0o600)
        stack.callback(os.close, lock)
        # Unlike flock's, this lock is not passed to a child that is forked meanwhile.
        fcntl.lockf(lock, fcntl.LOCK_EX)
        yield
