"""Moves old rows to the archive, by age and by size, and deletes by age if told to."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

from duckdb import DuckDBPyConnection, TransactionException

from stepwatch.errors import UnavailableError
from stepwatch.store import kinds
from stepwatch.store.archive import catalog, deletion, size, unlisted
from stepwatch.store.archive.catalog import File, Table, quote
from stepwatch.store.archive.writer import sweep, write_file
from stepwatch.store.database import Store, is_conflict

# A file is one transaction's work, and every query reads every file's footer.
FILE_ROWS = 2_000_000
_ATTEMPTS = 3
_EPOCH = datetime.fromtimestamp(0, UTC)
T = TypeVar("T")

# Times from a broken clock, scattered over decades, would make a file each. They stay.
_SLICES = """
    WITH seconds AS (
        SELECT epoch_us(moment) // 1000000 AS second, count(*) AS size
        FROM ({times}) AS times (moment) WHERE moment < $before GROUP BY ALL
    ), numbered AS (
        SELECT second, size, second // 86400 AS day,
               (sum(size) OVER (PARTITION BY day ORDER BY second) - size) // $rows AS number
        FROM seconds
    )
    SELECT min(second), max(second) + 1 FROM numbered GROUP BY day, number
    QUALIFY sum(size) >= 10 OR count_if(sum(size) < 10) OVER () <= 400
    ORDER BY 1"""
# The rules look for their new rows in the DuckDB file alone.
_LAST_EVALUATED = """
    SELECT least(batch, (
        SELECT min(batch) - 1 FROM internal.waiting_workers
        SEMI JOIN internal.workers USING (job, run, worker)))
    FROM internal.judged"""
_BATCHED = """
    SELECT table_name FROM duckdb_columns()
    WHERE database_name = current_database() AND schema_name = 'internal'
      AND column_name = 'batch'"""


@dataclass(frozen=True)
class Ages:
    """In days, by the producers' clocks. Without an age, nothing is deleted."""

    archive_detail: float
    archive_steps: float
    delete_detail: float | None = None
    delete_steps: float | None = None
    archive_after_mb: int | None = None
    """While the DuckDB file holds more than this, the oldest rows move before their age."""


class _Slice(NamedTuple):
    """Part of one UTC day."""

    since: datetime
    until: datetime
    day_is_over: bool
    only: str = "true"
    """A further condition on the rows."""


