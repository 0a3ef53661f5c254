"""What a reading's time means, since a log may have times with no date, or none at all."""

from datetime import UTC, datetime
from typing import Literal

from stepwatch.wire.times import WALL_CLOCK_MICROS

Clock = Literal["dated", "elapsed", "none"]
"""With `elapsed`, only intervals are real. With `none`, readings are put a second apart."""

ELAPSED_METHOD = "imported_elapsed"
"""The `method` of memory whose times count from the start of its log."""

FIRST_DATE = datetime.fromtimestamp(WALL_CLOCK_MICROS / 1e6, UTC)


def is_dated(moment: datetime) -> bool:
    """An earlier time only puts readings in order, and must not be shown as a date."""
    return moment >= FIRST_DATE
