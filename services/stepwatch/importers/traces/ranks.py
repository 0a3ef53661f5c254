"""Which run and worker an event file's scalars belong to, where several processes wrote one log."""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from stepwatch.errors import BadInputError
from stepwatch.importers.content import open_content
from stepwatch.importers.traces.event_file import Scalar, read_event_file
from stepwatch.importers.traces.placement import Placement
from stepwatch.importers.traces.tags import may_be_memory
from stepwatch.wire.envelope import Origin

_RANK_FOLDER = re.compile(r"(?:rank|worker)[-_]?([0-9]{1,9})", re.IGNORECASE)
# MMEngine keeps every run's log in a folder of this name.
_INNER_FOLDER = "vis_data"
# The time, the host, and then the process's id and the writer's number, which old writers lack.
_NAME = re.compile(r"tfevents\.([0-9]{1,18})\.(.+?)(?:\.([0-9]{1,18})\.[0-9]+)?(?:\.v2)?(?:\.gz)?$")
# The ranks of one launch open their files this close together. Other files need not be read.
_LAUNCH_SECONDS = 600


class _Writer(NamedTuple):
    opened_at_seconds: int
    # The host, in natural order, and the process's id.
    process: tuple[str, int]


def find_origin(place: Placement, span: tuple[int, int]) -> Origin:
    """`span` has the times of the file's first and last memory scalars.

    Files that follow one another are one worker's restarts. Those written at once are ranks.
    """
    labels, folder = place.labels, place.run_folder
    rank = _RANK_FOLDER.fullmatch(folder.name)
    run = folder.parent.name if rank or folder.name == _INNER_FOLDER else folder.name
    worker = labels.worker or str(int(rank[1]) if rank else _count_before(place.path, span))
    return Origin(labels.job, labels.run or run or "import", worker)


def _count_before(path: Path, span: tuple[int, int]) -> int:
    own = _parse_name(path)
    if own is None:
        return 0
    before = set()
    for sibling in path.parent.glob("*tfevents*"):
        other = _parse_name(sibling)
        if other is None or other.process >= own.process or not sibling.is_file():
            continue
        if abs(other.opened_at_seconds - own.opened_at_seconds) <= _LAUNCH_SECONDS:
            theirs = _read_span(sibling, sibling.stat().st_mtime_ns)
            if theirs and theirs[0] <= span[1] and span[0] <= theirs[1]:
                before.add(other.process)
    return len(before)


def _parse_name(path: Path) -> _Writer | None:
    found = _NAME.search(path.name)
    if found is None:
        return None
    host = re.sub(r"[0-9]+", lambda number: number[0].zfill(20), found[2])
    return _Writer(int(found[1]), (host, int(found[3] or 0)))


@lru_cache(maxsize=4096)
def _read_span(path: Path, _changed_at_nanos: int) -> tuple[int, int] | None:
    first = last = 0
    # A bad file is reported when its own turn comes.
    with suppress(BadInputError), open_content(path) as content:
        for item in read_event_file(content, lambda _: None):
            if isinstance(item, Scalar) and item.at_micros and may_be_memory(item.tag):
                first, last = first or item.at_micros, item.at_micros
    return (first, last) if first else None
