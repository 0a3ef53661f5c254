"""Follows the workers that report from inside, and reports how each one's process ended."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from stepwatch.client.supervise.exits import Exit, ExitHandle
from stepwatch.client.supervise.registry import Entry, is_alive
from stepwatch.client.supervise.sending import Channels
from stepwatch.client.supervise.startup.folder import read_executable
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.payload_pb2 import STATUS_FAILED, STATUS_FINISHED, Heartbeat, Payload

# For a dead process to be reaped, and its parent to say how it ended.
_REAPING_SECONDS = 2.0

Conclude = Callable[[Heartbeat, Exit], Heartbeat]


@dataclass
class _Process:
    handle: ExitHandle
    executable: str
    seen_at_micros: int = 0
    gone_at: float | None = None
    files: list[Path] = field(default_factory=list)
    """Its workers, in the order in which it opened them."""


class Workers:
    def __init__(self, folder: Path, channels: Channels, conclude: Conclude) -> None:
        self._folder, self._channels, self._conclude = folder, channels, conclude
        self._processes: dict[int, _Process] = {}
        self._entries: dict[Path, Entry] = {}
        self._versions: dict[Path, tuple[int, int]] = {}
        self.ended: dict[Origin, Entry] = {}
        """Each name's latest ending, with the latest of all last."""
        self.crash: Entry | None = None
        """Of the latest Python process to start, if it crashed before it became a worker."""

    def has_python(self) -> bool:
        """Whether any process reports from inside, or still may."""
        return any(process.gone_at is None for process in self._processes.values())

    def has_workers(self) -> bool:
        return any(entry.is_worker for entry in self._entries.values())

    def update(self, command_pid: int, command_exit: Exit | None) -> None:
        """Once the command has ended, nothing is left for later."""
        self._read_folder()
        for pid, process in self._processes.items():
            if process.gone_at is None and is_alive(pid):
                process.seen_at_micros = time.time_ns() // 1000
            else:
                process.gone_at = process.gone_at or time.monotonic()
        # Again, for the ending that a process wrote just before it was found gone.
        self._read_folder()
        for pid, process in list(self._processes.items()):
            if pid == command_pid and command_exit is not None:
                self._end(pid, command_exit)
            elif process.gone_at is None:
                self._tend_living(pid, process)
            elif pid == command_pid:
                continue
            elif (ended := process.handle.read() or self._read_exit(pid)) is not None:
                self._end(pid, ended)
            elif command_exit is not None or time.monotonic() > process.gone_at + _REAPING_SECONDS:
                self._end(pid, self._infer_exit(pid, command_exit or Exit()))

    def blame_last(self, command_exit: Exit) -> None:
        """For a command that failed although its workers finished, as a script's last line may."""
        *_, entry = self.ended.values()
        if any(other.heartbeat.status != STATUS_FINISHED for other in self.ended.values()):
            return
        # A scheduler's warning kills a shell, and the job under it goes on.
        if command_exit.signal in (signal.SIGUSR1, signal.SIGUSR2):
            return
        final = self._conclude(entry.heartbeat, command_exit)
        if final.status == STATUS_FAILED:
            final.error = f"this worker had finished, and then the command failed: {final.error}"
        if self.crash is not None:
            final.error += f"\n{self.crash.heartbeat.error}"
            final.traceback = self.crash.heartbeat.traceback
        final.at_micros = time.time_ns() // 1000
        self._send(entry, final)

    def _read_folder(self) -> None:
        files = [Path(found.path) for found in os.scandir(self._folder)]
        present = {int(file.stem): file for file in files if file.suffix == ".python"}
        for pid in present.keys() - self._processes.keys():
            with suppress(FileNotFoundError):
                executable = os.fsdecode(present[pid].read_bytes())
                self._processes[pid] = _Process(ExitHandle(pid), executable)
                self.crash = None
        for pid in self._processes.keys() - present.keys():
            if not self._processes[pid].files:
                self._forget(pid)
        changed = []
        for file in files:
            if file.suffix == ".worker" and int(file.name.partition("-")[0]) in self._processes:
                status = file.stat()
                if self._versions.get(file) != (status.st_ino, status.st_mtime_ns):
                    self._versions[file] = (status.st_ino, status.st_mtime_ns)
                    changed.append((status.st_mtime_ns, file))
        for _, file in sorted(changed):
            if (entry := Entry.read(file)) is not None:
                if file not in self._entries:
                    self._processes[entry.pid].files.append(file)
                self._entries[file] = entry

    def _tend_living(self, pid: int, process: _Process) -> None:
        if read_executable(pid) not in ("", process.executable):
            # It has replaced itself with another program, which is then sampled from outside.
            self._end(pid, None)
            return
        for file in list(process.files):
            entry = self._entries[file]
            if entry.has_ended and entry.is_sent and file != process.files[-1]:
                self._report(file, Exit(), 0)
                process.files.remove(file)

    def _end(self, pid: int, ended: Exit | None) -> None:
        """The exit belongs to the last of its runs, and to any that it left open."""
        process = self._processes[pid]
        for file in process.files:
            is_earlier = self._entries[file].has_ended and file != process.files[-1]
            self._report(file, Exit() if is_earlier else ended, process.seen_at_micros)
        self._forget(pid)

    def _report(self, file: Path, ended: Exit | None, seen_at_micros: int) -> None:
        entry, replaced = self._entries.pop(file), Path(f"{file}.replaced")
        del self._versions[file]
        file.unlink()
        last = entry.heartbeat
        if not entry.is_worker:
            self.crash = entry
        elif not replaced.exists():
            final = self._conclude(last, Exit(code=0) if ended is None else ended)
            if ended is None:
                final.ClearField("exit_code")
            if final != last or not entry.is_sent:
                # No later than it has to be, or it would overrule the next process of that name.
                final.at_micros = max(last.at_micros + 1, 0 if entry.has_ended else seen_at_micros)
                self._send(entry, final)
            self.ended.pop(entry.origin, None)
            self.ended[entry.origin] = replace(entry, heartbeat=final)

    def _send(self, entry: Entry, final: Heartbeat) -> None:
        channel = self._channels.get(entry.destination, entry.spool)
        channel.send_ending(entry.origin, Payload(heartbeat=final))

    def _read_exit(self, pid: int) -> Exit | None:
        try:
            status = int((self._folder / f"{pid}.exit").read_text())
        except FileNotFoundError:
            return None
        return Exit.of(os.waitstatus_to_exitcode(status))

    def _infer_exit(self, pid: int, command_exit: Exit) -> Exit:
        """A shell that ends just after a worker has vanished tells of the signal that killed it."""
        if (self._folder / f"{pid}.crash").exists():
            return Exit(code=1)
        has_vanished = any(not self._entries[f].has_ended for f in self._processes[pid].files)
        return Exit(signal=command_exit.find_shells_signal() if has_vanished else None)

    def _forget(self, pid: int) -> None:
        self._processes.pop(pid).handle.close()
        for suffix in ("python", "exit", "crash"):
            (self._folder / f"{pid}.{suffix}").unlink(missing_ok=True)
