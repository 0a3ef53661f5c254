"""Which steps a pass reads: the new ones of followed series, then the past of some others."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.alerts.judge import Arrival, Judge, Remembered
from stepwatch.alerts.series import Series, read_points
from stepwatch.alerts.state_file import StateFile
from stepwatch.store.database import append
from stepwatch.store.turns import Turns

_HISTORY_MICROS = 7 * 86_400_000_000
_IDLE_SECONDS = 3600
# How long after its start a step may be stored, and still be replayed exactly after a crash.
_LAG_SECONDS = 600
_FOLLOWED_AT_ONCE = 2_500
_ADOPTED_AT_ONCE = 500
_POINTS_AT_ONCE = 2_000_000

_STALE = """
    SELECT job, run, worker, phase, epoch_us(min(since)) AS first_new,
           coalesce(epoch_us(min(workers.started_at)), first_new),
           coalesce(epoch_us(max(last_step_at)), first_new)
    FROM internal.stale_series LEFT JOIN internal.workers USING (job, run, worker)
    GROUP BY ALL ORDER BY job, run"""
_MARKS = pa.schema(
    dict.fromkeys(Series._fields, pa.string()) | {"since": pa.timestamp("us", "UTC")}
)


class _Waiting(NamedTuple):
    """Its times are microseconds since 1970."""

    series: Series
    first_new: int
    read_from: int
    span_seconds: float


class Arrivals:
    """Keeps a judge level with the store. After a failed pass, both are thrown away.

    A saved series is fed every step since the save. Those that were judged before a crash give the
    same findings again, which `Episodes` knows for a replay.
    """

    def __init__(self, judge: Judge, file: StateFile) -> None:
        self.waiting = 0
        """How many series the last pass left marked."""
        self._judge, self._file = judge, file
        self._touched: dict[Series, float] = {}
        self._behind: set[Series] = set()
        self._restored = self._unsaved = False
        self._saved_seconds = math.inf
        self._points_per_second = 20.0

    def read(
        self, db: DuckDBPyConnection, now: datetime, has_time: Callable[[], bool]
    ) -> Iterator[Arrival]:
        """Takes the marks of what it yields. It adopts at least one batch, so passes progress."""
        stale = db.execute(_STALE).fetchall()
        self.waiting = 0
        if not stale:
            return
        if not self._restored:
            self._restore()
        self._unsaved = True
        db.execute("DELETE FROM internal.stale_series")
        followed: list[tuple[Series, int]] = []
        others, seconds = [], now.timestamp()
        for *names, first_new, began, latest in stale:
            series = Series(*names)
            self._touched[series] = seconds
            if self._judge.follows(series) and series not in self._behind:
                followed.append((series, first_new))
            else:
                others.append(self._plan(series, first_new, began, latest))
        for start in range(0, len(followed), _FOLLOWED_AT_ONCE):
            firsts = dict(batch := followed[start : start + _FOLLOWED_AT_ONCE])
            for series, allocator, points in read_points(db, batch):
                yield series, allocator, points, firsts[series] / 1e6
        queue = deque(sorted(others, key=lambda item: item.series not in self._behind))
        left: list[_Waiting] = []
        while queue:
            yield from self._adopt(db, self._next_batch(queue), left)
            if not has_time():
                break
        left += queue
        self.waiting = len(left)
        marks = [item.series._asdict() | {"since": item.first_new} for item in left]
        append(db, "internal.stale_series", pa.Table.from_pylist(marks, _MARKS))

    def forget_idle(self, now: datetime) -> None:
        oldest = now.timestamp() - _IDLE_SECONDS
        self._forget([series for series, at in self._touched.items() if at < oldest])

    def forget_run(self, job: str, run: str) -> None:
        if not self._restored:
            self._restore()
        self._forget([series for series in self._touched if series[:2] == (job, run)])
        self._unsaved = True

    def _forget(self, gone: list[Series]) -> None:
        if gone:
            self._judge.unfollow(gone)
            self._behind.difference_update(gone)
            for series in gone:
                del self._touched[series]

    def save(self, turns: Turns) -> None:
        """Only between passes, so that the file never knows more than the store."""
        if self._unsaved:
            self._file.write(turns.between([self._touched, *self._judge.remember()]))
            self._unsaved = False

    def _restore(self) -> None:
        self._restored = True
        if pieces := self._file.read():
            self._touched = pieces[0]
            remembered: list[Remembered] = pieces[1:]
            self._judge.recall(remembered)
            self._behind = set(filter(self._judge.follows, self._touched))
            self._saved_seconds = max(self._touched.values(), default=math.inf)

    def _plan(self, series: Series, first_new: int, began: int, latest: int) -> _Waiting:
        start = min(first_new, max(began, first_new - _HISTORY_MICROS))
        if series in self._behind:
            seen = self._judge.seen_seconds(series)
            if round(max(seen) * 1e6) < first_new:
                start = round(max(min(seen), max(seen) - _LAG_SECONDS) * 1e6) - 1000
            else:
                # It has seen steps that the store has not judged, as after a restored backup.
                self._discard(series)
        return _Waiting(series, first_new, start, max((latest - start) / 1e6, 1))

    def _next_batch(self, queue: deque[_Waiting]) -> list[_Waiting]:
        """Sized by its points, as a week of one series can outweigh an hour of hundreds."""
        batch = [queue.popleft()]
        room_seconds = _POINTS_AT_ONCE / self._points_per_second - batch[0].span_seconds
        while queue and len(batch) < _ADOPTED_AT_ONCE and queue[0].span_seconds <= room_seconds:
            room_seconds -= queue[0].span_seconds
            batch.append(queue.popleft())
        return batch

    def _adopt(
        self, db: DuckDBPyConnection, batch: list[_Waiting], left: list[_Waiting]
    ) -> Iterator[Arrival]:
        """A saved series whose last step the store lacks goes to `left`, to start afresh."""
        found = list(read_points(db, [(item.series, item.read_from) for item in batch]))
        density = sum(len(p.seconds) for *_, p in found) / sum(i.span_seconds for i in batch)
        self._points_per_second = max(density, self._points_per_second / 4, 0.01)
        items = {item.series: item for item in batch}
        unproven = {s: max(self._judge.seen_seconds(s)) for s in items if s in self._behind}
        for series, _, points in found:
            if series in unproven and unproven[series] in points.seconds:
                del unproven[series]
        for series in unproven:
            self._discard(series)
            left.append(items.pop(series))
        saved = self._behind.intersection(items)
        self._behind -= saved
        for series, allocator, points in found:
            if series in items:
                first_new = items[series].first_new / 1e6
                # What began around the save or after it is short enough to replay whole.
                young = max(self._saved_seconds - _LAG_SECONDS, first_new - _IDLE_SECONDS)
                if series in saved or points.seconds[0] >= young:
                    # Cut where the last pass ended, so that open alerts keep its figures.
                    cut = int(points.seconds.searchsorted(first_new))
                    if 0 < cut < len(points.seconds):
                        yield series, allocator, points.cut(0, cut), -math.inf
                        points = points.cut(cut)
                    yield series, allocator, points, -math.inf
                else:
                    yield series, allocator, points, first_new

    def _discard(self, series: Series) -> None:
        self._behind.remove(series)
        self._judge.discard(series)
