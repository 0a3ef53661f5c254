"""Sends what the supervisor has to say, and what the command's dead processes left in the spool."""

import time
from pathlib import Path

from stepwatch.client.delivery.destination import Destination
from stepwatch.client.delivery.drops import spool_drops
from stepwatch.client.delivery.shipper import Shipper
from stepwatch.client.delivery.spool import Spool
from stepwatch.client.warn import warn_once
from stepwatch.wire.envelope import Origin, Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload

_ADOPT_SECONDS = 0.5


class Channel:
    """To one destination. Only `close` waits for the server."""

    def __init__(self, destination: Destination, root: Path, spool_bytes: int) -> None:
        self._root = root
        self._sealer = Sealer()
        self._spool = Spool(root, destination, spool_bytes)
        self._spool.open()
        self._shipper = Shipper(self._spool, destination)

    def send(self, origin: Origin, payload: Payload) -> None:
        envelope = self._sealer.seal(origin, TOPIC_STEPS, payload)
        self._spool.add(envelope, len(payload.samples))
        self._shipper.wake(ends_pause=payload.HasField("heartbeat"))

    def send_ending(self, origin: Origin, payload: Payload) -> None:
        """Behind what the dead worker left, since the post-mortem needs its last steps."""
        self._spool.adopt(_ADOPT_SECONDS)
        self._spool.add(self._sealer.seal(origin, TOPIC_STEPS, payload), 0, is_own=False)
        self._shipper.wake(ends_pause=True)

    def close(self, deadline: float) -> None:
        self._spool.adopt(_ADOPT_SECONDS)
        spool_drops(self._spool, self._sealer, self._spool.take_lost(), own=None)
        self._shipper.close(max(deadline - time.monotonic(), 0))
        if len(self._spool):
            warn_once(
                "unsent",
                f"some records are still in {self._root}; the next run on this machine, "
                "or `stepwatch resend`, will send them",
            )
        self._spool.close()


class Channels:
    """A program that calls `init` may name a destination of its own."""

    def __init__(self, spool_bytes: int) -> None:
        self._spool_bytes = spool_bytes
        self._open: dict[tuple[Destination, Path], Channel] = {}

    def get(self, destination: Destination, spool: Path) -> Channel:
        if (destination, spool) not in self._open:
            self._open[destination, spool] = Channel(destination, spool, self._spool_bytes)
        return self._open[destination, spool]

    def close(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for channel in self._open.values():
            channel.close(deadline)
