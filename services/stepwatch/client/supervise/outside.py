"""The command as a worker of its own, sampled by time, while nothing in it reports from inside."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from stepwatch.client.context.command import Context
from stepwatch.client.delivery.sender import Record
from stepwatch.client.measure.tree import TreeMeter
from stepwatch.client.measure.utilization import UtilizationMeter
from stepwatch.client.options import Options
from stepwatch.client.records import SampleRecord
from stepwatch.client.steps import StepNumbering
from stepwatch.client.supervise.exits import Exit
from stepwatch.client.supervise.registry import Entry, Membership, identify
from stepwatch.client.supervise.sending import Channels
from stepwatch.client.supervise.workers import Conclude
from stepwatch.wire.v1.payload_pb2 import (
    PHASE_TRAIN,
    STATUS_FINISHED,
    STATUS_RUNNING,
    Heartbeat,
    Payload,
    Status,
)

_HEARTBEAT_SECONDS = 10
_MOST_WAITING_SAMPLES = 1000


class Outside:
    """Its samples wait until it is known to be a worker, so that a quick death loses none."""

    def __init__(
        self, options: Options, folder: str, command: Sequence[str], pid: int, channels: Channels
    ) -> None:
        self._options, self._folder, self._channels = options, folder, channels
        self._identity = identify(pid, options)
        self._context = Context(command, options.with_source)
        self._meter = TreeMeter(pid)
        self._utilization: UtilizationMeter | None = None
        self._numbering = StepNumbering()
        self._samples: deque[Record] = deque(maxlen=_MOST_WAITING_SAMPLES)
        self._membership: Membership | None = None
        self._beat_at = 0.0

    @property
    def is_worker(self) -> bool:
        return self._membership is not None

    def sample(self) -> None:
        self._meter.read()
        if self._meter.is_due():
            self._take_sample()
        if self._membership is not None and not self._membership.is_replaced():
            is_due = time.monotonic() >= self._beat_at
            self._send(self._describe(STATUS_RUNNING) if is_due else None)

    def join(self, predecessor: Entry | None) -> None:
        """After a worker that has finished, it goes on under that one's names."""
        if predecessor is not None:
            self._identity.started_at_micros = time.time_ns() // 1000
            self._identity.tags.update(predecessor.heartbeat.tags)
            self._options = replace(
                self._options,
                origin=predecessor.origin,
                destination=predecessor.destination,
                spool=predecessor.spool,
            )
        self._membership = Membership(self._folder, self._options, is_provisional=True)
        self._utilization = UtilizationMeter(self._samples.append, self._identity.pid)
        self._send(self._describe(STATUS_RUNNING))

    def give_way(self) -> None:
        """To a worker inside, which has taken its name or has names of its own."""
        if self._utilization is not None:
            self._utilization.close()
        if self._membership is not None and not self._membership.is_replaced():
            self._send(self._describe(STATUS_FINISHED))
        self._membership = self._utilization = None
        self._samples.clear()

    def end(self, ended: Exit, crash: Entry | None, conclude: Conclude) -> None:
        """`crash` is that of a Python process, which has the traceback."""
        self._take_sample()
        last = self._describe(STATUS_RUNNING)
        if crash is not None and ended.code != 0:
            for name in ("status", "error", "traceback"):
                setattr(last, name, getattr(crash.heartbeat, name))
        self._send(conclude(last, ended))

    def _take_sample(self) -> None:
        if readings := self._meter.take():
            now = time.time_ns() // 1000
            self._samples.append(
                SampleRecord(self._numbering.next_id(), PHASE_TRAIN, now, readings)
            )

    def _describe(self, status: Status) -> Heartbeat:
        heartbeat = Heartbeat()
        heartbeat.CopyFrom(self._identity)
        heartbeat.at_micros, heartbeat.status = time.time_ns() // 1000, status
        heartbeat.command, heartbeat.git_commit = self._context.read()
        if self._utilization is not None:
            heartbeat.gpu_model = self._utilization.gpu_model
        return heartbeat

    def _send(self, heartbeat: Heartbeat | None) -> None:
        if heartbeat is None and not self._samples:
            return
        options, membership = self._options, self._membership
        if heartbeat is not None and membership is not None:
            membership.update(heartbeat, has_ended=heartbeat.status != STATUS_RUNNING)
            self._beat_at = time.monotonic() + _HEARTBEAT_SECONDS
        payload = Payload(heartbeat=heartbeat)
        while self._samples:
            self._samples.popleft().add_to(payload)
        origin = options.origin if membership is None else membership.origin
        self._channels.get(options.destination, options.spool).send(origin, payload)
