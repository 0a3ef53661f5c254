"""Envelopes that are not yet acknowledged, on disk, so that they outlive an outage or a crash."""

import errno
import hashlib
import itertools
import math
import os
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from stepwatch.client.delivery import spool_files as files
from stepwatch.client.delivery.destination import Destination
from stepwatch.client.delivery.spool_files import DROPS, HEARTBEAT, RECORDS, Label
from stepwatch.client.warn import warn_once
from stepwatch.errors import BadInputError
from stepwatch.wire.envelope import Origin, open_payload
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEP_STATS, Envelope
from stepwatch.wire.v1.payload_pb2 import Payload

_BLOCK_BYTES = 4096
# One process may adopt the spools of all a machine's ranks, and eight is the usual number.
_MOST_ADOPTED_SPOOLS = 8
# Behind no more envelopes than this a heartbeat keeps its place, so "failed" follows the steps.
_SHORT_QUEUE = 8
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_FULL = "records that did not fit in the spool"
_UNREADABLE = "records whose spool file could not be read"

Losses = Counter[tuple[Origin | None, str]]
"""Records by origin and reason. The origin is None if nothing on disk tells it any more."""


class _Entry(NamedTuple):
    size: int
    label: Label
    content: bytes | None
    """Only if the disk would not take it."""


