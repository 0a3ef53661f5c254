"""Passes signals on to the command, once each.

The command stays in our process group, so the terminal and job control work as they do without us.
But then Ctrl-C, a signal to the group, and a scheduler that signals every process have all reached
it already, and a signal does not say whom else it was sent to. So a third process, the witness,
sits in the group with its signals blocked. What it got too is not passed on.
"""

import os
import queue
import resource
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import NoReturn

PASSED_ON = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGALRM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGXCPU, signal.SIGWINCH),
    *(signal.SIGTSTP, signal.SIGCONT),
)
# A scheduler signals a job's processes one at a time.
_LATE_SIGNAL_SECONDS = 0.05
_ANSWER_SECONDS = 5
# It reads signal numbers, and says whether each is pending. If its input ends, the supervisor was
# killed with SIGKILL, which is passed on too. `pkill -f stepwatch` must not match its command line.
_WITNESS = """
import os, signal, sys
folder, pid = (sys.stdin.buffer.readline()[:-1] for _ in range(2))
for line in sys.stdin.buffer:
    is_pending = int(line) in signal.sigpending()
    if is_pending:
        signal.sigwait([int(line)])
    os.write(1, b"%d" % is_pending)
try:
    os.kill(int(pid), signal.SIGKILL)
finally:
    import shutil
    shutil.rmtree(folder)
"""


class Signals:
    """Made on the main thread, before the command starts."""

    def __init__(self) -> None:
        self._received: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._witness: subprocess.Popen[bytes] | None = None
        for number in (*PASSED_ON, signal.SIGCHLD):
            # The command must inherit what is ignored, as under nohup.
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGCHLD:
                signal.signal(number, self._receive)

    def start_witness(self, command_pid: int, folder: str) -> None:
        """After the command, so that a signal that the witness has got has reached both."""
        python = os.path.realpath(sys.executable)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with suppress(OSError):
                self._witness = subprocess.Popen(
                    [python, "-I", "-S", "-c", _WITNESS],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._tell(b"%s\n%d\n" % (os.fsencode(folder), command_pid))

    def wait(self, seconds: float) -> int | None:
        """The next signal to pass on. None if the time is up, or a child has changed state."""
        try:
            number = self._received.get(timeout=seconds)
        except queue.Empty:
            return None
        return None if number == signal.SIGCHLD else number

    def was_sent_to_group(self, number: int) -> bool:
        if self._ask(number):
            return True
        time.sleep(_LATE_SIGNAL_SECONDS)
        return self._ask(number)

    def suspend(self) -> None:
        """Until SIGCONT, so that the shell sees its job stop."""
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._receive)

    def close(self) -> None:
        if self._witness is not None:
            self._witness.kill()
            self._witness.wait()
            self._witness = None

    def _receive(self, number: int, _: object) -> None:
        self._received.put(number)

    def _ask(self, number: int) -> bool:
        witness = self._witness
        if witness is None or witness.stdout is None or not self._tell(b"%d\n" % number):
            return False
        answer = select.poll()
        answer.register(witness.stdout, select.POLLIN)
        if not answer.poll(_ANSWER_SECONDS * 1000):
            # Somebody has stopped it.
            self.close()
            return False
        return witness.stdout.read(1) == b"1"

    def _tell(self, line: bytes) -> bool:
        with suppress(OSError):
            return bool(self._witness and self._witness.stdin and self._witness.stdin.write(line))
        return False


def pass_on(number: int, pid: int, was_sent_to_group: bool) -> None:
    with suppress(OSError):
        if not was_sent_to_group or os.getpgid(pid) != os.getpgrp():
            os.kill(pid, number)


def exit_like(returncode: int) -> NoReturn:
    """A negative code is a signal to die of, which a shell and a scheduler tell from an exit."""
    if returncode < 0:
        # The command has left its own core file.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-returncode, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-returncode])
        signal.raise_signal(-returncode)
    # The first process of a container cannot die of its own signal.
    sys.exit(returncode if returncode >= 0 else 128 - returncode)
