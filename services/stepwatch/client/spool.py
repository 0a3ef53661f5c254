"""Envelopes that are not yet acknowledged, on disk, so that they outlive an outage or a crash.

`<spool>/<destination>/<process>/` holds one file per envelope, and a lock that its process keeps.
A folder whose lock is free was left by a dead process, and the next one takes its files.
"""

import hashlib
import itertools
import os
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from stepwatch.client.destination import Destination
from stepwatch.client.warn import warn_once
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEP_STATS, Envelope

_BLOCK_BYTES = 4096
_FULL = "records that did not fit in the spool"


class _Entry(NamedTuple):
    size: int
    records: int
    content: bytes | None
    """Only if the disk would not take it."""


class Spool:
    """When it is full, the oldest go, traces first: the last steps matter most."""

    def __init__(self, root: Path, destination: Destination, most_bytes: int) -> None:
        address = f"{destination.kind} {destination.address} {destination.prefix}"
        self._shared = root / hashlib.sha256(address.encode(errors="replace")).hexdigest()[:16]
        self._folder = self._shared / f"{os.getpid()}-{os.urandom(4).hex()}"
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        self._lock_file: int | None = None
        self._traces: OrderedDict[str, _Entry] = OrderedDict()
        self._others: OrderedDict[str, _Entry] = OrderedDict()
        self._bytes = 0
        self._sending: set[str] = set()
        self._lost: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._traces) + len(self._others)

    def count_in_memory(self) -> int:
        """The envelopes that will not outlive this process."""
        with self._lock:
            entries = itertools.chain(self._traces.values(), self._others.values())
            return sum(entry.content is not None for entry in entries)

    def open(self) -> None:
        """Without a usable folder, envelopes wait in memory under the same bound."""
        try:
            root = self._shared.parent
            root.mkdir(0o700, parents=True, exist_ok=True)
            self._shared.mkdir(0o700, exist_ok=True)
            if sys.platform == "win32" or self._shared.lstat().st_uid != os.getuid():
                raise OSError("it is not this user's own, or has no file locks")
            # Locked before it gets its name, so that nobody takes it for a dead process's.
            draft = self._folder.with_name(f".{self._folder.name}")
            draft.mkdir()
            self._lock_file = _try_lock(draft)
            draft.rename(self._folder)
        except OSError as error:
            self._lock_file = None
            warn_once("spool", f"cannot spool to {self._shared.parent} ({error}); using memory")

    def adopt(self) -> None:
        """Take over what dead processes left for the same destination."""
        if self._lock_file is None:
            return
        for folder in self._shared.glob("[!.]*"):
            with suppress(OSError, ValueError):
                lock = _try_lock(folder)
                try:
                    for file in sorted(folder.glob("*.envelope")):
                        size = file.stat().st_size
                        file.rename(self._folder / file.name)
                        self._enter(file.name, size, None)
                    _remove(folder)
                finally:
                    os.close(lock)

    def add(self, envelope: Envelope, records: int, make_room: bool = True) -> None:
        data: bytes | None = envelope.SerializeToString()
        assert data is not None
        size = len(data)
        name = f"{time.time_ns()}-{os.urandom(4).hex()}-{envelope.topic}-{records}.envelope"
        if self._lock_file is not None:
            draft = self._folder / f"{name}.draft"
            try:
                draft.write_bytes(data)
                draft.rename(self._folder / name)
                data = None
            except OSError as error:
                with suppress(OSError):
                    draft.unlink()
                warn_once("spool", f"cannot spool to {self._folder} ({error}); using memory")
        self._enter(name, size, data)
        while make_room and (victim := self._victim()):
            self.remove(victim, lost_because=_FULL)

    @contextmanager
    def oldest(self, most: int, most_bytes: int) -> Iterator[dict[str, Envelope]]:
        """Summaries before traces. Nothing pushes them out during the block, or they could be both
        sent and counted as lost."""
        with self._lock:
            entries = list(itertools.islice((self._others or self._traces).items(), most))
            self._sending = {name for name, _ in entries}
        try:
            envelopes = self._read(entries, most_bytes)
            self._sending = set(envelopes)
            yield envelopes
        finally:
            self._sending = set()

    def _read(self, entries: list[tuple[str, _Entry]], most_bytes: int) -> dict[str, Envelope]:
        envelopes = {}
        for name, entry in entries:
            try:
                content = entry.content or (self._folder / name).read_bytes()
                envelopes[name] = Envelope.FromString(content)
            except (OSError, DecodeError):
                self.remove(name, lost_because="records whose spool file could not be read")
            if (most_bytes := most_bytes - entry.size) <= 0:
                break
        return envelopes

    def remove(self, name: str, lost_because: str | None = None) -> None:
        with self._lock:
            entry = self._traces.pop(name, None) or self._others.pop(name, None)
            if entry is None:
                return
            self._bytes -= entry.size
            if lost_because:
                self._lost[lost_because] = self._lost.get(lost_because, 0) + entry.records
        with suppress(OSError):
            (self._folder / name).unlink()

    def take_lost(self) -> dict[str, int]:
        with self._lock:
            lost, self._lost = self._lost, {}
        return {reason: count for reason, count in lost.items() if count}

    def close(self) -> None:
        if self._lock_file is not None and not len(self):
            with suppress(OSError):
                _remove(self._folder)
                self._shared.rmdir()
        self.let_go()

    def let_go(self) -> None:
        """A forked child calls this too, or its copy of the lock would outlive its parent."""
        lock, self._lock_file = self._lock_file, None
        if lock is not None:
            os.close(lock)

    def _enter(self, name: str, size: int, content: bytes | None) -> None:
        *_, topic, records = name.removesuffix(".envelope").split("-")
        entry = _Entry(-(-size // _BLOCK_BYTES) * _BLOCK_BYTES, int(records), content)
        with self._lock:
            (self._traces if int(topic) == TOPIC_STEP_STATS else self._others)[name] = entry
            self._bytes += entry.size

    def _victim(self) -> str | None:
        with self._lock:
            if self._bytes <= self._most_bytes or len(self) == 1:
                return None
            names = itertools.chain(self._traces, self._others)
            return next((name for name in names if name not in self._sending), None)


def _try_lock(folder: Path) -> int:
    import fcntl

    lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(lock)
        raise
    return lock


def _remove(folder: Path) -> None:
    for file in [*folder.glob("*.draft"), folder / "lock"]:
        file.unlink(missing_ok=True)
    folder.rmdir()
