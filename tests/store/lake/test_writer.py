import os
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import pyarrow.compute as pc
import pytest
from deltalake import DeltaTable

from stepwatch.errors import UnavailableError
from stepwatch.store.lake.change import Change, write_parquet
from stepwatch.store.lake.compaction import choose_files
from stepwatch.store.lake.partition import File
from stepwatch.store.lake.place import Place
from stepwatch.store.lake.writer import Writer
from tests.support.lake import read_lake


class Steps:
    """One shard's writer of a table whose rows are known by their times."""

    def __init__(self, lake, shard=0):
        self.lake, self._number = lake, 0
        self.writer = Writer(Place(str(lake)), shard, 1, lambda: None)
        self._db = duckdb.connect()
        self._db.execute("SET TimeZone = 'UTC'")

    def put(self, *micros, opens=True):
        self._number += 1
        rows = f"SELECT 'job' AS job, make_timestamptz(unnest({list(micros)})) AS started_at"
        schema = self._db.sql(rows).to_arrow_table().schema
        none = self._db.sql("SELECT 0 AS period, 0 AS first_at, 0 AS last_at LIMIT 0")
        with tempfile.TemporaryDirectory() as folder:
            files = write_parquet(self._db, rows, Path(folder, "new"))
            shape = (schema, "started_at", ("job",), True, files, none.to_arrow_table())
            if opens:
                self.writer.open_table("steps")
            self.writer.apply(Change("steps", self._number, *shape), Path(folder))
            self.writer.compact(Path(folder))

    def count(self):
        return read_lake(self.lake, "steps").total()


def test_small_files_are_merged_and_only_old_leftovers_leave_the_storage(tmp_path):
    steps, table = Steps(tmp_path), tmp_path / "steps"
    for second in range(34):
        steps.put(second * 10**6)
    assert (len(DeltaTable(table).file_uris()), steps.count()) == (3, 34)

    def list_files(pattern="shard=0/*"):
        return set(table.glob(pattern))

    # A file that was replaced a moment ago is kept, however long ago it was written.
    abandoned, uploading = (
        table / "shard=0" / "abandoned.parquet",
        table / "shard=0" / "new.parquet",
    )
    abandoned.touch()
    for path in list_files() | list_files("_delta_log/*"):
        os.utime(path, (time.time() - 7 * 3600,) * 2)
    uploading.touch()
    before = list_files()
    steps.writer.clean("steps")
    assert before - list_files() == {abandoned}
    assert len(list_files("_delta_log/*.json")) < 12
    assert steps.writer.open_table("steps") == 34

    keep_none = {"delta.deletedFileRetentionDuration": "interval 0 seconds"}
    DeltaTable(table).alter.set_table_properties(keep_none)
    steps.writer.clean("steps")
    assert (len(list_files()), steps.count()) == (3, 34)


def test_bounds_of_a_file_hold_its_last_microsecond(tmp_path):
    steps, micros = Steps(tmp_path), 1_800_000_000_000_500
    steps.put(micros)
    steps.put(micros)
    moment = datetime(2027, 1, 15, 8, 0, 0, 500, UTC)
    rows = DeltaTable(tmp_path / "steps").to_pyarrow_dataset()
    assert rows.count_rows(filter=pc.field("started_at") >= moment) == 1


def test_commit_is_tried_again_after_another_shard_but_not_after_its_own(tmp_path):
    ours, theirs, twin = Steps(tmp_path), Steps(tmp_path, shard=1), Steps(tmp_path)
    ours.put(1)
    theirs.put(1)
    ours.writer.open_table("steps")
    theirs.put(1, 2)
    ours.put(1, 3, opens=False)
    assert ours.count() == 4

    ours.writer.open_table("steps")
    twin.put(4)
    with pytest.raises(UnavailableError, match="changed during a commit"):
        ours.put(4, opens=False)
    assert ours.count() == 5


@pytest.mark.parametrize("size_bytes", [2_000, 40_000, 600_000, 9 << 20, 20 << 20, 100 << 20])
def test_files_stay_few_and_a_byte_is_rewritten_few_times(size_bytes):
    files, rewritten = [], 0
    for minute in range(2_000):
        for chosen in list(choose_files(files, is_timed=True)):
            merged = File(f"merged {minute}", sum(f.size_bytes for f in chosen), chosen[0].span)
            assert merged.size_bytes <= 256 << 20
            files = [file for file in files if file not in chosen] + [merged]
            rewritten += merged.size_bytes
        files = [file for file in files if file.size_bytes < 128 << 20]
        files.append(File(str(minute), size_bytes, (minute, minute)))
        assert len(files) <= 110
    assert rewritten <= 3 * 2_000 * size_bytes
