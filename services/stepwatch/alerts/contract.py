"""What every rule takes and gives. Live passes, backtests and benchmarks all go through this."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwatch.alert_settings import Rules, Severity
from stepwatch.alerts.database import Database, Write
from stepwatch.wire.times import LATEST_MICROS

Floats = NDArray[np.float64]
State = Literal["quiet", "pending", "firing"]
Worker = tuple[str, str, str]
"""Its job, its run and its name."""

SECONDS, STEP, PEAK, HELD, LIMIT = range(5)
DURATION, GAP, SYNC_WAIT = range(2, 5)


class Series(NamedTuple):
    """`allocator` is None for step times. Samples, which have no step, are a series apart."""

    job: str
    run: str
    worker: str
    phase: str
    allocator: str | None
    has_steps: bool


class Points(NamedTuple):
    """Series `i` has `rows[offsets[i]:offsets[i + 1]]`, in time order. NaN is unknown.

    The columns are SECONDS and STEP, and then PEAK, HELD and LIMIT in bytes, or DURATION, GAP and
    SYNC_WAIT in milliseconds. A later call may bring earlier times: points come in the order in
    which they were stored.
    """

    series: list[Series]
    offsets: list[int]
    rows: Floats

    def get(self, index: int) -> Floats:
        return self.rows[self.offsets[index] : self.offsets[index + 1]]

    def spans(self) -> Iterator[tuple[Series, int, int]]:
        return zip(self.series, self.offsets, self.offsets[1:], strict=False)

    def find_highest(self, values: Floats) -> Floats:
        """The highest of each series, given a value for each row."""
        return np.fmax.reduceat(values, self.offsets[:-1]) if self.series else np.empty(0)


class NonFiniteMetric(NamedTuple):
    """A logged number that is NaN or infinite."""

    job: str
    run: str
    worker: str
    phase: str
    name: str
    value: float
    step: int | None
    started_at: datetime


class Batch(NamedTuple):
    """`durations` leaves out traced steps. History is only to learn from: it raises no alert."""

    memory: Points
    durations: Points
    is_history: bool = False
    non_finite: Sequence[NonFiniteMetric] = ()
    """The first new one of each run, name and value, the earliest first. History has none."""


class Key(NamedTuple):
    """What an alert is about."""

    job: str
    run: str
    worker: str | None
    phase: str | None
    allocator: str | None
    rule: str


@dataclass(frozen=True)
class Finding:
    """A quiet one ends the alert, and its summary is added to the alert's."""

    key: Key
    state: State
    seconds: float
    step: int | None = None
    summary: str = ""
    figures: Mapping[str, Any] = field(default_factory=dict)
    """Further columns of `alerts`."""
    lasting: Mapping[str, Any] | None = None
    """If this is the finding that fires, the columns that the alert keeps once it has resolved."""


@dataclass(slots=True)
class Alert:
    """A row of `alerts`."""

    job: str
    run: str
    worker: str | None
    phase: str | None
    allocator: str | None
    rule: str
    state: str
    pending_at: datetime
    fired_at: datetime | None = None
    fired_step: int | None = None
    resolved_at: datetime | None = None
    resolved_step: int | None = None
    onset_step: int | None = None
    bytes_per_step: float | None = None
    bytes_per_hour: float | None = None
    limit_at: datetime | None = None
    limit_earliest_at: datetime | None = None
    limit_latest_at: datetime | None = None
    other_workers: int | None = None
    cause: str | None = None
    summary: str = ""
    severity: str = "warning"
    cause_file: str | None = None
    cause_line: int | None = None
    cause_holder: str | None = None
    onset_at: datetime | None = None


class Replay(NamedTuple):
    """A backtest of one job, or of all."""

    job: str | None


@dataclass(frozen=True)
class Context:
    """`db` is for reading. Under a server each query is a trip to another process: make few."""

    db: Database
    now: datetime
    settings_for: Callable[[str], Rules]
    alerts: Mapping[Key, Alert]
    """The rule's open alerts. In a key, what is not among its `subjects` is None."""
    replay: Replay | None = None
    writes: list[Write] = field(default_factory=list)
    """A rule adds to these what must commit with its findings. A backtest drops them."""


RuleState = dict[Any, Any]
"""A rule's own. Each key is a tuple that starts with a job and a run, and then a worker or None.
The evaluator saves it, and removes the entries of workers and runs that have gone idle."""


class Rule:
    """A rule may raise, and the others go on. Each finding is applied before the next is made."""

    name: str
    severity: Severity = "warning"
    """Unless a finding's figures say otherwise."""
    subjects: tuple[str, ...] = ("worker", "phase", "allocator")
    """Which of these tell its alerts apart, beside the job and the run."""
    after_worker_ends: Literal["resolve", "keep a day", "keep"] = "resolve"

    def is_on(self, settings: Rules) -> bool:
        return bool(getattr(settings, self.name).enabled)

    def feed(self, batch: Batch, state: RuleState, context: Context) -> Iterable[Finding]:
        """Takes each point once."""
        return ()

    def check(self, context: Context) -> Iterable[Finding]:
        """Called once a pass, after the points, for what only the store and the clock can show."""
        return ()

    def remark(self, state: RuleState) -> Iterable[str]:
        """What a backtest should say at the end of a run, beside its alerts."""
        return ()


def as_step(number: float) -> int | None:
    return int(number) if abs(number) < 1 << 63 else None


def as_time(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(seconds, LATEST_MICROS / 1e6), UTC)
