"""Reads points from the store, in pieces of bounded size."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stepwatch.alerts.contract import SECONDS, Batch, NonFiniteMetric, Points, Series
from stepwatch.alerts.database import Database

ROWS_AT_ONCE = 500_000


class Source(NamedTuple):
    """Which rows to read: SQL that has `{}` for a table such as `steps`, and its parameters."""

    sql: str
    params: dict[str, object]

    def of(self, table: str) -> str:
        return self.sql.format(table)


_COUNT = "SELECT (SELECT count(*) FROM ({})) + (SELECT count(*) FROM ({}))"
_CUTS = """
    SELECT min(second) FROM (
        SELECT second, (sum(count(*)) OVER (ORDER BY second) - 1) // {rows} AS piece
        FROM (SELECT epoch_us(started_at) // 1000000 AS second
              FROM (({}) UNION ALL BY NAME ({})))
        GROUP BY second
    ) GROUP BY piece ORDER BY piece"""
_READ = """
    SELECT job, run, worker, phase, {allocator} AS allocator, step IS NOT NULL AS has_steps,
           list((epoch(started_at), step::DOUBLE, {values}))
    FROM ({{rows}}) WHERE {{between}} {condition} GROUP BY ALL"""
_MEMORY = _READ.format(
    allocator="allocator",
    values="peak_bytes::DOUBLE, held_bytes::DOUBLE, limit_bytes::DOUBLE",
    condition="",
)
_DURATIONS = _READ.format(
    allocator="NULL::VARCHAR",
    values="duration_ms, gap_ms, sync_wait_ms",
    condition="AND NOT traced AND duration_ms IS NOT NULL",
)
_NON_FINITE = """
    SELECT DISTINCT ON (job, run, name, value)
           job, run, worker, phase, name, value, step, started_at
    FROM ({}) WHERE NOT isfinite(value) ORDER BY started_at, step, worker, name"""


def read_batches(
    db: Database, source: Source, is_history: bool = False, rows_at_once: int = ROWS_AT_ONCE
) -> Iterator[Batch]:
    """The earliest times first."""
    memory, steps = source.of("step_memory"), source.of("steps")
    [(count,)] = db.execute(_COUNT.format(memory, steps), source.params).fetchall()
    non_finite = [] if is_history else _read_non_finite(db, source)
    pieces = ["true"] if count or non_finite else []
    if count > rows_at_once:
        query = _CUTS.format(memory, steps, rows=rows_at_once)
        starts = [f"to_timestamp({s})" for (s,) in db.execute(query, source.params).fetchall()]
        ends = pairwise([*starts, "'infinity'"])
        pieces = [f"started_at >= {start} AND started_at < {end}" for start, end in ends]
    for between in pieces:
        yield Batch(
            _read(db, _MEMORY.format(rows=memory, between=between), source),
            _read(db, _DURATIONS.format(rows=steps, between=between), source),
            is_history,
            non_finite,
        )
        non_finite = []


def _read_non_finite(db: Database, source: Source) -> list[NonFiniteMetric]:
    rows = db.execute(_NON_FINITE.format(source.of("metrics")), source.params).fetchall()
    return list(map(NonFiniteMetric._make, rows))


def _read(db: Database, query: str, source: Source) -> Points:
    *names, lists = db.sql(query, params=source.params).to_arrow_table().columns
    lists = lists.combine_chunks()
    series = list(map(Series._make, zip(*(c.to_numpy().tolist() for c in names), strict=True)))
    offsets = lists.offsets.to_numpy()
    rows = np.column_stack([c.to_numpy(zero_copy_only=False) for c in lists.values.flatten()])
    is_unordered = np.diff(rows[:, SECONDS]) <= 0
    is_unordered[offsets[1:-1] - 1] = False
    if is_unordered.any():
        owners = np.repeat(np.arange(len(series)), np.diff(offsets))
        rows = rows[np.lexsort((rows[:, 1], rows[:, SECONDS], owners))]
    return Points(series, offsets.tolist(), rows)


def tabulate(rows: Sequence[Sequence[object]], *names: str) -> pa.Table:
    """For `register`. The first columns of each row, as text."""
    columns = [pa.array([row[place] for row in rows], pa.string()) for place in range(len(names))]
    return pa.table(columns, list(names))
