"""Which points a live pass reads: the new ones of followed workers, then the past of others."""

from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import accumulate
from typing import NamedTuple

import pyarrow as pa

from stepwatch.alerts.contract import Alert, Batch, Worker
from stepwatch.alerts.database import Database, Write
from stepwatch.alerts.episodes import Episodes
from stepwatch.alerts.evaluator import Evaluator
from stepwatch.alerts.points import ROWS_AT_ONCE, Source, read_batches, tabulate
from stepwatch.alerts.state_file import Saved, StateFile

_IDLE_SECONDS = 3600
# What is read back of a worker that the rules have no state for.
_HISTORY = "INTERVAL 7 DAY"

_NAMES = ("job", "run", "worker")
_PROGRESS = """
    SELECT batch, greatest(batch, (SELECT max(batch) FROM internal.workers)) FROM internal.judged"""
_CHANGED = """
    SELECT job, run, worker FROM internal.workers
    ANTI JOIN waiting USING (job, run, worker) WHERE batch > ?"""
_NEW = """
    FROM internal.{} ANTI JOIN waiting USING (job, run, worker)
    WHERE batch > $after"""
_SINCE_SAVE = """
    FROM internal.{} SEMI JOIN followed USING (job, run, worker)
    WHERE batch > $saved AND batch <= $evaluated"""
_HEARD_SINCE_SAVE = """
    CREATE OR REPLACE TEMP TABLE heard AS
    SELECT job, run, worker, started_at AS since FROM internal.workers
    ANTI JOIN internal.waiting_workers USING (job, run, worker)
    ANTI JOIN followed USING (job, run, worker) WHERE batch > ?"""
_BEFORE_SAVE = """
    SELECT job, run, worker FROM internal.all_{} SEMI JOIN heard USING (job, run, worker)
    WHERE started_at >= $since AND coalesce(batch, 0) <= $saved"""
_BEGUN_SINCE_SAVE = f"""
    SELECT job, run, worker FROM heard
    EXCEPT ({_BEFORE_SAVE.format("steps")}) EXCEPT ({_BEFORE_SAVE.format("step_memory")})"""
# The youngest first: they have the least history, and need not queue behind an old fleet.
_CHOOSE = f"""
    CREATE OR REPLACE TEMP TABLE adopted AS
    SELECT job, run, worker, waiting.batch AS new_from, least(last_seen_at, $now) AS until,
           greatest(started_at, until - {_HISTORY}) AS since
    FROM waiting JOIN internal.workers USING (job, run, worker)
    ORDER BY started_at DESC, job, run, worker LIMIT $most"""
_PAST = """
    FROM internal.all_{} JOIN adopted USING (job, run, worker)
    WHERE started_at >= $since AND started_at >= since AND coalesce(batch, 0) < new_from"""
_COUNT_PAST = f"""
    SELECT job, run, worker, new_from, since, until, coalesce(rows, 0) FROM adopted LEFT JOIN (
        SELECT job, run, worker, count(*) AS rows FROM ({_PAST.format("step_memory")}) GROUP BY ALL
    ) USING (job, run, worker) ORDER BY since DESC, job, run, worker"""
_SKIPPED = """
    FROM internal.{} JOIN adopted USING (job, run, worker)
    WHERE batch >= $new_from AND batch >= new_from"""
_STOP_WAITING = """
    DELETE FROM waiting WHERE (job, run, worker) IN (SELECT (job, run, worker) FROM adopted)"""
_COUNT_WAITING = "SELECT count(*) FROM {} SEMI JOIN internal.workers USING (job, run, worker)"
# A pass works on a copy, so that it changes nothing in the store before it is over.
_COPY_WAITING = """
    CREATE OR REPLACE TEMP TABLE waiting AS
    FROM internal.waiting_workers SEMI JOIN internal.workers USING (job, run, worker)"""
_SAVE_WAITING = """
    DELETE FROM internal.waiting_workers;
    INSERT INTO internal.waiting_workers BY NAME FROM waiting"""
_SAVE_PROGRESS = "DELETE FROM internal.judged; INSERT INTO internal.judged FROM progress"


class ReadLimits(NamedTuple):
    """How much a pass reads. To adopt a worker is to read its past, when it has no state."""

    rows_at_once: int = ROWS_AT_ONCE
    adopted_at_once: int = 2000
    adopting_seconds: float = 4
    history_rows: int = 400_000
    """Of each adopted worker."""


