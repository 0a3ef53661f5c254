"""What the processes above this one say about a launch, where its variables say too little.

psutil is imported only in ranks that need it, because it would slow every `init`.
"""

import os
import re
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Birth(NamedTuple):
    at_seconds: float
    identity: tuple[object, ...]
    """No other process has it, on any machine."""


class Spawned(NamedTuple):
    parent: int
    rank: int
    launch: int
    """Tells apart the launches of one parent."""


def read_birth(pid: int) -> Birth:
    """The same for whichever process asks."""
    host = socket.gethostname()
    with suppress(OSError, ValueError, IndexError):
        ticks = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
        booted_at = int(re.findall(rb"\nbtime (\d+)", Path("/proc/stat").read_bytes())[0])
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        # Containers on a host's network have its name, and each numbers its processes from 1.
        container = Path("/proc/self/ns/pid").stat().st_ino
        at_seconds = booted_at + ticks / os.sysconf("SC_CLK_TCK")
        return Birth(at_seconds, (host, boot, container, pid, ticks))
    import psutil

    with suppress(psutil.Error, OSError):
        at_seconds = psutil.Process(pid).create_time()
        return Birth(at_seconds, (host, pid, at_seconds))
    return Birth(time.time(), (host, pid))


def read_first_variables(pid: int) -> Mapping[str, str] | None:
    """Those that the process was started with, and not those that it has set since."""
    import psutil

    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).environ()
    return None


def find_setter(variable: str) -> int:
    """The nearest ancestor that was started without it: the launcher, above any wrapper script."""
    import psutil

    pid = os.getppid()
    with suppress(psutil.Error, OSError):
        while variable in (process := psutil.Process(pid)).environ() and process.ppid():
            pid = process.ppid()
    return pid


def runs_our_python(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).exe() == psutil.Process().exe()
    return False


def find_spawned() -> Spawned | None:
    """torch.multiprocessing.spawn sets no variable. The rank is an argument of its process."""
    spawn = sys.modules.get("torch.multiprocessing.spawn")
    processes = sys.modules.get("multiprocessing.process")
    if spawn is None or processes is None:
        return None
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        process = processes.current_process()
        if process._target is spawn._wrap:
            rank = int(process._args[1])
            # A parent numbers its children as it makes them, which is by rank unless in parallel.
            in_order = os.environ.get("TORCH_MP_PARALLEL_START") != "1"
            first = process._identity[-1] - rank if in_order else 0
            return Spawned(processes.parent_process().pid, rank, first)
    return None
