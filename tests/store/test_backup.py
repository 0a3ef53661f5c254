import io
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime

import pytest

from stepwatch.consumer.dead_letters import store_dead_letters
from stepwatch.errors import BadInputError
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.backup import restore, stream_backup
from stepwatch.store.database import FILE_NAME, Store
from stepwatch.topics.contract import Message, Partition, Position
from stepwatch.wire.envelope import Sealer
from tests.support.history import fill_history
from tests.support.pipeline import Pipeline, make_step, seal_steps
from tests.support.programs import wait_until
from tests.support.snapshot import answer_cookbook, read_everything

LATER = datetime(2100, 1, 1, tzinfo=UTC)
LONG_AGO = -10 * 365 * 86_400


def restored(tmp_path, content):
    (tmp_path / "backup.tar").write_bytes(content)
    (tmp_path / "restored").mkdir(exist_ok=True)
    restore(tmp_path / "backup.tar", tmp_path / "restored")
    return closing(Store(tmp_path / "restored"))


def test_restored_store_reads_the_same_though_its_files_were_deleted_meanwhile(pipeline, tmp_path):
    fill_history(pipeline)
    Retention(pipeline.store).run(Ages(0, 10**6), LATER)
    before = read_everything(pipeline.store), answer_cookbook(pipeline.store)
    chunks = stream_backup(pipeline.store)
    first = next(chunks)
    Retention(pipeline.store, readers_seconds=0).run(Ages(0, 0, delete_steps=0), LATER)
    assert pipeline.value("SELECT count(*) FROM node_stats") == 0
    with restored(tmp_path, first + b"".join(chunks)) as store:
        assert (read_everything(store), answer_cookbook(store)) == before


def test_transactions_that_list_the_tables_neither_stop_a_backup_nor_see_its_copy(pipeline):
    tables = "SELECT count(DISTINCT database_name) FROM duckdb_tables()"
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        backup = pool.submit(lambda: b"".join(stream_backup(pipeline.store)))
        while not backup.done():
            db = stack.enter_context(pipeline.store.transaction())
            assert db.execute(tables).fetchall() == [(1,)]
        assert backup.result()


def test_dead_letters_after_a_restore_stay_apart_from_the_earlier_ones(pipeline, tmp_path):
    def refuse(store, content):
        message = Message(Position(Partition("topic", 0), 0), content)
        with store.transaction() as db:
            store_dead_letters(db, [(message, "bad")], LATER)
            return db.execute("SELECT bytes FROM dead_letters").fetchall()

    refuse(pipeline.store, b"old")
    with restored(tmp_path, b"".join(stream_backup(pipeline.store))) as store:
        assert refuse(store, b"new") == [(b"old",), (b"new",)]


@pytest.mark.long
def test_backup_during_ingest_resumes_from_its_offsets(any_site, tmp_path):
    server = any_site.start("consumer", env={"STEPWATCH_RETENTION_SECONDS": "0.5"})
    stop, sealer = threading.Event(), Sealer()

    def publish():
        count = 0
        with closing(any_site.transport.publisher()) as publisher:
            while not stop.wait(0.02):
                step = make_step(count, LONG_AGO + count)
                publisher.publish(
                    [seal_steps(sealer, [step]), seal_steps(sealer, [make_step(id=0)])]
                )
                count += 1
        return count

    with ThreadPoolExecutor(1) as pool:
        publishing = pool.submit(publish)
        try:
            wait_until(lambda: server.rows("FROM internal.archive_files WHERE name = 'steps'"))
            any_site.run("backup", tmp_path / "backups")
        finally:
            stop.set()
    count = publishing.result()
    server.settle()
    assert "already holds" in any_site.run("restore", tmp_path / "backups", status=1).stderr
    server.stop()
    any_site.run("consumer", "--drain")
    assert "already has a store" in any_site.run("restore", tmp_path / "backups", status=1).stderr

    (any_site.data / FILE_NAME).unlink()
    any_site.run("restore", tmp_path / "backups")
    with closing(Store(any_site.data)) as store, store.cursor() as db:
        assert 0 < db.execute("SELECT count(*) FROM steps").fetchall()[0][0] < count
    any_site.run("consumer", "--drain")
    assert any_site.sql(
        """SELECT list(step ORDER BY step) AS steps, (SELECT count(*) FROM dead_letters) AS dead,
                  (SELECT sum(steps) FROM rollup_latency WHERE window_minutes = 1) AS rolled_up
           FROM steps"""
    ) == [{"steps": list(range(count)), "dead": count, "rolled_up": count}]


@pytest.fixture(scope="module")
def backup(tmp_path_factory):
    with closing(Pipeline(tmp_path_factory.mktemp("backed-up"))) as pipeline:
        pipeline.send_steps([make_step()])
        return b"".join(stream_backup(pipeline.store))


def make_tar(name):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        tar.addfile(tarfile.TarInfo(name))
    return content.getvalue()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda whole: whole[: len(whole) // 2], "cut short"),
        (lambda whole: whole[:-2048], "cut short"),
        (lambda whole: whole[:50_000] + b"rot" + whole[50_003:], "damaged"),
        (lambda whole: b"notes", "not a backup"),
        (lambda whole: make_tar("../outside"), "not a Stepwatch backup"),
    ],
)
def test_bad_backup_is_refused_and_leaves_nothing(backup, tmp_path, spoil, reason):
    with pytest.raises(BadInputError, match=reason):
        restored(tmp_path, spoil(backup))
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["backup.tar"]
