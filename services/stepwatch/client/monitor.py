"""The thread that samples memory and answers SIGTERM, for all of a process's open runs."""

from __future__ import annotations

import os
import threading
import time
from typing import Protocol

from stepwatch.client import sigterm
from stepwatch.client.delivery.destination import importing
from stepwatch.client.measure.peaks import Peaks
from stepwatch.client.warn import warn_once

_TICK_SECONDS = 0.1
# A process whose other threads hardly ran in the last tick has taken no memory in it.
_IDLE_TICK_SECONDS, _IDLE_CPU_SECONDS = 0.25, 0.0005
# How long a job that would have died at once is kept alive to report it.
_LAST_REPORT_SECONDS = 2.0


class Member(Protocol):
    @property
    def resets_peaks(self) -> bool: ...

    def tick(self) -> None: ...

    def report_stop(self, seconds: float) -> None:
        """The process was asked to end. Wait at most so long for the server to hear of it."""


class Monitor:
    """It lasts from the first run's start to the last one's end, and leaves nothing behind."""

    _current: Monitor | None = None
    _lock = threading.RLock()
    # A forked child may not use the accelerators that its parent has started.
    _may_find_accelerators = True

    def __init__(self) -> None:
        self.peaks = Peaks(Monitor._may_find_accelerators)
        self._members: list[Member] = []
        self._users = 0
        self._listener: sigterm.SigtermListener | None = None
        self._is_answering = False

    @classmethod
    def acquire(cls) -> Monitor:
        """Call `add` next, and `release` when the run ends."""
        with cls._lock:
            if cls._current is None:
                cls._current = cls()
                cls._current._start()
            cls._current._users += 1
            return cls._current

    def add(self, member: Member) -> None:
        with self._lock:
            self._set_members([*self._members, member])

    def release(self, member: Member) -> None:
        with self._lock:
            self._set_members([other for other in self._members if other is not member])
            self._users -= 1
            if self._users:
                return
            Monitor._current = None
            self.peaks.close()
            if listener := self._listener:
                listener.close()
                # The job ended in the moments by which we had put off its death.
                if self.has_unanswered_sigterm() and listener.is_fatal():
                    listener.kill()

    def has_unanswered_sigterm(self) -> bool:
        """A job's own handler may end it before this thread has had its turn."""
        listener = self._listener
        return bool(
            listener and (listener.is_waiting() or self._is_answering) and listener.is_ours()
        )

    def _set_members(self, members: list[Member]) -> None:
        self._members = members
        self.peaks.may_reset = any(member.resets_peaks for member in members)

    def _start(self) -> None:
        try:
            self._listener = sigterm.SigtermListener() if sigterm.IS_SUPPORTED else None
            threading.Thread(target=self._run, name="stepwatch-monitor", daemon=True).start()
        except (RuntimeError, OSError, AttributeError) as error:
            self._listener = None
            warn_once("monitor", f"memory is measured only at steps, as no thread starts: {error}")
        if self._listener:
            self._listener.follow()

    def _run(self) -> None:
        with self._lock:
            listener = self._listener
        others_cpu = 0.0
        while Monitor._current is self:
            try:
                before, others_cpu = others_cpu, time.process_time() - time.thread_time()
                is_idle = others_cpu - before < _IDLE_CPU_SECONDS
                pause = _IDLE_TICK_SECONDS if is_idle else _TICK_SECONDS
                if listener is None:
                    time.sleep(pause)
                elif listener.is_waiting(pause):
                    self._answer(listener)
                self._tick(listener)
            except Exception as error:
                if not isinstance(error, MemoryError):
                    warn_once("monitor", f"a fault in measuring memory: {error!r}")
                time.sleep(_TICK_SECONDS)

    def _tick(self, listener: sigterm.SigtermListener | None) -> None:
        with self._lock:
            if listener and Monitor._current is self:
                listener.follow()
        with importing:
            self.peaks.read(only_host=True)
            for member in self._members:
                member.tick()

    def _answer(self, listener: sigterm.SigtermListener) -> None:
        self._is_answering = True
        try:
            if listener.wait(0):
                deadline = time.monotonic() + _LAST_REPORT_SECONDS * listener.is_fatal()
                for member in self._members:
                    member.report_stop(max(deadline - time.monotonic(), 0))
        finally:
            if listener.is_fatal():
                listener.kill()
            self._is_answering = False

    @classmethod
    def _after_fork(cls) -> None:
        parents, cls._current, cls._lock = cls._current, None, threading.RLock()
        if parents is None:
            return
        cls._may_find_accelerators &= not parents.peaks.has_accelerators
        if listener := parents._listener:
            listener.close()
            # A child inherits no alarm, so SIGTERM has come since the fork.
            if listener.is_fatal():
                listener.kill()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Monitor._after_fork)
