"""A data folder whose disk can be made full, without filling the machine's own."""

import errno
import os
import resource
import shutil
import subprocess
from contextlib import contextmanager

SIZE_BYTES = 2 << 30


def open_disk(folder):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={SIZE_BYTES}", "stepwatch-faults", folder]
    mounted = subprocess.run(mount, capture_output=True).returncode == 0
    return Tmpfs(folder) if mounted else FileLimit()


class Tmpfs:
    method = "ENOSPC on a tmpfs"

    def __init__(self, folder):
        self._folder = folder

    @contextmanager
    def full(self, writers):
        """Yields a function that takes whatever room has come free."""
        self._resize(shutil.disk_usage(self._folder).used + (32 << 20))
        path = self._folder / "ballast"
        with path.open("wb", buffering=0) as ballast:

            def fill():
                try:
                    while True:
                        ballast.write(bytes(1 << 20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise

            yield fill
        path.unlink()
        self._resize(SIZE_BYTES)

    def _resize(self, size_bytes):
        subprocess.run(["mount", "-o", f"remount,size={size_bytes}", self._folder], check=True)

    def close(self):
        subprocess.run(["umount", "--lazy", self._folder], check=True)


class FileLimit:
    """For a user who may not mount: writes past a file's first page fail with EFBIG."""

    method = "RLIMIT_FSIZE"

    @contextmanager
    def full(self, writers):
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)

        def limit(soft):
            for process in writers:
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (soft, usual[1]))

        yield lambda: limit(os.sysconf("SC_PAGE_SIZE"))
        limit(usual[0])

    def close(self):
        """Nothing outlives the processes."""
