"""`metrics`, `utilization` and `rollup_metrics` are kept, moved and deleted as steps are."""

import math
from contextlib import closing, contextmanager
from datetime import timedelta

import polars
import pyarrow as pa
import pytest

from stepwatch.queries.guard import Limits
from stepwatch.queries.stream import Stream
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.backup import restore, stream_backup
from stepwatch.store.database import Store
from stepwatch.store.export import export
from stepwatch.store.selection import Selection
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.fleet_history import fill_fleet_history
from tests.support.history import START
from tests.support.pipeline import make_log, make_step
from tests.support.snapshot import answer_cookbook, read_everything

TABLES = ("metrics", "utilization", "rollup_metrics")


@pytest.fixture
def two_days(pipeline):
    """Two runs that send no steps and no heartbeats. The first day is in the archive."""
    for run in ("kept", "gone"):
        steps = [make_step(day, day * 86_400) for day in range(2)]
        payload = Payload(
            logs=[make_log(step, loss=math.nan) for step in steps],
            utilization=[{"at_micros": s.started_at_micros, "device": "cpu"} for s in steps],
        )
        pipeline.send(pipeline.sealer.seal(Origin("job", run, "0"), TOPIC_STEPS, payload))
    refresh_rollups(pipeline.store)
    moved = Retention(pipeline.store).run(Ages(9, 0.5), START + timedelta(days=1))
    assert moved == dict.fromkeys(TABLES, 2)
    return pipeline


def list_runs(pipeline):
    return [pipeline.value(f"SELECT list(run ORDER BY run) FROM {table}") for table in TABLES]


def test_archive_and_backup_change_no_table_and_no_answer(pipeline, tmp_path):
    fill_fleet_history(pipeline)
    before = read_everything(pipeline.store), answer_cookbook(pipeline.store)
    moved = Retention(pipeline.store).run(Ages(0, 0), START + timedelta(days=2))
    assert moved.keys() >= set(TABLES)
    (tmp_path / "backup.tar").write_bytes(b"".join(stream_backup(pipeline.store)))
    (tmp_path / "restored").mkdir()
    restore(tmp_path / "backup.tar", tmp_path / "restored")
    with closing(Store(tmp_path / "restored")) as store:
        assert (read_everything(store), answer_cookbook(store)) == before


def test_deleted_run_leaves_both_tiers(two_days):
    Retention(two_days.store).delete_run("job", "gone")
    refresh_rollups(two_days.store)
    assert list_runs(two_days) == [["kept", "kept"]] * 3


def test_rows_are_deleted_at_the_age_of_steps(two_days):
    keeper, now = Retention(two_days.store), START + timedelta(days=2)
    keeper.run(Ages(9, 9, delete_detail=0), now)
    assert list_runs(two_days) == [["gone", "gone", "kept", "kept"]] * 3
    keeper.run(Ages(9, 9, delete_steps=1), now)
    assert list_runs(two_days) == [["gone", "kept"]] * 3


def test_export_selects_by_run_and_time_and_keeps_nan(two_days):
    @contextmanager
    def open_stream(sql, params):
        with closing(Stream(two_days.store, sql, params, Limits(30, 10))) as batches:
            yield pa.RecordBatchReader.from_batches(batches.schema, batches)

    written = export(open_stream, "out", Selection("job", "kept", until=START + timedelta(hours=1)))
    assert [written[table].rows for table in TABLES] == [1, 1, 1]
    [row] = polars.read_parquet("out/metrics").to_dicts()
    assert list(row)[-3:] == ["started_at", "name", "value"]
    assert math.isnan(row["value"])
