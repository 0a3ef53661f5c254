"""A restore leaves the files that were archived after its backup."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import duckdb
import pytest

from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.backup import restore, stream_backup
from stepwatch.store.database import FILE_NAME
from stepwatch.wire.envelope import Origin
from tests.support.pipeline import START_MICROS, Pipeline, make_step

START = datetime.fromtimestamp(START_MICROS / 1e6, UTC)
LATER = datetime(2100, 1, 1, tzinfo=UTC)


@pytest.fixture
def lost(tmp_path):
    """The folder of a store that was backed up, archived and lost. It had two runs of two days."""
    folder = tmp_path / "data"
    with closing(Pipeline(folder)) as pipeline:
        for run in ("kept", "it's gone"):
            steps = [make_step(day, day * 86_400) for day in range(2)]
            pipeline.send_steps(steps, Origin("job", run, "0"))
        refresh_rollups(pipeline.store)
        (tmp_path / "backup.tar").write_bytes(b"".join(stream_backup(pipeline.store)))
        Retention(pipeline.store).run(Ages(0, 0), LATER)
    (folder / FILE_NAME).unlink()
    return folder


@pytest.fixture
def restored(lost, tmp_path):
    restore(tmp_path / "backup.tar", lost)
    with closing(Pipeline(lost)) as pipeline:
        yield pipeline


def read_files(folder, table, column="run"):
    files = [str(path) for path in folder.glob(f"archive/{table}/*/*.parquet")]
    rows = duckdb.execute(f"SELECT {column} FROM read_parquet(?)", [files]).fetchall()
    return sorted(value for (value,) in rows)


def test_deleted_run_leaves_every_file_and_the_others_stay(restored):
    folder, retention = restored.store.folder, Retention(restored.store)
    retention.run(Ages(0, 0), LATER)
    retention.delete_run("job", "it's gone")
    assert read_files(folder, "steps") == ["kept"] * 4
    assert set(read_files(folder, "rollup_latency")) == {"kept"}
    assert restored.tuples("SELECT run FROM steps") == [("kept",)] * 2


def test_file_cut_short_does_not_stop_a_deletion(restored):
    short = min(restored.store.folder.glob("archive/steps/*/*"))
    short.write_bytes(short.read_bytes()[:100])
    for run in ("kept", "it's gone"):
        Retention(restored.store).delete_run("job", run)
    assert list(restored.store.folder.glob("archive/*/*/*")) == [short]


def test_deleting_by_age_reaches_them(restored):
    Retention(restored.store).run(Ages(9, 9, delete_steps=1), START + timedelta(days=2))
    assert read_files(restored.store.folder, "steps", "step") == [1, 1]


def test_restore_says_how_to_remove_them(lost, site, tmp_path):
    files = list(lost.glob("archive/*/*/*"))
    notes = lost / "archive/steps/day=2020-01-01/notes.parquet"
    notes.parent.mkdir()
    notes.touch()
    assert "restore it first" in site.run("archive", "--remove-unlisted", status=1).stderr
    done = site.run("restore", tmp_path / "backup.tar")
    assert f"{len(files)} file(s)" in done.stdout + done.stderr
    site.run("archive", "--remove-unlisted", "--steps-days", 100_000)
    assert list(lost.glob("archive/*/*/*")) == [notes]
