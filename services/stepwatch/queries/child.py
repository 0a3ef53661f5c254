"""One query process, as the store's process sees it: started, measured and killed."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from stepwatch.errors import StepwatchError, explain_os_errors
from stepwatch.queries.messages import Channel, LakeSetup, Setup

# It starts with no other variable, and so with none that holds a token or a key.
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONHOME", "SYSTEMROOT")
_PIPE_BYTES = 1 << 20


class Child:
    def __init__(self) -> None:
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            # Arrow's own allocator and NumPy's threads would reserve more than the process may.
            "ARROW_DEFAULT_MEMORY_POOL": "system",
            "OPENBLAS_NUM_THREADS": "1",
        }
        with explain_os_errors("start a query process"):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stepwatch.queries.process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                # Ctrl-C is for its parent, which decides what stops. Not a new session: Linux would
                # give that an equal share of the cores, whatever its niceness.
                process_group=0,
            )
        assert self._process.stdin
        assert self._process.stdout
        self._pipes = (self._process.stdout, self._process.stdin)
        if sys.platform == "linux":
            import fcntl

            for pipe in self._pipes:
                with suppress(OSError):
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self.pid = self._process.pid
        self._usage = psutil.Process(self.pid)
        self.channel = Channel(*self._pipes)
        self.setup: Setup | LakeSetup | None = None
        self.archive_views: list[str] | None = None
        self.idle_since = time.monotonic()
        # Why it was killed.
        self.error: StepwatchError | None = None
        # Set while it has a query. The pool calls it often, from its own thread.
        self.check: Callable[[], None] | None = None

    def measure_memory(self) -> int:
        """Resident bytes, without the libraries' code, which all the processes share."""
        try:
            memory = self._usage.memory_info()
        except psutil.Error:
            return 0
        return int(memory.rss - getattr(memory, "shared", 0))

    def measure_disk(self) -> int:
        total = 0
        if self.setup is not None:
            with suppress(OSError):
                for file in Path(self.setup.spill_folder).iterdir():
                    total += file.stat().st_size
        return total

    def is_alive(self) -> bool:
        return self.error is None and self._process.poll() is None

    def kill(self, error: StepwatchError) -> None:
        """Does not wait. Whoever is reading its channel gets `EOFError`."""
        self.error = self.error or error
        self._process.kill()

    def close(self) -> int:
        """Ends it, removes its temporary files, and returns its exit status."""
        self._process.kill()
        status = self._process.wait()
        for pipe in self._pipes:
            with suppress(OSError):
                pipe.close()
        if self.setup is not None:
            shutil.rmtree(self.setup.spill_folder, ignore_errors=True)
        return status
