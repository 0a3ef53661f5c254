"""How a process ended, as its parent sees it, and what that makes of its last heartbeat."""

import fcntl
import os
import signal
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from stepwatch.wire.v1.payload_pb2 import (
    STATUS_FAILED,
    STATUS_FINISHED,
    STATUS_RUNNING,
    STATUS_STOPPED,
    Heartbeat,
)

_REQUESTS_TO_END = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
# PIDFD_GET_INFO, PIDFD_INFO_EXIT and `struct pidfd_info` of linux/pidfd.h.
_GET_INFO, _INFO_EXIT, _INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")


class Exit(NamedTuple):
    """Neither is set if it is not known."""

    code: int | None = None
    signal: int | None = None

    @classmethod
    def of(cls, returncode: int) -> "Exit":
        return cls(code=returncode) if returncode >= 0 else cls(signal=-returncode)

    def find_shells_signal(self) -> int | None:
        """A shell exits with 128 plus the signal that ended its last command."""
        number = (self.code or 0) - 128
        return number if number in signal.valid_signals() else None


class ExitHandle:
    """From Linux 6.15, any process that holds one learns how another ended, once that is reaped."""

    def __init__(self, pid: int) -> None:
        self._file: int | None = None
        with suppress(OSError, AttributeError):
            self._file = os.pidfd_open(pid)

    def read(self) -> Exit | None:
        if self._file is not None:
            with suppress(OSError):
                answer = fcntl.ioctl(self._file, _GET_INFO, _INFO.pack(_INFO_EXIT, 0))
                mask, status = _INFO.unpack(answer)
                if mask & _INFO_EXIT:
                    return Exit.of(os.waitstatus_to_exitcode(status))
        return None

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


def conclude(
    last: Heartbeat, ended: Exit, was_asked_to_end: bool, claim_oom_kill: Callable[[], bool]
) -> Heartbeat:
    """What the process itself said is kept: its error, its traceback and its context."""
    final = Heartbeat()
    final.CopyFrom(last)
    if ended != Exit():
        final.ClearField("exit_code")
        final.MergeFrom(Heartbeat(exit_code=ended.code, signal=ended.signal))
    number = ended.signal or ended.find_shells_signal()
    has_vanished = ended == Exit() and last.status == STATUS_RUNNING
    if (number == signal.SIGKILL or has_vanished) and claim_oom_kill():
        final.status, final.signal = STATUS_FAILED, signal.SIGKILL
        final.error = "killed by the kernel, out of memory"
    elif last.status in (STATUS_FAILED, STATUS_STOPPED) or (ended == Exit() and not has_vanished):
        pass
    elif number in _REQUESTS_TO_END or (was_asked_to_end and last.status == STATUS_RUNNING):
        final.status, final.signal = STATUS_STOPPED, number or signal.SIGTERM
    elif ended.code == 0:
        final.status = STATUS_FINISHED
    else:
        final.status, final.error = STATUS_FAILED, _describe_exit(ended)
    return final


def _describe_exit(ended: Exit) -> str:
    if ended.signal is not None:
        names = {known.value: known.name for known in signal.Signals}
        return f"killed by {names.get(ended.signal, f'signal {ended.signal}')}"
    if ended.code is not None:
        return f"exited with code {ended.code}"
    return "ended abruptly, and its parent did not say how"
