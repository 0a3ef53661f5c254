"""One shard's files in one Delta table, and the commits that change which they are."""

import json
import random
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, Schema, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.transaction import AddAction, RemoveAction

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.store.lake.place import SHARD, Place

# Opening a table reads its last checkpoint, which lists the replaced files that are still kept,
# and the commits since. Cleaning the log lists it, so that is not done at every commit.
_PROPERTIES = {
    "delta.checkpointInterval": "10",
    "delta.deletedFileRetentionDuration": "interval 6 hours",
    "delta.logRetentionDuration": "interval 1 hours",
    "delta.enableExpiredLogCleanup": "false",
}
_ATTEMPTS = 30
# Delta keeps the bounds of times to the millisecond.
_ROUNDING = timedelta(microseconds=999)

Span = tuple[datetime, datetime]
ALL_TIME: Span = (datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC))


class File(NamedTuple):
    path: str
    """Relative to the table."""
    size_bytes: int
    span: Span


class Partition:
    def __init__(self, place: Place, name: str, shard: int, store_id: int) -> None:
        self.name = name
        self._place, self._shard = place, shard
        self._app_id = f"stepwatch-{store_id}-shard-{shard}"
        self._table = place.open_table(name)
        self._is_stale = False
        self._paths: set[str] = set()

    def read_number(self) -> int:
        """Of this store's last commit, or 0."""
        return (self._table and self._table.transaction_version(self._app_id)) or 0

    def fit(self, schema: pa.Schema) -> None:
        """Make the table, or add the columns that it lacks. Other shards may be doing the same."""
        wanted = Schema.from_arrow(schema.append(pa.field(SHARD, pa.int32())))
        alone = CommitProperties(max_commit_retries=0)
        for attempt in range(_ATTEMPTS):
            try:
                if self._table is None:
                    self._table = DeltaTable.create(
                        *(self._place.table_url(self.name), wanted, "error", [SHARD]),
                        configuration=_PROPERTIES,
                        storage_options=self._place.storage_options,
                        commit_properties=alone,
                    )
                elif missing := self._find_missing(self._table, wanted):
                    self._table.alter.add_columns(missing, commit_properties=alone)
                return
            except DeltaError:
                self._table = self._place.open_table(self.name)
                if self._table is None or attempt == _ATTEMPTS - 1:
                    raise

    def _find_missing(self, table: DeltaTable, wanted: Schema) -> list[Any]:
        url = f"{self._place.url}/{self.name}"
        if table.metadata().partition_columns != [SHARD]:
            raise BadInputError(f"{url} is not Stepwatch's table: choose another place")
        types = {field.name: field.type for field in table.schema().fields}
        for field in wanted.fields:
            if types.get(field.name, field.type) != field.type:
                raise BadInputError(
                    f"the column {field.name} of {url} has another type than the store's: "
                    "publish to a new lake"
                )
        return [field for field in wanted.fields if field.name not in types]

    def list_files(self, time: str | None = None) -> list[File]:
        """The next commit is refused if someone else changes this list before it."""
        if self._table is None:
            return []
        rows = pa.table(self._table.get_add_actions(flatten=True))
        if not rows.num_rows:
            self._paths = set()
            return []
        bounds = [name for name in (f"min.{time}", f"max.{time}") if name in rows.column_names]
        own = pc.equal(rows[f"partition.{SHARD}"], self._shard)
        columns = rows.select(["path", "size_bytes", *bounds]).filter(own).to_pydict().values()
        files = [
            File(unquote(path), size, _widen(*span) if span and all(span) else ALL_TIME)
            for path, size, *span in zip(*columns, strict=True)
        ]
        self._paths = {file.path for file in files}
        return files

    def upload(self, source: Path, time: str | None, is_new: bool = True) -> AddAction:
        """No reader sees the file before a commit lists it."""
        path = f"{SHARD}={self._shard}/{uuid.uuid4().hex}.parquet"
        with source.open("rb") as file:
            self._place.write_file(f"{self.name}/{path}", file)
        stats = _describe(pq.read_metadata(source), time)
        size = source.stat().st_size
        return AddAction(path, size, {SHARD: str(self._shard)}, _now_ms(), is_new, stats)

    def commit(
        self, added: Sequence[AddAction], removed: Sequence[File], number: int | None
    ) -> None:
        """Without a `number`, the rows are the same as before."""
        values: dict[str, str | None] = {SHARD: str(self._shard)}
        actions: list[AddAction | RemoveAction] = [
            RemoveAction(file.path, number is not None, _now_ms(), file.size_bytes, values)
            for file in removed
        ]
        # deltalake's own retries give up as soon as any other shard has removed a file.
        properties = CommitProperties(
            max_commit_retries=0,
            app_transactions=[Transaction(self._app_id, number)] if number else None,
        )
        for attempt in range(_ATTEMPTS):
            table = self._refresh()
            self._is_stale = True
            with suppress(CommitFailedError):
                table.create_write_transaction(
                    [*actions, *added],
                    "append",
                    table.schema(),
                    [SHARD],
                    commit_properties=properties,
                )
                self._paths -= {file.path for file in removed}
                self._paths |= {action.path for action in added}
                return
            time.sleep(random.uniform(0, 0.05 * attempt))
        raise UnavailableError(f"others kept committing to {self._place.url}/{self.name} first")

    def _refresh(self) -> DeltaTable:
        expected = self._paths
        if self._is_stale:
            self._table = self._place.open_table(self.name)
            self.list_files()
        if self._table is None or self._paths != expected:
            raise UnavailableError(
                f"this shard's files in {self._place.url}/{self.name} changed during a commit"
            )
        return self._table


