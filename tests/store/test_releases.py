"""What any release stored opens whole in this one."""

import json
import tarfile
from contextlib import closing

import pytest

from stepwatch.client.spool import Spool
from stepwatch.store.backup import restore
from stepwatch.store.database import Store
from tests.store.write_release import DESTINATION, RELEASES
from tests.support.pipeline import Pipeline
from tests.support.snapshot import read_as_text

VERSIONS = sorted(path.name.removesuffix(".tar.xz") for path in RELEASES.iterdir())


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


def test_backup_is_restored_whole(tables, tmp_path):
    (tmp_path / "restored").mkdir()
    restore(tmp_path / "backup.tar", tmp_path / "restored")
    with closing(Store(tmp_path / "restored")) as store:
        assert read_as_text(store, like=tables) == tables
