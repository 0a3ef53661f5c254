"""What the lake's process does for the publisher: replace rows, compact files, and clean up."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake.transaction import AddAction

from stepwatch.store.archive.catalog import scan
from stepwatch.store.lake.change import COMMIT, STORE, Change, write_parquet
from stepwatch.store.lake.compaction import choose_files
from stepwatch.store.lake.partition import ALL_TIME, File, Partition, Span, find_span, read_span
from stepwatch.store.lake.place import Place, ShardStatus

_MEMORY_MB = 256
# Deleting a run can rewrite files for hours, and what waits that long for its commit is vacuumed.
_COMMIT_FILES = 50


class Writer:
    """`apply` works on the table that `open_table` opened last."""

    def __init__(self, place: Place, shard: int, store_id: int, report: Callable[[], None]) -> None:
        """It calls `report` whenever it has got further."""
        self._place, self._shard, self._store_id, self._report = place, shard, store_id, report
        self._partition: Partition
        # Tables with files to merge: the time column, and the files of the last change. Those are
        # left out, since the next change is likely to replace some of their rows.
        self._untidy: dict[str, tuple[str | None, set[str]]] = {}
        self._db = duckdb.connect(config={"threads": 1, "memory_limit": f"{_MEMORY_MB}MiB"})
        self._db.execute("SET TimeZone = 'UTC'; SET enable_external_file_cache = false")
        self._has_room = False

    def read_status(self) -> ShardStatus | None:
        return self._place.read_status(self._shard)

    def read_statuses(self) -> list[ShardStatus]:
        return self._place.read_statuses()

    def write_status(self, status: ShardStatus) -> None:
        self._place.write_status(status)

    def open_table(self, name: str) -> int:
        """Returns the number of this store's last commit to it."""
        self._partition = Partition(self._place, name, self._shard, self._store_id)
        return self._partition.read_number()

    def has_run(self, job: str, run: str) -> bool:
        self.open_table("runs")
        for file in self._partition.list_files():
            with closing(self._place.open_file(f"runs/{file.path}")) as source:
                runs = pq.ParquetFile(source).read(["job", "run"], use_threads=False)
            if runs.filter((pc.field("job") == job) & (pc.field("run") == run)).num_rows:
                return True
        return False

    def apply(self, change: Change, folder: Path) -> int:
        """Returns the number of the last commit, which stays as it was if no row changed."""
        partition, number = self._partition, self._partition.read_number()
        if not self._has_room:
            # DuckDB takes one such folder for life. Beside `folder`, the store clears it too.
            self._db.execute("SET temp_directory = ?", [str(folder.with_name(uuid.uuid4().hex))])
            self._has_room = True
        if change.files:
            partition.fit(change.schema)
        self._db.register("removed", change.removed)
        spans = _list_spans(change)
        added: list[AddAction] = []
        removed: list[File] = []
        settled = []
        for file in partition.list_files(change.time):
            doomed = _overlaps(file.span, spans) and self._find_doomed(change, file, spans)
            if not doomed:
                settled.append(file)
                continue
            if len(removed) == _COMMIT_FILES:
                partition.commit(added, removed, change.number)
                added, removed = [], []
            added += self._rewrite([file], f"NOT ({doomed})", change.time, folder, True)
            removed.append(file)
        added += self._upload(change.files, change.time, True)
        if not added and not removed:
            return number
        partition.commit(added, removed, change.number)
        if any(choose_files(settled, is_timed=change.time is not None)):
            self._untidy[change.name] = change.time, {action.path for action in added}
        return change.number

    def compact(self, folder: Path) -> bool:
        """Makes one merge that a change has found due. Returns whether more may be."""
        if self._untidy:
            name = next(iter(self._untidy))
            time, fresh = self._untidy.pop(name)
            self.open_table(name)
            settled = [file for file in self._partition.list_files(time) if file.path not in fresh]
            files, *others = [*choose_files(settled, is_timed=time is not None)] or [[]]
            if files:
                self._partition.commit(
                    self._rewrite(files, "true", time, folder, False), files, None
                )
            if others:
                self._untidy[name] = time, fresh
        return bool(self._untidy)

    def clean(self, name: str) -> None:
        """Remove old commits, and old files that were replaced or never committed, of any shard."""
        if table := self._place.open_table(name):
            table.cleanup_metadata()
            self._report()
            table.vacuum(dry_run=False, full=True)

    def _find_doomed(self, change: Change, file: File, spans: Sequence[Span]) -> str | None:
        """A condition on `old` for the rows that go, if the file has any. It reads only keys."""
        self._report()
        time = change.time if change.is_timed else None
        columns = [*change.key, *([time] if time else [])]
        same = [f"new.{column} = old.{column}" for column in columns]
        conditions = []
        if change.files:
            rows = scan(Path(), map(str, change.files), are_alike=True)
            inside = f"WHERE {time} BETWEEN ? AND ?" if time else ""
            keys = f"SELECT DISTINCT {', '.join(columns) or 1} FROM {rows} {inside}"
            create = f"CREATE OR REPLACE TEMP TABLE keys AS {keys}"
            if self._db.execute(create, file.span if time else []).fetchall() != [(0,)]:
                conditions.append(f"EXISTS (FROM keys AS new WHERE {' AND '.join(same) or 1})")
        if change.removed.num_rows:
            if time:
                same[-1] = f"old.{time} BETWEEN new.first_at AND new.last_at"
            conditions.append(f"EXISTS (FROM removed AS new WHERE {' AND '.join(same) or 1})")
        if change.undone:
            first, last = change.undone
            columns = [STORE, COMMIT]
            conditions.append(f"{STORE} = {self._store_id} AND {COMMIT} BETWEEN {first} AND {last}")
        if not conditions:
            return None
        doomed = " OR ".join(conditions)
        with closing(self._place.open_file(f"{change.name}/{file.path}")) as source:
            parquet = pq.ParquetFile(source, pre_buffer=False)
            for rows in _read_keys(parquet, columns or [STORE], time, spans):
                self._db.register(
                    "old", SimpleNamespace(__arrow_c_stream__=rows.__arrow_c_stream__)
                )
                is_found = self._db.execute(f"SELECT 1 FROM old WHERE {doomed} LIMIT 1").fetchall()
                self._db.unregister("old")
                if is_found:
                    return doomed
        return None

    def _rewrite(
        self, files: Sequence[File], kept: str, time: str | None, folder: Path, is_new: bool
    ) -> list[AddAction]:
        name, work = self._partition.name, folder / uuid.uuid4().hex
        work.mkdir()
        paths = [str(self._fetch(f"{name}/{file.path}", work)) for file in files]
        rows = f"FROM {scan(Path(), paths)} AS old WHERE {kept}"
        added = self._upload(write_parquet(self._db, rows, work / "new"), time, is_new)
        shutil.rmtree(work)
        return added

    def _fetch(self, path: str, folder: Path) -> Path:
        if self._place.folder:
            return self._place.folder / path
        target = folder / uuid.uuid4().hex
        with closing(self._place.open_file(path)) as source, target.open("wb") as sink:
            while chunk := source.read(8 << 20):
                sink.write(chunk)
                self._report()
        return target

    def _upload(self, files: Sequence[Path], time: str | None, is_new: bool) -> list[AddAction]:
        added = []
        for file in files:
            added.append(self._partition.upload(file, time, is_new))
            self._report()
        return added


def _list_spans(change: Change) -> list[Span]:
    """The times at which it can replace a row."""
    if not change.is_timed:
        return [ALL_TIME]
    periods = change.removed.group_by("period", use_threads=False).aggregate(
        [("first_at", "min"), ("last_at", "max")]
    )
    removed = [(row["first_at_min"], row["last_at_max"]) for row in periods.to_pylist()]
    return removed + [read_span(file, change.time) for file in change.files]


def _overlaps(span: Span, others: Sequence[Span]) -> bool:
    return any(first <= span[1] and span[0] <= last for first, last in others)


def _read_keys(
    file: pq.ParquetFile, columns: list[str], time: str | None, spans: Sequence[Span]
) -> Iterator[pa.Table]:
    groups = [
        number
        for number in range(file.num_row_groups)
        if _overlaps(find_span(file.metadata.row_group(number), time), spans)
    ]
    for start in range(0, len(groups), 16):
        yield file.read_row_groups(groups[start : start + 16], columns, use_threads=False)