class _Queue:
    def __init__(self) -> None:
        self.summaries: OrderedDict[str, _Entry] = OrderedDict()
        self.traces: OrderedDict[str, _Entry] = OrderedDict()
        self.bytes = 0

    def __len__(self) -> int:
        return len(self.summaries) + len(self.traces)

    def items(self) -> Iterator[tuple[str, _Entry]]:
        """In the order in which they are given up."""
        return itertools.chain(self.traces.items(), self.summaries.items())

    def put(self, name: str, size: int, label: Label, content: bytes | None) -> None:
        entry = _Entry(-(-size // _BLOCK_BYTES) * _BLOCK_BYTES, label, content)
        (self.traces if label.topic == TOPIC_STEP_STATS else self.summaries)[name] = entry
        self.bytes += entry.size

    def pop(self, name: str) -> _Entry | None:
        if entry := self.traces.pop(name, None) or self.summaries.pop(name, None):
            self.bytes -= entry.size
        return entry


class Spool:
    """This process's envelopes and those it has adopted, each under a bound of their own.

    Past a bound the oldest go, traces first: the last steps matter most.
    """

    def __init__(self, root: Path, destination: Destination, most_bytes: int) -> None:
        address = f"{destination.kind} {destination.address} {destination.prefix}"
        self._shared = root / hashlib.sha256(address.encode(errors="replace")).hexdigest()[:16]
        self._folder = self._shared / f"{os.getpid()}-{os.urandom(4).hex()}"
        self._most_bytes = most_bytes
        self._lock = threading.RLock()
        self._lock_file: int | None = None
        self._own, self._adopted = _Queue(), _Queue()
        self._heartbeat = ""
        self._sending: set[str] = set()
        self._origins: dict[str, Origin] = {}
        self._lost: Losses = Counter()

    def __len__(self) -> int:
        return len(self._own) + len(self._adopted)

    def count_in_memory(self) -> int:
        """The envelopes that will not outlive this process."""
        with self._lock:
            entries = itertools.chain(self._own.items(), self._adopted.items())
            return sum(entry.content is not None for _, entry in entries)

    def open(self) -> None:
        """Without a usable folder, envelopes wait in memory under the same bound."""
        try:
            self._lock_file = files.create_folder(self._folder)
        except OSError as error:
            warn_once("spool", f"cannot spool to {self._shared.parent} ({error}); using memory")

    def adopt(self, seconds: float = math.inf) -> bool:
        """Take over what dead processes left for the same destination. False if time ran out."""
        if self._lock_file is None:
            return True
        folders = files.find_abandoned(self._shared)
        deadline = time.monotonic() + seconds
        for folder in folders:
            with suppress(OSError), files.locked(folder):
                for name in sorted(file.name for file in folder.iterdir()):
                    with suppress(ValueError):
                        self._adopt_file(folder / name)
                        if time.monotonic() > deadline:
                            return False
                files.remove_folder(folder)
        return True

    def _adopt_file(self, file: Path) -> None:
        # A draft's writer was killed. If it is incomplete, it will be counted as unreadable.
        name = file.name.removesuffix(files.DRAFT)
        label, size = Label.parse(name), file.stat().st_size
        origin = None if label.origin_hash in self._origins else files.read_origin(file)
        file.rename(self._folder / name)
        with self._lock:
            if origin and label.origin_hash:
                self._origins[label.origin_hash] = origin
            self._adopted.put(name, size, label, None)

    def add(
        self, envelope: Envelope, records: int, kind: str = RECORDS, is_own: bool = True
    ) -> None:
        """A report of drops pushes nothing out, or each report would cause the next."""
        content = envelope.SerializeToString()
        label = Label.of(envelope, kind, records)
        name, is_on_disk = label.new_name(), False
        if self._lock_file is not None:
            try:
                files.write_file(self._folder / name, content)
                is_on_disk = True
            except OSError as error:
                warn_once("spool", f"cannot spool to {self._folder} ({error}); using memory")
        with self._lock:
            self._origins[label.origin_hash] = files.origin_of(envelope)
            queue = self._own if is_own else self._adopted
            queue.put(name, len(content), label, None if is_on_disk else content)
            if kind == HEARTBEAT:
                self._heartbeat = name
        if kind != DROPS:
            self._trim(queue, self._most_bytes)

    def trim_adopted(self) -> None:
        """For an outage only. While the server takes them, adopted envelopes have no bound."""
        most_bytes = _MOST_ADOPTED_SPOOLS * self._most_bytes
        if self._adopted.bytes > most_bytes:
            # Leaves room for the reports of these drops.
            self._trim(self._adopted, most_bytes * 9 // 10)

    def _trim(self, queue: _Queue, most_bytes: int) -> None:
        while queue.bytes > most_bytes and len(queue) > 1:
            with self._lock:
                kept = {*self._sending, self._heartbeat}
                victim = next((name for name, _ in queue.items() if name not in kept), None)
                if victim is None:
                    return
                self.remove(victim, lost_because=_FULL)

    @contextmanager
    def oldest(self, most: int, most_bytes: int) -> Iterator[dict[str, Envelope]]:
        """What to send next: our own before the adopted, and summaries before traces.

        After an outage the latest heartbeat goes first. Nothing is pushed out during the block,
        or it could be both sent and counted as lost.
        """
        with self._lock:
            own, adopted = self._own, self._adopted
            if len(own.summaries) > _SHORT_QUEUE and self._heartbeat in own.summaries:
                own.summaries.move_to_end(self._heartbeat, last=False)
            first = own.summaries or own.traces or adopted.summaries or adopted.traces
            entries = list(itertools.islice(first.items(), most))
            self._sending = {name for name, _ in entries}
        try:
            envelopes = {}
            for name, entry in entries:
                if envelope := self._read(name, entry):
                    envelopes[name] = envelope
                else:
                    self.remove(name, lost_because=_UNREADABLE)
                if (most_bytes := most_bytes - entry.size) <= 0:
                    break
            self._sending = set(envelopes)
            yield envelopes
        finally:
            self._sending = set()

    def _read(self, name: str, entry: _Entry) -> Envelope | None:
        """None if the file is damaged or gone. Raises if it is this process that cannot read."""
        try:
            envelope = Envelope.FromString(entry.content or (self._folder / name).read_bytes())
        except DecodeError:
            return None
        except OSError as error:
            if error.errno in _SHORTAGES:
                raise
            return None
        return envelope if envelope.payload else None

    def remove(self, name: str, lost_because: str | None = None) -> None:
        with self._lock:
            if (entry := self._own.pop(name) or self._adopted.pop(name)) is None:
                return
            if lost_because and entry.label.records:
                self._count_loss(name, entry, lost_because)
            with suppress(OSError):
                (self._folder / name).unlink()

    def _count_loss(self, name: str, entry: _Entry, reason: str) -> None:
        label = entry.label
        origin = self._origins.get(label.origin_hash) or files.read_origin(self._folder / name)
        counts = {reason: label.records}
        if label.kind == DROPS:
            # What it reported goes into the next report, with the original reasons.
            with suppress(OSError, BadInputError, DecodeError):
                if report := self._read(name, entry):
                    drops = Payload.FromString(open_payload(report)).drops
                    counts = {drop.reason: drop.count for drop in drops}
        self._lost.update({(origin, why): count for why, count in counts.items()})

    def take_lost(self) -> Losses:
        with self._lock:
            lost, self._lost = self._lost, Counter()
            if not len(self):
                self._origins.clear()
        return lost

    def close(self) -> None:
        if self._lock_file is not None and not len(self):
            with suppress(OSError):
                files.remove_folder(self._folder)
                self._shared.rmdir()
        self.let_go()

    def let_go(self) -> None:
        """A forked child calls this too, or its copy of the lock would outlive its parent."""
        lock, self._lock_file = self._lock_file, None
        if lock is not None:
            os.close(lock)
