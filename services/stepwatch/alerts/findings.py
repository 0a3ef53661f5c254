"""What rules take in, and what they say."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stepwatch.wire.times import LATEST_MICROS

Floats = NDArray[np.float64]
State = Literal["quiet", "pending", "firing"]


class Key(NamedTuple):
    """What an alert is about. At most one episode of it is open."""

    job: str
    run: str
    worker: str | None
    phase: str | None
    allocator: str | None
    rule: str


@dataclass(frozen=True)
class Finding:
    key: Key
    state: State
    seconds: float
    step: int | None = None
    summary: str = ""
    figures: dict[str, Any] = field(default_factory=dict)
    """Further columns of `alerts`."""


class Points(NamedTuple):
    """Steps of one series in time order. NaN is unknown.

    For memory, `values` are the peaks. For latency they are the durations, without traced steps'.
    """

    seconds: Floats
    steps: Floats
    values: Floats
    helds: Floats
    limits: Floats

    def cut(self, start: int, stop: int | None = None) -> "Points":
        seconds, steps, values, helds, limits = self
        part = slice(start, stop)
        return Points(seconds[part], steps[part], values[part], helds[part], limits[part])


class Watch(Protocol):
    """One rule on one series. Its states do not depend on how the series is cut into calls."""

    def prime(self, points: Points) -> None:
        """Take in history that was judged before a restart."""

    def feed(self, points: Points) -> list[Finding]: ...


def as_step(number: float) -> int | None:
    return int(number) if abs(number) < 1 << 63 else None


def as_time(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(seconds, LATEST_MICROS / 1e6), UTC)
