"""Keeps the lake equal to the store, by replacing there the rows that were marked here.

A mark goes only after its rows are committed to the lake, and replacing rows twice changes nothing.
So a kill at any point loses and repeats nothing. Commits are numbered in the store and in the lake,
and where the numbers disagree, one of the two has gone back in time and everything is copied.
"""

import logging
import threading
import time
from collections import deque
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

from duckdb import DuckDBPyConnection

from stepwatch.errors import BadInputError, StepwatchError
from stepwatch.store.database import Store, staging
from stepwatch.store.lake import changes, pending
from stepwatch.store.lake.extract import Extract, extract
from stepwatch.store.lake.place import Place, ShardStatus, status_path
from stepwatch.store.lake.process import SILENT_SECONDS, LakeProcess
from stepwatch.store.lake.tables import Table, read_tables

log = logging.getLogger(__name__)

# A long copy stops this often, to take up what has arrived meanwhile.
_ROUND_SECONDS = 45
# No merge of files is begun later than this after a round, so that the next is not held up.
_COMPACT_SECONDS = 15
_CLEAN_SECONDS = 3600

_OWN_STATUS = "SELECT published_at, store_id::VARCHAR, restored_at FROM internal.lake"
_ADD_TABLE = """
    INSERT INTO internal.lake_tables (name, begun, confirmed)
    SELECT $name, 0, 0 WHERE $name NOT IN (SELECT name FROM internal.lake_tables)"""
_NUMBERS = "SELECT columns, begun, confirmed FROM internal.lake_tables WHERE name = ?"
_SET_BEGUN = "UPDATE internal.lake_tables SET begun = ? WHERE name = ?"
_UNDO = """
    UPDATE internal.lake_tables
    SET undo_first = least(undo_first, confirmed + 1), undo_last = $found, begun = $found
    WHERE name = $name"""
_START_AGAIN = "UPDATE internal.lake_tables SET columns = ?, confirmed = ? WHERE name = ?"


