"""Reads the rows that some of a table's marks stand for into local files: one commit's worth."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from duckdb import DuckDBPyConnection

from stepwatch.store.archive.catalog import quote
from stepwatch.store.lake.change import COMMIT, STORE, Change, write_parquet
from stepwatch.store.lake.changes import period_of
from stepwatch.store.lake.tables import OF_TRACES, Table
from stepwatch.store.letters import LETTER_GROUPS, split_query

COMMIT_ROWS = 2_000_000
"""About as many are read for one commit, but never less than a whole period."""
_ROWS_OF_A_TRACE = 2_000
_MOST_STRETCHES = 8

# The newest first, so that a long history does not hold up what has just arrived.
_PERIODS = """
    SELECT period, min(first_at), max(last_at), bool_or(job IS NULL), sum(row_count)
    FROM internal.lake_pending WHERE name = ? GROUP BY period ORDER BY period DESC NULLS FIRST"""
_UNDONE = """
    SELECT undo_first, undo_last FROM internal.lake_tables
    WHERE name = ? AND undo_first IS NOT NULL"""


class _Period(NamedTuple):
    number: int
    first_at: datetime
    last_at: datetime
    is_whole: bool
    """Whether a mark stands for all its rows."""
    rows: int | None


@dataclass(frozen=True)
class Extract:
    change: Change
    marks: str
    """The condition on `internal.lake_pending` that picks the marks that it covers."""
    is_last: bool


def extract(
    db: DuckDBPyConnection, table: Table, store_id: int, number: int, folder: Path
) -> Extract | None:
    """None if nothing waits."""
    periods = [_Period(*row) for row in db.execute(_PERIODS, [table.name]).fetchall()]
    undone = next(iter(db.execute(_UNDONE, [table.name]).fetchall()), None)
    if not periods and not undone:
        return None
    marks = f"name = {quote(table.name)} AND "
    is_timed = bool(periods) and periods[0].number is not None
    key = table.owner if is_timed else table.owner[:2]
    if is_timed:
        taken = _take_some(periods, _ROWS_OF_A_TRACE if table.name in OF_TRACES else 1)
        marks += f"period >= {taken[-1].number}"
        conditions = [_select_stretch(db, table, marks, part) for part in _find_stretches(taken)]
    else:
        taken = periods[:1]
        marks += "period IS NULL"
        runs = f"(job, run) IN (SELECT (job, run) FROM internal.lake_pending WHERE {marks})"
        conditions = ["true" if period.is_whole else runs for period in taken]
    rows = f"SELECT *, {store_id}::BIGINT AS {STORE}, {number}::BIGINT AS {COMMIT} FROM"
    queries = [query for condition in conditions for query in _select_rows(db, table, condition)]
    files = [
        file
        for place, query in enumerate(queries)
        for file in write_parquet(db, f"{rows} ({query})", folder / str(place))
    ]
    removed = db.sql(f"FROM internal.lake_pending WHERE {marks} AND removes").to_arrow_table()
    schema = db.sql(f"{rows} ({table.query}) LIMIT 0").to_arrow_table().schema
    # Undone last, when the rows that the store still has are in later commits.
    change = Change(
        *(table.name, number, schema, table.time, key, is_timed, files, removed),
        undone=None if periods else undone,
    )
    return Extract(change, marks, len(taken) == len(periods) and change.undone == undone)


def _select_rows(db: DuckDBPyConnection, table: Table, condition: str) -> list[str]:
    query = f"FROM ({table.query}) AS new WHERE {condition}"
    if table.name != "dead_letters":
        return [query]
    groups = db.sql(LETTER_GROUPS.format(condition=condition)).to_arrow_table()
    return split_query(query, groups.to_pylist())


def _take_some(periods: Sequence[_Period], weight: int) -> Sequence[_Period]:
    rows = 0
    for place, period in enumerate(periods):
        rows += (period.rows or 1) * weight
        if rows >= COMMIT_ROWS:
            return periods[: place + 1]
    return periods


def _find_stretches(periods: Sequence[_Period]) -> list[Sequence[_Period]]:
    """Each gets its own scan and files, so that a late row does not widen those of the new ones."""
    gaps = {
        n + 1: later.number - earlier.number for n, (later, earlier) in enumerate(pairwise(periods))
    }
    widest = sorted((n for n in gaps if gaps[n] > 1), key=gaps.__getitem__)[1 - _MOST_STRETCHES :]
    return [periods[start:end] for start, end in pairwise([0, *sorted(widest), len(periods)])]


def _select_stretch(
    db: DuckDBPyConnection, table: Table, marks: str, periods: Sequence[_Period]
) -> str:
    first, last = (quote(at.isoformat()) for at in (periods[-1].first_at, periods[0].last_at))
    inside = f"{table.time} BETWEEN {first}::TIMESTAMPTZ AND {last}::TIMESTAMPTZ"
    if any(period.is_whole for period in periods):
        return inside
    same = " AND ".join(f"mark.{column} = new.{column}" for column in table.owner)
    marked = f"""EXISTS (
        FROM (FROM internal.lake_pending WHERE {marks}) AS mark
        WHERE {same} AND mark.period = {period_of(f"new.{table.time}")}
          AND new.{table.time} BETWEEN mark.first_at AND mark.last_at)"""
    if table.name not in OF_TRACES:
        return f"{inside} AND {marked}"
    # A list of ids reaches the scan of the nodes, where a join would come after the views' own.
    traces = f"SELECT trace_id FROM internal.all_traces AS new WHERE {inside} AND {marked}"
    ids = ", ".join(str(trace_id) for (trace_id,) in db.execute(traces).fetchall())
    return f"{inside} AND trace_id IN ({ids or 'NULL'})"
