"""What any release stored opens whole in this one."""

import io
import json
import subprocess
import tarfile
from contextlib import closing
from datetime import timedelta

import pytest

from stepwatch.client.delivery.spool import Spool
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.backup import restore
from stepwatch.store.database import Store
from stepwatch.wire.envelope import Origin
from tests.store.write_release import DESTINATION, RELEASES
from tests.support.fleet_history import make_loop
from tests.support.history import START
from tests.support.pipeline import Pipeline, make_step
from tests.support.programs import ROOT, missing
from tests.support.snapshot import read_as_text

VERSIONS = sorted(path.name.removesuffix(".tar.xz") for path in RELEASES.iterdir())
COMMITS = {"0.1.0": "ac65ed3a6e0306900fc8ce28c9ef859fd6977e56"}


@pytest.fixture(params=VERSIONS)
def tables(request, tmp_path):
    with tarfile.open(RELEASES / f"{request.param}.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "tables.json").read_text())


def test_there_is_a_store_to_open():
    assert VERSIONS


def test_store_archive_topics_and_spool_open_whole(tables, tmp_path):
    with closing(Pipeline(tmp_path / "data")) as pipeline:
        assert read_as_text(pipeline.store, like=tables) == tables
        for tier in ("internal", "archive"):
            assert pipeline.value(f"SELECT count(*) FROM {tier}.nodes") > 80
        spool = Spool(tmp_path / "spool", DESTINATION, 1 << 20)
        spool.open()
        spool.adopt()
        with spool.oldest(10, 1 << 20) as envelopes:
            pipeline.send(*envelopes.values())
        spool.close()
        waiting = "SELECT list(run ORDER BY run) FROM steps WHERE job = 'waiting'"
        assert pipeline.value(waiting) == ["in the spool", "on a topic"]
        assert pipeline.value("SELECT count(*) FROM dead_letters") == 1


def test_released_archive_is_read_and_merged_beside_files_with_new_columns(tables, tmp_path):
    count = len(tables["step_memory"]["rows"])
    with closing(Pipeline(tmp_path / "data")) as pipeline:
        for added, days in enumerate((0, 2), 1):
            start = round(START.timestamp() * 1e6) + added
            memory = [{"allocator": "cuda:0", "reserved_bytes": 5}]
            pipeline.send_steps([make_step(started_at_micros=start, memory=memory)])
            Retention(pipeline.store).run(Ages(0, 0), START + timedelta(days, minutes=14))
            totals = "SELECT count(*), sum(reserved_bytes) FROM step_memory"
            assert pipeline.tuples(totals) == [(count + added, 5 * added)]
            assert pipeline.value("SELECT count(reserved_bytes) FROM archive.step_memory") == added


def test_released_steps_and_windows_have_no_gaps_and_join_those_that_do(tables, tmp_path):
    monday = "job = 'resnet' AND run = 'monday'"
    totals = f"""
        SELECT count(*), sum(gap_ms), (
            SELECT (steps, known_gaps, mean_gap_ms)::TEXT FROM rollup_latency
            WHERE {monday} AND window_minutes = 60 ORDER BY window_end DESC LIMIT 1)
        FROM steps WHERE {monday}"""
    with closing(Pipeline(tmp_path / "data")) as pipeline:
        assert pipeline.tuples(totals) == [(60, None, "(60, 0, NULL)")]
        pipeline.send_steps(make_loop(range(3), 1800, 100, 7), Origin("resnet", "monday", "0"))
        refresh_rollups(pipeline.store)
        for days in (0, 2):
            Retention(pipeline.store).run(Ages(0, 0), START + timedelta(days, minutes=40))
            assert pipeline.tuples(totals) == [(63, 14, "(63, 2, 7.0)")]


@pytest.mark.parametrize("version", VERSIONS)
def test_released_client_is_understood(site, tmp_path, version):
    command = ["git", "-C", ROOT, "archive", COMMITS[version], "services"]
    source = subprocess.run(command, capture_output=True)
    if source.returncode:
        missing("this clone lacks the release's commit")
    with tarfile.open(fileobj=io.BytesIO(source.stdout)) as tar:
        tar.extractall(tmp_path, filter="data")
    server = site.start()
    program = f"""
        import stepwatch
        assert stepwatch.__file__.startswith({str(tmp_path)!r})
        with stepwatch.init("old") as run, run.step(), run.operation("load"):
            raise MemoryError"""
    env = {"PYTHONPATH": str(tmp_path / "services"), "STEPWATCH_URL": server.url}
    site.job(program, env=env, stderr=subprocess.DEVNULL).wait()
    server.settle()
    [alert] = server.rows("FROM alerts JOIN operations USING (job) JOIN workers USING (job)")
    assert (alert["status"], alert["operation"]) == ("failed", "load")
    assert "after step 0: MemoryError. Running out of memory is certain" in alert["summary"]


def test_backup_is_restored_whole(tables, tmp_path):
    (tmp_path / "restored").mkdir()
    restore(tmp_path / "backup.tar", tmp_path / "restored")
    with closing(Store(tmp_path / "restored")) as store:
        assert read_as_text(store, like=tables) == tables
