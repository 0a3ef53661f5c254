"""Counts what `import` publishes, and passes its memory through the growth rule's detector.

Payloads are flattened by the consumer's own code, so these are the rows that the store gets.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.contract import HELD, LIMIT, PEAK, SECONDS, STEP, Floats, Series
from stepwatch.alerts.growth.verdict import Extent, Replayed
from stepwatch.alerts.points import tabulate
from stepwatch.consumer.flatten.batch import flatten
from stepwatch.consumer.flatten.nested import BadPayloadsError
from stepwatch.importers.files import Piece
from stepwatch.wire.clocks import ELAPSED_METHOD, FIRST_DATE, Clock

_BYTES_AT_ONCE = 1 << 20
# As in a live pass, readings that come together are put in time order, and a repeat counts once.
_ROWS_AT_ONCE = 100_000
# A process that has exited, or was killed, keeps less than this share of its peak.
_RELEASED_SHARE = 0.1
_NAMES = ("job", "run", "worker", "phase")


@dataclass
class Span:
    """The least and the greatest of some numbers. Both are NaN until one is known."""

    low: float = math.nan
    high: float = math.nan

    def widen(self, values: Floats) -> None:
        self.low = float(np.fmin.reduce(values, initial=self.low))
        self.high = float(np.fmax.reduce(values, initial=self.high))

    @property
    def is_known(self) -> bool:
        return not math.isnan(self.low)

    @property
    def length(self) -> float:
        return self.high - self.low if self.is_known else 0


@dataclass
class MemoryTally:
    series: Series
    replayed: Replayed | None
    readings: int = 0
    seconds: Span = field(default_factory=Span)
    steps: Span = field(default_factory=Span)
    bytes: Span = field(default_factory=Span)
    last_bytes: float = math.nan
    used_until_seconds: float = 0
    limit_bytes: float | None = None
    is_elapsed: bool = False

    @property
    def clock(self) -> Clock:
        if self.seconds.low >= FIRST_DATE.timestamp():
            return "dated"
        return "elapsed" if self.is_elapsed else "none"

    @property
    def extent(self) -> Extent:
        return Extent(self.readings, self.steps.length, self.seconds.length)

    def add(self, rows: Floats) -> None:
        sizes, limits = np.fmax(rows[:, PEAK], rows[:, HELD]), rows[:, LIMIT]
        self.readings += len(rows)
        self.seconds.widen(rows[:, SECONDS])
        self.steps.widen(rows[:, STEP])
        self.bytes.widen(sizes)
        self.last_bytes = float(sizes[-1])
        if len(in_use := rows[~(sizes < _RELEASED_SHARE * self.bytes.high), SECONDS]):
            self.used_until_seconds = max(self.used_until_seconds, float(in_use[-1]))
        if (limits > 0).any():
            self.limit_bytes = float(limits[limits > 0][-1])
        if self.replayed:
            self.replayed.take(rows)


@dataclass
class StepTally:
    """The steps of one phase of a run."""

    count: int = 0
    traced: int = 0
    workers: set[str] = field(default_factory=set)
    numbers: Span = field(default_factory=Span)
    # To three digits, which is all that is shown, so that there are few different ones.
    durations_ms: Counter[float] = field(default_factory=Counter)

    @property
    def median_ms(self) -> float | None:
        if not self.durations_ms:
            return None
        times, counts = np.array(sorted(self.durations_ms.items())).T
        return float(times[counts.cumsum().searchsorted(counts.sum() / 2)])

    def add(self, worker: str, rows: Floats) -> None:
        _, numbers, timed_ms, traced_ms, traced = rows.T
        self.count += len(rows)
        self.traced += int(traced.sum())
        self.workers.add(worker)
        self.numbers.widen(numbers)
        times = np.where(np.isnan(timed_ms), traced_ms, timed_ms)
        times = times[np.isfinite(times)]
        unit = 10 ** (np.floor(np.log10(np.maximum(times, 1e-6))) - 2)
        rounded, counts = np.unique(np.round(times / unit) * unit, return_counts=True)
        self.durations_ms.update(dict(zip(rounded.tolist(), counts.tolist(), strict=True)))


class Tally:
    """Its size goes by the number of series, not of rows. Call `flush` before reading it."""

    def __init__(self, rules: AlertSettings | None) -> None:
        """Without `rules`, it only counts."""
        self.memory: dict[Series, MemoryTally] = {}
        self.steps: dict[tuple[str, str, str], StepTally] = {}
        self.operations: Counter[tuple[str, str]] = Counter()
        self.runs: set[tuple[str, str]] = set()
        self.dates = {"steps": Span(), "detail": Span()}
        """In seconds since 1970, by the age at which such rows are deleted."""
        self._rules = rules
        self._payloads: list[tuple[tuple[str, str, str], bytes]] = []
        self._bytes = 0
        self._memory: list[pa.Table] = []
        self._steps: list[pa.Table] = []
        self._rows = 0

    def add(self, piece: Piece) -> None:
        origin, payload = piece.origin, piece.payload.SerializeToString()
        self._payloads.append(((origin.job, origin.run, origin.worker), payload))
        self.runs.add((origin.job, origin.run))
        self._bytes += len(payload)
        if self._bytes >= _BYTES_AT_ONCE:
            self._flatten_waiting()
        if self._rows >= _ROWS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        self._flatten_waiting()
        if self._rows:
            self._count_memory(pa.concat_tables(self._memory))
            self._count_steps(pa.concat_tables(self._steps))
        self._memory, self._steps, self._rows = [], [], 0

    def _flatten_waiting(self) -> None:
        if self._payloads:
            self._flatten(self._payloads)
        self._payloads, self._bytes = [], 0

    def _flatten(self, payloads: Sequence[tuple[tuple[str, str, str], bytes]]) -> None:
        origins, contents = zip(*payloads, strict=True)
        try:
            rows = flatten(tabulate(origins, *_NAMES[:3]), contents)
        except BadPayloadsError:
            # The consumer refuses a bad one too, and that is reported.
            for payload in payloads if len(payloads) > 1 else ():
                self._flatten([payload])
            return
        self._memory.append(rows.memory)
        self._steps.append(rows.steps)
        self._rows += len(rows.memory) + len(rows.steps)
        for group in (
            rows.operations.group_by(_NAMES[:2]).aggregate([([], "count_all")]).to_pylist()
        ):
            self.operations[group["job"], group["run"]] += group["count_all"]
        for age, table in (
            ("steps", rows.steps),
            ("steps", rows.memory),
            ("detail", rows.operations),
            ("detail", rows.steps.filter(rows.steps["traced"])),
        ):
            seconds = _read_seconds(table)
            self.dates[age].widen(seconds[seconds >= FIRST_DATE.timestamp()])

    def _count_memory(self, table: pa.Table) -> None:
        table = table.append_column("has_steps", pc.is_valid(table["step"]))
        table = table.append_column("is_elapsed", pc.equal(table["method"], ELAPSED_METHOD))
        values = "step", "peak_bytes", "held_bytes", "limit_bytes", "is_elapsed"
        for names, rows in _split(table, Series._fields, values):
            series = Series(*names)
            if series not in self.memory:
                self.memory[series] = MemoryTally(series, self._start(series))
            self.memory[series].is_elapsed |= bool((rows[:, -1] == 1).any())
            self.memory[series].add(np.ascontiguousarray(rows[:, :-1]))

    def _start(self, series: Series) -> Replayed | None:
        # The rule leaves out the pool, since it has the neighbours' memory in it.
        if self._rules is None or series.allocator == "pool":
            return None
        return Replayed(series, self._rules.for_job(series.job).memory_growth.least_bytes)

    def _count_steps(self, table: pa.Table) -> None:
        values = "step", "timed_ms", "traced_ms", "traced"
        for (job, run, worker, phase), rows in _split(table, _NAMES, values):
            self.steps.setdefault((job, run, phase), StepTally()).add(worker, rows)


def _read_seconds(table: pa.Table) -> Floats:
    return np.asarray(table["started_at"].cast(pa.int64()).to_numpy() / 1e6)


def _split(
    table: pa.Table, keys: Sequence[str], values: Sequence[str]
) -> Iterator[tuple[tuple[Any, ...], Floats]]:
    """Each key's steps in time order: their seconds, then the highest of each value given."""
    columns = [table[name].cast(pa.float64(), safe=False).to_numpy() for name in values]
    rows, ids = np.column_stack([_read_seconds(table), *columns]), table["step_id"].to_numpy()
    numbered = table.select(keys).append_column("row", pa.array(np.arange(len(table))))
    groups = numbered.group_by(keys, use_threads=False).aggregate([("row", "list")])
    names = zip(*(groups[key].to_pylist() for key in keys), strict=True)
    for key, members in zip(names, groups["row_list"], strict=True):
        own = members.values.to_numpy()
        own = own[np.lexsort((ids[own], rows[own, STEP], rows[own, SECONDS]))]
        firsts = np.flatnonzero(np.append(True, ids[own[1:]] != ids[own[:-1]]))
        yield key, np.fmax.reduceat(rows[own], firsts)
