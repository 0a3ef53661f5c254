"""A query process's life: it answers its parent's queries, one at a time, and dies with it."""

import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from stepwatch.queries.messages import Channel, LakeSetup, Query, Setup, Started
from stepwatch.queries.process.answer import answer
from stepwatch.queries.process.mirror import Mirror

_NICENESS = 12
_CHECK_SECONDS = 0.2
# The threads of deltalake and Arrow, several for each core, reserve stacks that they hardly use.
_LAKE_RESERVED_MB = 256 + 32 * (os.cpu_count() or 1)
# Temporary files outside any store, which nothing else would remove if the parent were killed.
_own_folders: list[str] = []


def main() -> None:
    threading.Thread(target=_die_with_parent, args=[os.getppid()], daemon=True).start()
    channel = Channel(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"))
    # Whatever a library prints must not get among the messages.
    os.dup2(2, 1)
    with suppress(EOFError):
        query: Query = channel.receive()[0]
        if isinstance(query.setup, LakeSetup):
            _answer_from_lake(query, channel)
        else:
            _answer_from_store(query, channel)
    _exit(0)


def _answer_from_store(query: Query, channel: Channel) -> None:
    mirror: Mirror | None = None
    while True:
        if isinstance(query.setup, Setup):
            if mirror is None:
                _give_way(query.setup.capacity.memory_mb)
            else:
                mirror.close()
            mirror = Mirror(query.setup, channel)
        assert mirror is not None
        mirror.update(query.sizes, query.archive_views)
        channel.send(Started())
        channel.send(answer(mirror, query.request, channel))
        query = channel.receive()[0]


def _answer_from_lake(query: Query, channel: Channel) -> None:
    from stepwatch.queries.process.lake import LakeViews

    views: LakeViews | None = None
    while True:
        assert isinstance(query.setup, LakeSetup)
        if views is None:
            _own_folders.append(query.setup.spill_folder)
            _give_way(query.setup.capacity.memory_mb + _LAKE_RESERVED_MB)
            views = LakeViews(query.setup)
        views.update(query.setup)
        channel.send(Started())
        channel.send(answer(views, query.request, channel))
        query = channel.receive()[0]


def _give_way(memory_mb: int) -> None:
    """Ingest gets the cores first, and a machine that is short of memory ends this process."""
    if sys.platform != "win32":
        os.nice(_NICENESS)
    if sys.platform == "linux":
        import resource

        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        # The parent kills it far sooner. This holds while the parent is too busy to look, and is
        # generous since it counts memory that is reserved and never touched.
        most_bytes = psutil.Process().memory_info().data + 2 * (memory_mb << 20)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _die_with_parent(parent: int) -> None:
    while os.getppid() == parent and psutil.pid_exists(parent):
        time.sleep(_CHECK_SECONDS)
    _exit(1)


def _exit(status: int) -> None:
    for folder in _own_folders:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)


if __name__ == "__main__":
    main()
