"""Which part of a run the reader has chosen. It is all in the URL."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from stepwatch.reports.filters import Filters
from stepwatch.reports.runs import Run
from stepwatch.wire.times import WALL_CLOCK_MICROS

Axis = Literal["time", "step"]

# As in charts.js, which ignores a zoom beyond the dates that JavaScript has.
_FURTHEST = 8e15


def read_zoom(low: str, high: str) -> tuple[float, float] | None:
    """A form sends empty ends when there is no zoom. What is no range is none either."""
    try:
        ends = float(low), float(high)
    except ValueError:
        return None
    return ends if -_FURTHEST < ends[0] < ends[1] < _FURTHEST else None


@dataclass(frozen=True)
class View:
    """An empty worker means all of them."""

    run: Run
    worker: str
    phase: str
    allocator: str
    axis: Axis
    metric: str
    # On the axis: step numbers, or milliseconds since 1970.
    zoom: tuple[float, float] | None = None

    @staticmethod
    def has_clock(run: Run) -> bool:
        """An import without times gets made-up ones."""
        return run.started_at.timestamp() * 1e6 >= WALL_CLOCK_MICROS

    @property
    def span(self) -> dict[str, Any]:
        """Bounds that let a scan skip the rest of history."""
        return {**self.run.key, "since": self.run.started_at, "until": self.run.last_seen_at}

    @property
    def filters(self) -> Filters:
        """Its times are always set, and within the run's, for the reason that `span` has."""
        first, last = (
            round(at.timestamp() * 1e6) for at in (self.run.started_at, self.run.last_seen_at)
        )
        steps = None
        if self.zoom and self.axis == "time":
            first = max(first, math.ceil(self.zoom[0] * 1000))
            last = min(last, math.floor(self.zoom[1] * 1000))
        elif self.zoom:
            steps = math.ceil(self.zoom[0]), math.floor(self.zoom[1])
        return Filters(self.worker, self.phase, (first, last), steps)

    def params(self, **changes: object) -> dict[str, object]:
        chosen = {"worker": self.worker, "phase": self.phase, "allocator": self.allocator}
        low, high = (str(end).removesuffix(".0") for end in self.zoom) if self.zoom else ("", "")
        shown = {"axis": self.axis, "metric": self.metric, "low": low, "high": high}
        return {**self.run.key, **chosen, **shown, **changes}
