"""Decides when a process diagnoses itself, and reports what it finds.

The code that diagnoses is imported when it is first needed, which for most jobs is never.
"""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from stepwatch.client.delivery.destination import importing
from stepwatch.client.diagnose.boundaries import Boundaries
from stepwatch.client.diagnose.children import Children
from stepwatch.client.diagnose.sites import Site, write_site
from stepwatch.client.diagnose.trigger import Point, Rise, Trend
from stepwatch.client.measure.gauge import Reading
from stepwatch.client.warn import warn_once
from stepwatch.wire.frames import Stack
from stepwatch.wire.v1.payload_pb2 import SITE_KIND_KEEPS, SITE_KIND_UNEXPLAINED, Diagnosis

log = logging.getLogger("stepwatch.diagnose")

_TEST_SECONDS, _TEST_SHARE = 0.25, 0.02
# The wait after the first diagnosis, which doubles each time. One with no cause is retried sooner.
_FIRST_WAIT_SECONDS, _FIRST_RETRY_SECONDS = 60, 5
# Apart from those retries, diagnosing takes at most this share of the time.
_MOST_SHARE = 0.005
_RETRIES = 2
# What a diagnosis may take: the counts of a few million objects, and memray's tables.
_LEAST_ROOM_BYTES = 100 << 20
_LEAST_WATCH_SECONDS, _WATCH_SHARE = 5.0, 0.02
_FINISH_SECONDS = 2.0
# At death, a holder is reported if it has this share of an allocator's memory.
_LEAST_SHARE_AT_DEATH = 0.1


