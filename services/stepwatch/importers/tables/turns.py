"""Rows in which several GPUs take turns, with no column that says which is which."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, median_low, mode

MOST_GPUS = 16
# Rows this close may be one sweep over the GPUs, even if no longer pause follows.
_SWEEP_GAP_MICROS = 50_000


@dataclass
class Turns:
    count: int
    # A pause longer than this starts a new sweep, even after one that was cut short.
    pause_micros: float = float("inf")
    _turn: int = -1
    _previous_micros: int | None = None

    def next_allocator(self, at_micros: int | None) -> str:
        if at_micros and at_micros - (self._previous_micros or at_micros) > self.pause_micros:
            self._turn = -1
        self._turn, self._previous_micros = (self._turn + 1) % self.count, at_micros
        return f"cuda:{self._turn}"


class TimesOfRows(Turns):
    """Keeps the time of each turn, even that of a GPU which gave no value."""

    def __init__(self) -> None:
        super().__init__(1)
        self.times: list[int] = []

    def next_allocator(self, at_micros: int | None) -> str:
        self.times += [at_micros] if at_micros and len(self.times) < 10_000 else []
        return "cuda:0"


def turns_by_time(times: Sequence[int]) -> Turns | None:
    """nvidia-smi reads its GPUs within moments of each other, and then pauses."""
    gaps = [later - earlier for earlier, later in pairwise(times)]
    if not gaps:
        return None
    # Not the longest gap, which may be a restart of the logger.
    pause = sorted(gaps)[-1 - len(gaps) // (2 * MOST_GPUS)] / 2
    ends = [0, *(row for row, gap in enumerate(gaps, start=1) if gap > pause), len(times)]
    sweeps = [end - start for start, end in pairwise(ends)]
    count = mode(sweeps)
    is_regular = sweeps.count(count) >= 0.8 * (len(sweeps) - 1)
    is_sure = sweeps.count(count) > 3 or median_low(gaps) < _SWEEP_GAP_MICROS
    return Turns(count, pause) if 1 < count <= MOST_GPUS and is_regular and is_sure else None


def count_by_lines(lines: Sequence[int]) -> int | None:
    """nvidia-smi in a shell's loop prints its header before each sweep."""
    turns = turns_by_time(lines)
    return turns.count if turns and len(lines) >= 3 * turns.count else None


def count_by_models(models: Sequence[str]) -> int | None:
    if len(set(models)) < 2:
        return None
    counts = range(2, min(MOST_GPUS, len(models) // 2) + 1)
    return next((count for count in counts if models[count:] == models[:-count]), None)


def count_by_size(times: Sequence[int], sizes: Sequence[int]) -> int | None:
    """How many series the sizes seem to alternate between. One series could do that too."""
    if times[1:] and median(b - a for a, b in pairwise(times)) > _SWEEP_GAP_MICROS:
        return None

    def change(lag: int) -> float:
        return sum(abs(b - a) for a, b in zip(sizes, sizes[lag:], strict=False)) / len(sizes[lag:])

    counts = range(2, min(MOST_GPUS, len(sizes) // 2) + 1)
    return next((count for count in counts if change(count) * 5 < change(1)), None)