def find_span(group: pq.RowGroupMetaData, time: str | None) -> Span:
    first, last = _find_bounds([group], time) or ALL_TIME
    return first, last


def read_span(path: Path, time: str | None) -> Span:
    first, last = _find_bounds(_list_groups(pq.read_metadata(path)), time) or ALL_TIME
    return first, last


def _list_groups(footer: pq.FileMetaData) -> list[pq.RowGroupMetaData]:
    return [footer.row_group(number) for number in range(footer.num_row_groups)]


def _find_bounds(
    groups: Sequence[pq.RowGroupMetaData], column: str | None
) -> tuple[Any, Any] | None:
    """Only for a column that is known to have no NULL."""
    chunks = (groups[0].column(number) for number in range(groups[0].num_columns))
    place = next((n for n, chunk in enumerate(chunks) if chunk.path_in_schema == column), None)
    if place is None:
        return None
    stats = [group.column(place).statistics for group in groups]
    if not all(each and each.has_min_max and each.null_count == 0 for each in stats):
        return None
    try:
        return min(each.min for each in stats), max(each.max for each in stats)
    except (OverflowError, UnicodeError):
        # A time past the year 9999, or a long name that was cut inside a character.
        return None


def _describe(footer: pq.FileMetaData, time: str | None) -> str:
    """The statistics by which readers skip a file."""
    groups = _list_groups(footer)
    bounds = {name: found for name in ("job", "run", time) if (found := _find_bounds(groups, name))}
    if time in bounds:
        bounds[time] = _widen(*bounds[time])
    stats = {
        "numRecords": footer.num_rows,
        "minValues": {name: least for name, (least, _) in bounds.items()},
        "maxValues": {name: most for name, (_, most) in bounds.items()},
        "nullCount": dict.fromkeys(bounds, 0),
    }
    return json.dumps(stats, default=lambda at: at.isoformat("T", "milliseconds")[:23] + "Z")


def _widen(first: datetime, last: datetime) -> Span:
    return first, min(last, ALL_TIME[1] - _ROUNDING) + _ROUNDING


def _now_ms() -> int:
    return int(time.time() * 1000)
