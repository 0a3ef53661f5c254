"""One open folder for all the queries of a Python program.

A stream holds its folder until it ends, so a query beside it would wait for its own process.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from stepwatch.access.connect import Access, connect
from stepwatch.access.local import LocalAccess
from stepwatch.settings import Settings


@dataclass
class _Shared:
    access: Access
    opened: ExitStack
    users: int = 0


# Reentrant, because the garbage collector can close a dropped stream at any point.
_turn = threading.RLock()
_folders: dict[tuple[int, Path], _Shared] = {}


@contextmanager
def connect_shared(settings: Settings) -> Iterator[Access]:
    """Like `connect`. A folder stays open, with its first user's settings, until the last ends."""
    if settings.url is not None:
        with connect(settings) as access:
            yield access
        return
    key = (os.getpid(), settings.data.resolve())
    with _turn:
        if (shared := _folders.get(key)) is None:
            opened = ExitStack()
            shared = _Shared(opened.enter_context(connect(settings)), opened)
            if isinstance(shared.access, LocalAccess):
                _folders[key] = shared
        shared.users += 1
    try:
        if isinstance(shared.access, LocalAccess):
            with _turn:
                shared.access.refresh()
        yield shared.access
    finally:
        with _turn:
            shared.users -= 1
            if not shared.users:
                if _folders.get(key) is shared:
                    del _folders[key]
                shared.opened.close()
