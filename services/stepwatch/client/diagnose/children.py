"""Has the workers that multiprocessing forks, such as a data loader's, diagnose themselves.

They use memray alone. Going through a child's objects would copy its parent's pages.
"""

import ctypes
import mmap
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from stepwatch.client.delivery.destination import importing
from stepwatch.client.diagnose.boundaries import Boundaries
from stepwatch.client.diagnose.sites import Site
from stepwatch.client.diagnose.trigger import Rise
from stepwatch.client.measure.host import HostGauge

_POLL_SECONDS = 0.5
_MEASURING_SECONDS = 1.0
# Of all children's growth. One that has less is idle, or not the cause.
_LEAST_SHARE = 0.02

Report = Callable[[list[Site], int, float], None]
"""Takes the sites, with rates a second, and the parent's step and pace when it asked."""


class _Request(ctypes.Structure):
    _fields_ = (
        ("number", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("answered", ctypes.c_int64),
        ("bytes_per_second", ctypes.c_double),
        ("steps_per_second", ctypes.c_double),
    )


class Children:
    """Made before they are forked, so that they share its request."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._request = _Request.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Request)))

    def ask(self, rise: Rise, step: int) -> None:
        request = self._request
        request.bytes_per_second, request.steps_per_second = rise[1:]
        request.step = step
        request.number += 1

    def after_fork(self) -> None:
        """A child that goes on to run another program, or is not a worker, gets no thread."""
        if util := sys.modules.get("multiprocessing.util"):
            util.register_after_fork(self, Children._start)

    def _start(self) -> None:
        with suppress(RuntimeError):
            threading.Thread(target=self._run, name="stepwatch-diagnose", daemon=True).start()

    def _run(self) -> None:
        # A loader's workers are replaced at each epoch, and the next ones take over its request.
        seen = self._request.answered
        while True:
            time.sleep(_POLL_SECONDS)
            if (number := self._request.number) != seen:
                with suppress(Exception):
                    self._answer(number)
                seen = number

    def _answer(self, number: int) -> None:
        request, gauge = self._request, HostGauge()
        before = gauge.read(False).held_bytes
        time.sleep(_MEASURING_SECONDS)
        rate = (gauge.read(False).held_bytes - before) / _MEASURING_SECONDS
        if rate < request.bytes_per_second * _LEAST_SHARE:
            return
        with importing:
            from stepwatch.client.diagnose.inspection import Inspection, Target
        target = Target({"host": Rise(_MEASURING_SECONDS, rate, 0)}, lambda _: 0, False, 0)
        sites = Inspection(target, Boundaries(), threading.Event()).run(with_holders=False)
        request.answered = number
        self._report(sites["host"], request.step, request.steps_per_second)
