"""Cuts a series of steps into blocks of about 20, however its points arrive."""

from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stepwatch.alerts.contract import SECONDS, STEP, SYNC_WAIT, Points, Series, as_step

BLOCK_STEPS = 20
_WIDTH = SYNC_WAIT + 1


class Block(NamedTuple):
    """Rows of `Batch.durations`, one after another."""

    values: "array[float]"

    def get_column(self, column: int) -> list[float]:
        return self.values[column::_WIDTH].tolist()

    @property
    def seconds(self) -> float:
        return self.values[SECONDS - _WIDTH]

    @property
    def first_step(self) -> int | None:
        return as_step(self.values[STEP])

    @property
    def last_step(self) -> int | None:
        return as_step(self.values[STEP - _WIDTH])


def cut_blocks(
    points: Points,
    get_unfinished: Callable[[Series], "array[float]"],
    by_number: bool = False,
) -> Iterator[tuple[Series, Block]]:
    """Rows that fill no block yet are kept in the array that `get_unfinished` gives.

    With `by_number`, a block ends before a step whose number is a multiple of 20. Workers then cut
    at the same steps, whichever of them were traced and wherever their series began.
    """
    values = array("d", points.rows.tobytes())
    for series, start, stop in points.spans():
        rows = get_unfinished(series)
        rows += values[start * _WIDTH : stop * _WIDTH]
        first = 0
        while first < len(rows):
            steps = _count_to_multiple(rows[first + STEP]) if by_number else BLOCK_STEPS
            end = first + steps * _WIDTH
            if end > len(rows):
                break
            yield series, Block(rows[first:end])
            first = end
        del rows[:first]


def _count_to_multiple(number: float) -> int:
    """From 10 to 29."""
    if (step := as_step(number)) is None:
        return BLOCK_STEPS
    return (-step - BLOCK_STEPS // 2) % BLOCK_STEPS + BLOCK_STEPS // 2