class Arrivals:
    """Keeps an evaluator's state level with the store. After a failed pass, throw both away."""

    def __init__(self, evaluator: Evaluator, file: StateFile, limits: ReadLimits) -> None:
        self.waiting = 0
        """How many workers the last pass left for the next."""
        self.writes: list[Write] = []
        """What records the last pass's progress."""
        self._evaluator, self._file, self._limits = evaluator, file, limits
        self._followed: dict[Worker, float] = {}
        self._batch: int | None = None
        self._is_saved = True

    def read(self, db: Database, now: datetime, has_time: Callable[[], bool]) -> Iterator[Batch]:
        """The points that the evaluator is to be fed. Some waiting workers always come."""
        [(evaluated, latest)] = db.execute(_PROGRESS).fetchall()
        self.waiting, self.writes = _count_waiting(db, "internal.waiting_workers"), []
        if latest == evaluated and not self.waiting:
            return
        if self._batch is None:
            self._restore(db, now, evaluated)
        self._batch, self._is_saved = latest, False
        self.writes.append(Write(_SAVE_PROGRESS, {"progress": pa.table({"batch": [latest]})}))
        db.execute(_COPY_WAITING)
        changed = db.execute(_CHANGED, [evaluated]).fetchall()
        unknown = tabulate([worker for worker in changed if worker not in self._followed], *_NAMES)
        marks = pa.repeat(evaluated + 1, len(unknown))
        db.register("unknown", unknown.append_column("batch", marks))
        db.execute("INSERT INTO waiting BY NAME FROM unknown")
        self._followed |= dict.fromkeys(self._followed.keys() & changed, now.timestamp())
        yield from self._read(db, Source(_NEW, {"after": evaluated}))
        self.waiting += len(unknown)
        if self.waiting:
            self.writes.append(Write(_SAVE_WAITING, {}))
        while self.waiting:
            yield from self._adopt(db, now)
            self.waiting = _count_waiting(db, "waiting")
            if not has_time():
                break

    def forget_idle(self, now: datetime) -> None:
        oldest = now.timestamp() - _IDLE_SECONDS
        self._forget({worker for worker, at in self._followed.items() if at < oldest})

    def forget_run(self, job: str, run: str) -> None:
        if self._batch is None:
            self._file.remove()
        self._forget({worker for worker in self._followed if worker[:2] == (job, run)})

    def save(self, open_alerts: list[Alert]) -> None:
        """Only between passes, so that the file never knows more than the store."""
        if not self._is_saved and self._batch is not None:
            runs = {worker[:2] for worker in self._followed}
            alerts = [alert for alert in open_alerts if (alert.job, alert.run) in runs]
            saved = Saved(self._batch, self._followed, alerts, self._evaluator.states)
            self._file.write(saved.split())
            self._is_saved = True

    def _forget(self, gone: set[Worker]) -> None:
        if gone:
            self._followed = {w: at for w, at in self._followed.items() if w not in gone}
            self._evaluator.forget(gone, {worker[:2] for worker in self._followed})
            self._is_saved = False

    def _restore(self, db: Database, now: datetime, evaluated: int) -> None:
        """Repeats what was evaluated since the save. Its findings are in the store already."""
        saved = Saved.join(self._file.read())
        if saved is None or saved.batch > evaluated:
            # A file that is ahead of the store is from before a backup was restored.
            self._file.remove()
            return
        self._followed = saved.followed | dict.fromkeys(
            _find_begun_since(db, saved), now.timestamp()
        )
        self._evaluator.states |= saved.states
        db.register("followed", tabulate(list(self._followed), *_NAMES))
        # The rules must see the alerts as they were then, to come to the state that they had.
        episodes = Episodes.resume(self._evaluator.rules, saved.alerts)
        source = Source(_SINCE_SAVE, {"saved": saved.batch, "evaluated": evaluated})
        for batch in self._read(db, source):
            self._evaluator.feed(db, now, episodes, batch)

    def _adopt(self, db: Database, now: datetime) -> Iterator[Batch]:
        db.execute(_CHOOSE, {"now": now, "most": self._limits.adopted_at_once})
        [(since,)] = db.execute("SELECT min(since) FROM adopted").fetchall()
        counted = db.execute(_COUNT_PAST, {"since": since}).fetchall()
        most_rows = self._limits.history_rows
        before = accumulate((min(row[-1], most_rows) for row in counted), initial=0)
        chosen = [
            row
            for row, rows in zip(counted, before, strict=False)
            if rows < 4 * self._limits.rows_at_once
        ]
        sinces = [
            until - (until - since) * (most_rows / max(rows, most_rows))
            for *_, since, until, rows in chosen
        ]
        firsts = [row[3] for row in chosen]
        table = tabulate(chosen, *_NAMES).append_column("new_from", [firsts])
        db.register("chosen", table.append_column("since", [sinces]))
        db.execute("CREATE OR REPLACE TEMP TABLE adopted AS FROM chosen")
        workers = {row[:3] for row in chosen}
        self._forget(self._followed.keys() & workers)
        self._followed |= dict.fromkeys(workers, now.timestamp())
        yield from self._read(db, Source(_PAST, {"since": min(sinces)}), is_history=True)
        yield from self._read(db, Source(_SKIPPED, {"new_from": min(firsts)}))
        db.execute(_STOP_WAITING)

    def _read(self, db: Database, source: Source, is_history: bool = False) -> Iterator[Batch]:
        return read_batches(db, source, is_history, self._limits.rows_at_once)


def _find_begun_since(db: Database, saved: Saved) -> list[Worker]:
    """Workers all of whose points came after the save, and whose state can so be made exactly."""
    db.register("followed", tabulate(list(saved.followed), *_NAMES))
    db.execute(_HEARD_SINCE_SAVE, [saved.batch])
    [(since,)] = db.execute("SELECT min(since) FROM heard").fetchall()
    if since is None:
        return []
    return db.execute(_BEGUN_SINCE_SAVE, {"since": since, "saved": saved.batch}).fetchall()


def _count_waiting(db: Database, table: str) -> int:
    return int(db.execute(_COUNT_WAITING.format(table)).fetchall()[0][0])
