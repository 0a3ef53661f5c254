"""The memory that this process shares with others: its tightest cgroup, or else the machine."""

from pathlib import PurePosixPath
from typing import NamedTuple

from stepwatch.client.measure.counters import read_file, read_sizes

ROOT = ""
"""Where `/proc` and `/sys` are."""


class Use(NamedTuple):
    held_bytes: int
    limit_bytes: int


class _Version(NamedTuple):
    mount: str
    limit: str
    unreclaimable: tuple[str, ...]
    """Fields of memory.stat. Page cache is left out, and tmpfs, such as /dev/shm, is `shmem`."""
    swap_limit: str
    oom_kills: str


_V1 = _Version(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    ("total_rss", "total_shmem", "total_swap"),
    "memory.memsw.limit_in_bytes",
    "memory.oom_control",
)
_V2 = _Version(
    "sys/fs/cgroup",
    "memory.max",
    ("anon", "shmem", "kernel_stack", "pagetables", "slab_unreclaimable", "sock"),
    "memory.swap.max",
    "memory.events",
)


class Pool:
    """Limits are read each time, since a container can be resized while it runs.

    Swap puts off the kill, so it counts in both the use and the limit.
    """

    def __init__(self) -> None:
        self._groups = _find_groups()
        self.least_limit_bytes: int | None = None
        """The most that one process could hold, if it were alone."""

    def read(self) -> Use:
        """Of the machine, our cgroup and its ancestors, the one with the least room."""
        machine, swap_bytes = _read_machine()
        uses, limits = [machine], [machine.limit_bytes]
        for folder, version in self._groups:
            limit = _read_limit(folder, version, swap_bytes)
            if limit is None or limit >= machine.limit_bytes:
                continue
            limits.append(limit)
            if sizes := read_sizes(f"{folder}/memory.stat", *version.unreclaimable):
                swapped = swap_bytes and _read_number(f"{folder}/memory.swap.current")
                uses.append(Use(sum(sizes.values()) + (swapped or 0), limit))
        self.least_limit_bytes = min(limits)
        return min(uses, key=lambda use: use.limit_bytes - use.held_bytes)


def list_oom_files() -> list[str]:
    """Those with a line `oom_kill N`, from our own cgroup's upwards."""
    return [f"{folder}/{version.oom_kills}" for folder, version in _find_groups()]


def _find_groups() -> list[tuple[str, _Version]]:
    """In a container, the path may be the host's. The mount's own root then has our limit."""
    groups = []
    for line in read_file(f"{ROOT}/proc/self/cgroup").decode(errors="replace").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            version, path = _V1 if controllers else _V2, PurePosixPath(name)
            groups += [(f"{ROOT}/{version.mount}{at}", version) for at in (path, *path.parents)]
    return [(folder, v) for folder, v in groups if read_file(f"{folder}/{v.limit}")]


def _read_limit(folder: str, version: _Version, swap_bytes: int) -> int | None:
    limit = _read_number(f"{folder}/{version.limit}")
    if limit is None or not swap_bytes:
        return limit
    allowed = _read_number(f"{folder}/{version.swap_limit}")
    if allowed is None:
        return limit + swap_bytes
    # The first version's limit is on memory and swap together.
    return min(limit + swap_bytes, allowed if version is _V1 else limit + allowed)


def _read_number(path: str) -> int | None:
    text = read_file(path).strip()
    return int(text) if text.isdigit() else None


def _read_machine() -> tuple[Use, int]:
    """With the size of its swap."""
    sizes = read_sizes(f"{ROOT}/proc/meminfo", "MemTotal", "MemAvailable", "SwapTotal", "SwapFree")
    if "MemAvailable" not in sizes:
        import psutil

        memory = psutil.virtual_memory()
        return Use(memory.total - memory.available, memory.total), 0
    swap_bytes = sizes.get("SwapTotal", 0)
    limit = sizes["MemTotal"] + swap_bytes
    return Use(limit - sizes["MemAvailable"] - sizes.get("SwapFree", 0), limit), swap_bytes