class Retention:
    """The one writer of a store's archive. Any thread may call it, beside ingest and queries."""

    def __init__(self, store: Store, readers_seconds: float = 2) -> None:
        """A pass waits `readers_seconds` for queries to end, to remove the files it replaced."""
        self._store = store
        self._readers_seconds = readers_seconds
        self._lock = threading.Lock()

    def run(self, ages: Ages, now: datetime, waits_for_rules: bool = False) -> Counter[str]:
        """Returns how many rows of each table moved. Each slice is one transaction.

        An import may be old as it arrives. With `waits_for_rules`, it stays until they read it.
        """
        moved: Counter[str] = Counter()
        steps_end = _before(now, ages.delete_steps)
        detail_end = max(_before(now, ages.delete_detail), steps_end)
        with self._lock:
            for groups, days, end in (
                (catalog.DETAIL, ages.archive_detail, detail_end),
                (catalog.SUMMARIES, ages.archive_steps, steps_end),
            ):
                for group in groups:
                    only = self._select_evaluated(group) if waits_for_rules else "true"
                    for part in self._plan(group, max(_before(now, days), end)):
                        moved += self._try_move(group, part._replace(only=only))
                    if end > _EPOCH:
                        self._commit(partial(self._drop, group=group, before=end), group)
                if end > _EPOCH:
                    unlisted.drop_days(self._store, list(chain(*groups)), end)
            if steps_end > _EPOCH:
                self._commit(partial(deletion.drop_runs, before=steps_end))
            by_size = self._move_by_size(ages.archive_after_mb, now)
            moved += by_size
            if moved["traces"]:
                self._forget_traces()
            sweep(self._store, self._readers_seconds)
            if by_size:
                self._free_room()
        return moved

    def delete_run(self, job: str, run: str) -> None:
        with self._lock:
            self._commit(partial(deletion.delete_run, store=self._store, job=job, run=run))
            self._forget_traces()
            sweep(self._store, self._readers_seconds)

    def _move_by_size(self, most_mb: int | None, now: datetime) -> Counter[str]:
        moved: Counter[str] = Counter()
        if most_mb is None:
            return moved
        with self._store.cursor() as db:
            if (cutoff := size.find_cutoff(db, most_mb << 20, now)) is None:
                return moved
        for group in (*catalog.DETAIL, *catalog.SUMMARIES):
            only = self._select_evaluated(group)
            for part in self._plan(group, cutoff):
                moved += self._try_move(group, part._replace(only=only))
        return moved

    def _select_evaluated(self, group: Sequence[Table]) -> str:
        with self._store.cursor() as db:
            [(batch,)] = db.execute(_LAST_EVALUATED).fetchall()
            batched = {name for (name,) in db.execute(_BATCHED).fetchall()}
        is_read = all(table.name in batched for table in group)
        return f"coalesce(batch, 0) <= {batch}" if is_read else "true"

    def _drop(self, db: DuckDBPyConnection, group: Sequence[Table], before: datetime) -> None:
        deletion.drop_files(db, group, before)
        deletion.drop_undated(db, self._store, group, before)

    def _free_room(self) -> None:
        """If another transaction is in the way, one of the checkpoints of ingest does it later."""
        with self._store.cursor() as db, suppress(TransactionException):
            db.execute("CHECKPOINT")

    def _forget_traces(self) -> None:
        with self._store.kinds_lock, self._store.transaction() as db:
            kinds.forget_unused(db)
        # DuckDB's distinct counts never fall by themselves. As they grow, it expects ever fewer
        # rows from the views' joins, until it keeps all the nodes in a hash table.
        with self._store.cursor() as db:
            for table in catalog.DETAIL[0]:
                db.execute(f"ANALYZE internal.{table.name} (trace_id, started_at)")

    def _try_move(self, group: Sequence[Table], part: _Slice) -> Counter[str]:
        """A slice that late data keeps changing is left for the next pass."""
        try:
            return self._commit(partial(self._move, group=group, part=part), group)
        except UnavailableError as error:
            if is_conflict(error):
                return Counter()
            raise

    def _commit(self, work: Callable[[DuckDBPyConnection], T], group: Sequence[Table] = ()) -> T:
        """Late data can change the same rows meanwhile. Then it wins, and this starts again."""
        of_rollups = any(table.name.startswith("rollup_") for table in group)
        with self._store.rollup_lock if of_rollups else nullcontext():
            for _ in range(_ATTEMPTS - 1):
                try:
                    with self._store.transaction() as db:
                        return work(db)
                except UnavailableError as error:
                    if not is_conflict(error):
                        raise
            with self._store.transaction() as db:
                return work(db)

    def _plan(self, group: Sequence[Table], before: datetime) -> list[_Slice]:
        # A trace's other parts are about as many as its nodes.
        counted = [t for t in group if not t.name.startswith("node_")]
        times = " UNION ALL ".join(f"SELECT {t.time} FROM internal.{t.name}" for t in counted)
        with self._store.cursor() as db:
            params = {"before": before, "rows": FILE_ROWS}
            seconds = db.execute(_SLICES.format(times=times), params).fetchall()
        spans = [[_EPOCH + timedelta(seconds=second) for second in span] for span in seconds]
        return [_Slice(a, min(b, before), a.date() < before.date()) for a, b in spans]

    def _move(self, db: DuckDBPyConnection, group: Sequence[Table], part: _Slice) -> Counter[str]:
        since, until = (f"{quote(at.isoformat())}::TIMESTAMPTZ" for at in part[:2])
        inside = {
            t: f"WHERE {t.time} >= {since} AND {t.time} < {until} AND {part.only}" for t in group
        }
        moved: Counter[str] = Counter()
        changes = []
        for table in group:
            query = f"SELECT count(*) FROM internal.{table.name} {inside[table]}"
            [(count,)] = db.execute(query).fetchall()
            if count:
                moved[table.name] = count
                small = _choose_small(catalog.list_files(db, table.name), part, count)
                rows = f"FROM {table.source} {inside[table]}"
                if small:
                    earlier = catalog.scan(catalog.find_folder(db), small)
                    rows += f" UNION ALL BY NAME FROM {earlier}"
                new = write_file(self._store, db, table, part.since.date(), rows)
                changes.append((table, small, new))
        # Only now, so that ingest has the least time in which to collide with these changes.
        for table, small, new in changes:
            db.execute(f"DELETE FROM internal.{table.name} {inside[table]}")
            catalog.replace_files(db, table, small, new)
        return moved


def _before(now: datetime, days: float | None) -> datetime:
    if days is None or days >= (now - _EPOCH).days:
        return _EPOCH
    return now - timedelta(days=days)


def _choose_small(files: list[File], part: _Slice, count: int) -> list[str]:
    """The day's files to write again with the new rows, so that a day ends with few files.

    Until then, only those no larger than the new one: a row is rewritten a few times at most.
    """
    day = part.since.date()
    chosen = []
    for file in sorted((f for f in files if f.first_at.date() == day), key=lambda f: f.row_count):
        if count + file.row_count > FILE_ROWS or (file.row_count > count and not part.day_is_over):
            break
        chosen.append(file.path)
        count += file.row_count
    return chosen