class Diagnoser:
    """`send` takes a diagnosis in this process, and `send_from_child` in a forked one."""

    def __init__(
        self,
        send: Callable[[Diagnosis], None],
        send_from_child: Callable[[Diagnosis], None],
        with_source: bool,
    ) -> None:
        self.boundaries = Boundaries()
        self.children = Children(self._report_from_child)
        self.step: int | None = None
        self._send, self._send_from_child = send, send_from_child
        self._with_source = with_source
        self._trends: dict[str, Trend] = defaultdict(Trend)
        self._latest: dict[str, Reading] = {}
        self._started_at = self._test_at = time.monotonic()
        self._diagnoses = self._misses = 0
        self._thread: threading.Thread | None = None
        self._hurry = threading.Event()
        self._keeping_lines: dict[str, Stack] = {}

    def tick(self, latest: Mapping[str, Reading]) -> None:
        """On the monitor's thread, with each allocator's last reading."""
        now = time.monotonic()
        for allocator, reading in latest.items():
            if reading is not self._latest.get(allocator):
                self._latest[allocator] = reading
                if allocator != "pool":
                    self._trends[allocator].add(
                        Point(now, self.boundaries.count, reading.held_bytes)
                    )
        if now < self._test_at or (self._thread and self._thread.is_alive()):
            return
        self._test_at = now + max(_TEST_SECONDS, min((now - self._started_at) * _TEST_SHARE, 5))
        rises = {
            name: rise
            for name, trend in self._trends.items()
            if (rise := trend.find_rise(self._measure_room(name)))
        }
        if rises and self._measure_room("host") >= _LEAST_ROOM_BYTES and not self._hurry.is_set():
            self._thread = threading.Thread(
                target=self._diagnose, args=[rises], name="stepwatch-diagnose", daemon=True
            )
            self._thread.start()

    def close(self, ran_out_of_memory: bool, latest: Mapping[str, Reading]) -> None:
        """Ends a diagnosis that is under way, with what it has."""
        self._hurry.set()
        if self._thread is not None and self._thread.is_alive():
            self._thread.join(_FINISH_SECONDS)
        if ran_out_of_memory:
            try:
                self._diagnose_at_death(latest)
            except Exception as error:
                log.debug("no last diagnosis: %r", error)

    def _measure_room(self, allocator: str) -> float:
        names = ("host", "pool") if allocator in ("host", "heap", "children") else (allocator,)
        readings = filter(None, map(self._latest.get, names))
        rooms = (r.limit_bytes - r.peak_bytes for r in readings if r.limit_bytes)
        return min(rooms, default=math.inf)

    def _diagnose(self, rises: dict[str, Rise]) -> None:
        start, paused = time.monotonic(), self.boundaries.paused_seconds
        steps, is_settled = self.boundaries.count, False
        try:
            is_settled = self._inspect(rises)
        except Exception as error:
            warn_once("diagnose", f"growing memory could not be diagnosed: {error!r}")
        wall, cpu = time.monotonic() - start, time.thread_time()
        paused = self.boundaries.paused_seconds - paused
        pace = max(rise.steps_per_second for rise in rises.values())
        slowed = max(wall - (self.boundaries.count - steps + 1) / pace, 0) if pace else 0
        self._misses += not is_settled
        if not is_settled and self._misses <= _RETRIES:
            wait = float(_FIRST_RETRY_SECONDS << self._misses - 1)
        else:
            wait = max(_FIRST_WAIT_SECONDS << self._diagnoses, (cpu + paused) / _MOST_SHARE)
            self._diagnoses += 1
        self._test_at = time.monotonic() + wait
        costs = {"wall": wall, "cpu": cpu, "paused": paused, "slowed": slowed}
        log.debug("diagnosed %s", costs, extra={f"{k}_seconds": v for k, v in costs.items()})

    def _inspect(self, rises: dict[str, Rise]) -> bool:
        """False if it found no line, and another try might."""
        if of_children := rises.get("children"):
            self.children.ask(of_children, -1 if self.step is None else self.step)
        own = {name: rise for name, rise in rises.items() if name not in ("children", "heap")}
        # The heap shows a leak while freed pages still hide it from the host's count.
        source = "host" if "host" in rises or "heap" not in rises else "heap"
        if source in rises:
            own["host"] = rises[source]
        if not own:
            return True
        with importing:
            from stepwatch.client.diagnose.inspection import Inspection, Target
        in_heap = rises["heap"].bytes_per_second if "heap" in rises else 0
        target = Target(
            own,
            lambda name: self._trends[source if name == "host" else name].held_bytes,
            with_small_objects="host" in own and in_heap < own["host"].bytes_per_second / 2,
            watch_seconds=max(
                _LEAST_WATCH_SECONDS, (time.monotonic() - self._started_at) * _WATCH_SHARE
            ),
        )
        inspection = Inspection(target, self.boundaries, self._hurry)
        found = inspection.run(with_holders=True)
        for allocator, sites in found.items():
            self._keeping_lines |= {
                s.holder: s.stack for s in sites if s.kind == SITE_KIND_KEEPS and s.stack
            }
            self._send(self._write(allocator, sites, self.step, inspection.steps_per_second))
        rated = [
            site
            for sites in found.values()
            for site in sites
            if site.rate and site.kind != SITE_KIND_UNEXPLAINED
        ]
        is_fragmentation = rises.keys() == {"host"} and "heap" in self._trends and not rated
        return is_fragmentation or any(site.stack for site in rated)

    def _diagnose_at_death(self, latest: Mapping[str, Reading]) -> None:
        with importing:
            from stepwatch.client.diagnose.containers import find_holders
        holders, _ = find_holders(None, lambda: None)
        for allocator, reading in latest.items():
            sites = [
                Site(SITE_KIND_KEEPS, self._keeping_lines.get(h.name, ()), h.name, h.contents, size)
                for h in holders
                if (size := h.bytes.get(allocator, 0)) > reading.held_bytes * _LEAST_SHARE_AT_DEATH
            ]
            if sites:
                self._send(self._write(allocator, sites, self.step, 0))

    def _report_from_child(self, sites: list[Site], step: int, steps_per_second: float) -> None:
        sites = [replace(s, rate=s.rate and s.rate / (steps_per_second or 1)) for s in sites]
        number = None if step < 0 else step
        self._send_from_child(self._write("children", sites, number, steps_per_second))

    def _write(
        self, allocator: str, sites: Sequence[Site], step: int | None, steps_per_second: float
    ) -> Diagnosis:
        return Diagnosis(
            at_micros=time.time_ns() // 1000,
            step=step,
            allocator=allocator,
            sites=[write_site(site, steps_per_second, self._with_source) for site in sites],
        )
