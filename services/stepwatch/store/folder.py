"""Who holds a data folder: a server, which says where it listens, or a passing command."""

import time
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from stepwatch.errors import UnavailableError

_RETRY_SECONDS = 0.05


class FolderLock:
    """The system releases it when its process dies, however that happens."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = FileLock(folder / "owner.lock", thread_local=False)
        self._address = folder / "server.url"

    def acquire_or_find_server(self) -> str | None:
        """Take the folder and return None, or return the URL of the server that has it.

        Waits while it is held by a process that does not listen: a command, or a starting server.
        """
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            while not self._try_acquire():
                try:
                    return self._address.read_text(encoding="utf-8")
                except FileNotFoundError:
                    time.sleep(_RETRY_SECONDS)
            self.withdraw()
        except OSError as error:
            raise UnavailableError(
                f"cannot use {self._folder} as a data folder: {error.strerror}"
            ) from error
        return None

    def acquire(self) -> None:
        """For work that cannot go through a server."""
        if other := self.acquire_or_find_server():
            raise UnavailableError(f"the server at {other} already holds {self._folder}")

    def _try_acquire(self) -> bool:
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return False
        return True

    def announce(self, url: str) -> None:
        draft = self._address.with_suffix(".draft")
        draft.write_text(url, encoding="utf-8")
        draft.replace(self._address)

    def withdraw(self) -> None:
        """Commands that come after this wait for the folder, and do not call a closing server."""
        self._address.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
