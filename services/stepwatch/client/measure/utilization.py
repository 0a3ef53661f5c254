"""How busy a worker keeps the processors and its GPUs, every ten seconds and when it ends."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from stepwatch.client.delivery.background import Background, guarded
from stepwatch.client.measure.cards import Card, OthersCards, OwnCards, read_busy_percent
from stepwatch.client.measure.cpu import CpuUse, is_other_rank
from stepwatch.client.warn import warn_once
from stepwatch.wire.v1.payload_pb2 import Payload

REPORT_SECONDS = 10.0
# NVML tells only of the last second or less, so a report is the mean of several looks.
LOOK_SECONDS = 1.0
_CLOSE_SECONDS = 1.0


class UtilizationRecord(NamedTuple):
    at_micros: int
    percents: dict[str, float]

    def add_to(self, payload: Payload) -> None:
        for device, percent in self.percents.items():
            payload.utilization.add(at_micros=self.at_micros, device=device, percent=percent)


class UtilizationMeter:
    """It has a thread of its own, since a sick driver can block for minutes. Nothing raises.

    `report` gets the records, as `Sender.add_step` does. Give `pid` to measure another process,
    or else `list_allocators`, which names the allocators that this one has used. `first` is
    other work for the thread, since each thread takes 72 MiB of a job's address space.
    """

    def __init__(
        self,
        report: Callable[[UtilizationRecord], None],
        pid: int | None = None,
        list_allocators: Callable[[], Iterable[str]] = tuple,
        first: Callable[[], None] = lambda: None,
    ) -> None:
        self.gpu_model = ""
        """Of the cards used so far. Different models are joined by commas."""
        self._report, self._pid = report, pid
        self._finder = OwnCards(list_allocators) if pid is None else OthersCards(pid)
        self._cards: list[Card] = []
        self._looks: defaultdict[str, list[int]] = defaultdict(list)
        self._closing = threading.Event()
        self._thread = Background("stepwatch-utilization", lambda: self._run(first))
        self._thread.start()

    def close(self) -> None:
        """Waits a moment for the last reading. Another process must not have been reaped yet."""
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self, first: Callable[[], None]) -> None:
        guarded(first)
        cpu: CpuUse | None = None
        report_at = time.monotonic() + REPORT_SECONDS
        is_last = False
        while not is_last:
            try:
                if cpu is None:
                    cpu = CpuUse(self._pid) if self._pid else CpuUse(os.getpid(), is_other_rank)
                is_last = self._closing.wait(LOOK_SECONDS)
                is_due = is_last or time.monotonic() >= report_at
                if is_due:
                    report_at = time.monotonic() + REPORT_SECONDS - LOOK_SECONDS / 2
                    # First, so that it does not wait for a driver.
                    if (percent := cpu.read()) is not None:
                        self._send({"cpu": percent})
                self._look(may_search=is_due or self._pid is None or not self._cards)
                if is_due:
                    looks, self._looks = self._looks, defaultdict(list)
                    self._send({device: sum(seen) / len(seen) for device, seen in looks.items()})
            except Exception as error:
                if not isinstance(error, MemoryError):
                    warn_once("utilization", f"a fault in measuring utilization: {error!r}")
                is_last = self._closing.wait(LOOK_SECONDS)

    def _look(self, may_search: bool) -> None:
        if may_search:
            self._cards = self._finder.find()
            self.gpu_model = ", ".join(sorted({card.model for card in self._cards} - {""}))
        for card in self._cards:
            if (percent := read_busy_percent(card)) is not None:
                self._looks[card.device].append(percent)

    def _send(self, percents: dict[str, float]) -> None:
        if percents:
            rounded = {device: round(percent, 1) for device, percent in percents.items()}
            self._report(UtilizationRecord(time.time_ns() // 1000, rounded))