class LakePublisher:
    """Any thread may call it. It holds no cursor and no lock of the store while it waits."""

    def __init__(
        self,
        store: Store,
        lake: str,
        shard: int = 0,
        shards: int = 1,
        silent_seconds: float = SILENT_SECONDS,
    ) -> None:
        """From here on the store marks its changes. It does not reach for the lake yet."""
        self._store, self._shard, self._shards = store, shard, shards
        self.url = Place(lake).url
        with store.kinds_lock, store.rollup_lock, store.transaction() as db:
            changes.start_tracking(db, self.url)
            self._tables = read_tables(db)
            status = self._read_status(db)
        self._id = int(status.store_id)
        self.published_at = status.published_at
        """All that the store held then is in the lake."""
        self._lake = LakeProcess(self.url, shard, self._id, silent_seconds)
        self._lock = threading.Lock()
        self._known: set[str] = set()
        self._checked: set[str] = set()
        self._cleaned_at = float("-inf")
        self._uncleaned: deque[Table] = deque()
        self._refusal: str | None = None

    def publish(self) -> None:
        """Returns when the lake has all that the store held at the call, however long that takes.

        Raises `StepwatchError`, and the next call goes on from there.
        """
        with self._lock:
            self._lake.forget_if_dead()
            if time.monotonic() > self._cleaned_at + _CLEAN_SECONDS:
                self._cleaned_at = time.monotonic()
                self._uncleaned = deque(self._tables[self._shard :: self._shards])
                # So that a table that someone removed is noticed, even if it gets no new rows.
                self._checked.clear()
            while not self._run_round():
                self._compact()
            self._compact()
            while self._uncleaned:
                # One that fails is tried again at every pass, after the others.
                self._uncleaned.rotate(-1)
                self._lake.call("clean", self._uncleaned[-1].name)
                self._uncleaned.pop()

    def delete_history(self, job: str, run: str) -> bool:
        """Whether the lake has this run of this shard. If so, the next pass removes it."""
        with closing(LakeProcess(self.url, self._shard, self._id, SILENT_SECONDS)) as lake:
            if not lake.call("has_run", job, run):
                return False
        with self._store.transaction() as db:
            db.execute("CREATE TEMP TABLE doomed AS SELECT ? AS job, ? AS run", [job, run])
            changes.mark_deleted(db)
        return True

    def close(self) -> None:
        """Never waits for the lake. A pass that is under way fails."""
        self._lake.close()

    def _run_round(self) -> bool:
        began, deadline = datetime.now(UTC), time.monotonic() + _ROUND_SECONDS
        with self._store.transaction() as db:
            pending.take_changes(db, self._tables)
            marked = pending.list_waiting(db)
        self._claim()
        waiting = deque(
            table
            for table in self._tables
            if table.name in marked or not table.sources or table.name not in self._checked
        )
        failures: list[StepwatchError] = []
        while waiting:
            for _ in range(len(waiting)):
                table = waiting.popleft()
                try:
                    if not self._publish_some(table):
                        waiting.append(table)
                except StepwatchError as error:
                    # One table's trouble does not hold up the others, but an outage ends the pass.
                    failures.append(error)
                    self._claim()
            if waiting and time.monotonic() > deadline:
                return False
        if failures:
            raise failures[0]
        if not self._claim(began):
            return False
        with self._store.transaction() as db:
            db.execute("UPDATE internal.lake SET is_whole = true, published_at = ?", [began])
        self.published_at = began
        return True

    def _compact(self) -> None:
        deadline = time.monotonic() + _COMPACT_SECONDS
        with staging(self._store.folder) as folder:
            while self._lake.call("compact", folder) and time.monotonic() < deadline:
                pass

    def _read_status(self, db: DuckDBPyConnection) -> ShardStatus:
        [row] = db.execute(_OWN_STATUS).fetchall()
        return ShardStatus(self._shard, self._shards, *row)

    def _claim(self, published_at: datetime | None = None) -> bool:
        """Whether the shard was this store's already. If not, every table is checked again."""
        if self._refusal:
            raise BadInputError(self._refusal)
        with self._store.cursor() as db:
            own = self._read_status(db)
        found: ShardStatus | None = self._lake.call("read_status")
        if found is None:
            for other in self._lake.call("read_statuses"):
                if other.store_id == own.store_id:
                    raise BadInputError(
                        f"this store has published to {self.url} as shard {other.shard}, so its "
                        f"rows would be there twice: set shard to {other.shard}, or use a new lake"
                    )
        elif found.store_id != own.store_id or _is_later(found.restored_at, own.restored_at):
            who = "a restored copy of this" if found.store_id == own.store_id else "another"
            raise BadInputError(
                f"{who} store publishes to {self.url} as shard {self._shard}: give each its own "
                f"shard or lake, or if that one is gone for good, remove {status_path(self._shard)}"
            )
        if found is None or found.restored_at != own.restored_at:
            self._checked.clear()
            self._lake.call("write_status", replace(own, published_at=None))
            return False
        if published_at:
            self._lake.call("write_status", replace(own, published_at=published_at))
        return True

    def _publish_some(self, table: Table) -> bool:
        """Makes at most one change. Returns whether that was the last."""
        if table.name not in self._checked:
            self._check(table)
        with staging(self._store.folder) as folder:
            with self._store.transaction() as db:
                if not table.sources:
                    pending.mark_differences(db, table)
                [(_, begun, confirmed)] = db.execute(_NUMBERS, [table.name]).fetchall()
                if (part := extract(db, table, self._id, begun + 1, folder)) is None:
                    return True
                if part.change.is_empty:
                    self._clear(db, part, None)
                    return part.is_last
                db.execute(_SET_BEGUN, [begun + 1, table.name])
            found: int = self._lake.call("open_table", table.name)
            if not confirmed <= found <= begun:
                with self._store.transaction() as db:
                    db.execute(_SET_BEGUN, [begun, table.name])
                self._refuse_twin(table, found > begun)
                self._checked.discard(table.name)
                return False
            number: int = self._lake.call("apply", part.change, folder)
            with self._store.transaction() as db:
                self._clear(db, part, number)
        return part.is_last

    def _clear(self, db: DuckDBPyConnection, part: Extract, number: int | None) -> None:
        db.execute(f"DELETE FROM internal.lake_pending WHERE {part.marks}")
        if number is not None:
            undone = ", undo_first = NULL, undo_last = NULL" if part.change.undone else ""
            update = f"UPDATE internal.lake_tables SET confirmed = ?{undone} WHERE name = ?"
            db.execute(update, [number, part.change.name])

    def _check(self, table: Table) -> None:
        """Mark all of a table, unless the lake's is the one that this store last wrote."""
        found: int = self._lake.call("open_table", table.name)
        with self._store.transaction() as db:
            db.execute(_ADD_TABLE, {"name": table.name})
            [(columns, begun, confirmed)] = db.execute(_NUMBERS, [table.name]).fetchall()
            self._refuse_twin(table, found > begun and table.name in self._known)
            if found > begun:
                log.warning("the lake's %s is ahead of the store, and is set back", table.name)
                db.execute(_UNDO, {"name": table.name, "found": found})
            if not confirmed <= found <= begun or columns != str(table.columns):
                db.execute(_START_AGAIN, [str(table.columns), found, table.name])
                pending.mark_everything(db, table)
        self._checked.add(table.name)
        self._known.add(table.name)

    def _refuse_twin(self, table: Table, is_ahead: bool) -> None:
        """If the lake gets ahead while we run, no backup explains it. Both would undo the other."""
        if is_ahead:
            self._refusal = (
                f"a copy of this store has published {table.name} to {self.url}: stop one of the "
                "two, and restart the other"
            )
            raise BadInputError(self._refusal)


def _is_later(moment: datetime | None, other: datetime | None) -> bool:
    return moment is not None and (other is None or moment > other)
