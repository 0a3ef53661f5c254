"""Which of a shard's files to merge: those of like size, so that a row is rewritten few times."""

from bisect import bisect
from collections.abc import Iterator, Sequence

from stepwatch.store.lake.change import FILE_BYTES
from stepwatch.store.lake.partition import File

SIZES = (16 << 10, 512 << 10, 16 << 20, FILE_BYTES // 2)
"""The bounds between like sizes. A file that is larger than the last is left as it is."""
# A change to a table without times has to look into every file, so that one has fewer.
_MOST_FILES = {True: 32, False: 4}


def choose_files(files: Sequence[File], is_timed: bool) -> Iterator[list[File]]:
    """Each list becomes one file. Its members are neighbours in time."""
    for size in range(len(SIZES)):
        alike = (file for file in files if bisect(SIZES, file.size_bytes) == size)
        chosen: list[File] = []
        total_bytes = 0
        for file in sorted(alike, key=lambda file: file.span):
            if total_bytes + file.size_bytes > FILE_BYTES:
                yield chosen
                chosen, total_bytes = [], 0
            chosen.append(file)
            total_bytes += file.size_bytes
        if len(chosen) >= _MOST_FILES[is_timed]:
            yield chosen
