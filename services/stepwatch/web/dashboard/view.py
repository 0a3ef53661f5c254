"""Which part of a run the reader has chosen. It is all in the URL."""

from dataclasses import dataclass
from typing import Any, Literal

from stepwatch.reports.runs import Run
from stepwatch.wire.times import WALL_CLOCK_MICROS

Axis = Literal["time", "step"]


@dataclass(frozen=True)
class View:
    """An empty worker means all of them."""

    run: Run
    worker: str
    phase: str
    allocator: str
    axis: Axis
    metric: str

    @staticmethod
    def has_clock(run: Run) -> bool:
        """An import without times gets made-up ones."""
        return run.started_at.timestamp() * 1e6 >= WALL_CLOCK_MICROS

    @property
    def span(self) -> dict[str, Any]:
        """Bounds that let a scan skip the rest of history."""
        return {**self.run.key, "since": self.run.started_at, "until": self.run.last_seen_at}

    def params(self, **changes: object) -> dict[str, object]:
        chosen = {"worker": self.worker, "phase": self.phase, "allocator": self.allocator}
        return {**self.run.key, **chosen, "axis": self.axis, "metric": self.metric, **changes}
