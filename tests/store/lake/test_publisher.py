import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from deltalake import DeltaTable

from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.backup import restore, stream_backup
from stepwatch.store.database import Store
from stepwatch.store.lake.changes import stop_tracking
from stepwatch.store.lake.place import Place
from stepwatch.store.lake.process import LakeProcess
from stepwatch.store.lake.publisher import LakePublisher
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1 import envelope_pb2 as topics
from stepwatch.wire.v1.payload_pb2 import Payload
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.empty_store import ensure_store
from tests.support.history import END, fill_history, make_debug
from tests.support.lake import assert_equal, list_tables, list_versions, read_lake, read_store
from tests.support.pipeline import Pipeline, make_log, make_step

pytestmark = pytest.mark.processes

STATS = StepStats(dev_stats=[{"device": "/cpu:0", "node_stats": [{"node_name": "add"}]}])
LATER = END + timedelta(days=30)
DELETING = Ages(0, 0, 1, 1)


@pytest.fixture
def lake(tmp_path):
    return tmp_path / "the lake's [1]"


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def publisher(pipeline, lake, opened):
    return opened(LakePublisher(pipeline.store, str(lake)))


def send_run(pipeline, run, seconds=(0, 1), job="job"):
    steps = [make_step(n, at, 100, duration_nanos=10**6) for n, at in enumerate(seconds)]
    beat = {"at_micros": steps[-1].started_at_micros, "status": "STATUS_FINISHED"}
    payload = Payload(steps=steps, heartbeat=beat)
    pipeline.send(pipeline.sealer.seal(Origin(job, run, "0"), topics.TOPIC_STEPS, payload))
    refresh_rollups(pipeline.store)
    return steps


def send_rare_rows(pipeline, origin):
    step = make_step(60, 700)
    at = step.started_at_micros
    payload = Payload(
        logs=[make_log(step, loss=float("nan"), samples=8)],
        drops=[{"at_micros": at, "reason": "full", "count": 3}],
        utilization=[{"at_micros": at, "device": "cuda:0", "percent": 50}],
        diagnoses=[{"at_micros": at, "allocator": "host", "sites": [{"held_bytes": 5}]}],
    )
    pipeline.put_raw(b"not an envelope")
    pipeline.send(pipeline.sealer.seal(origin, topics.TOPIC_STEPS, payload))
    with pipeline.store.transaction() as db:
        db.execute("""
            INSERT INTO silences VALUES (uuid(), '*', '*', '*', '*', now(), now(), 'known');
            INSERT INTO gaps VALUES ('steps', 0, 1, 2, 2, 'expired', '', now());
            INSERT INTO internal.outbox VALUES (uuid(), 1, 'mail', 'resnet', 'tuesday', 'stalled',
                'firing', '', now(), now(), 'queued', 0, NULL, NULL, NULL, NULL, NULL)""")
    refresh_rollups(pipeline.store)


def test_every_table_follows_the_store_through_each_kind_of_change(pipeline, lake, publisher):
    store, origin = pipeline.store, Origin("resnet", "tuesday", "0")
    publisher.publish()
    fill_history(pipeline)
    send_rare_rows(pipeline, origin)
    steps = send_run(pipeline, "short", job="resnet")
    began = datetime.now(UTC)
    publisher.publish()
    assert all(read_store(store, table) for table in list_tables(store))
    assert_equal(lake, store)
    [status] = Place(str(lake)).read_statuses()
    assert began < status.published_at < datetime.now(UTC)

    versions = list_versions(lake)
    Retention(store).run(Ages(0, 0), LATER)
    publisher.publish()
    assert list_versions(lake) == versions

    # Late rows, a trace for a step that is published, and a stack that another run shares.
    send_rare_rows(pipeline, origin)
    pipeline.send_steps([make_step(61, 615, 7, duration_nanos=10**9)], origin)
    pipeline.send_trace(STATS, steps[0], origin=Origin("resnet", "short", "0"))
    debug = Payload(debug=make_debug(steps, code="tf.exp(p)"))
    pipeline.send(pipeline.sealer.seal(Origin("other", "r", "0"), topics.TOPIC_DEBUG_EVENTS, debug))
    refresh_rollups(store)
    with store.transaction() as db:
        db.execute("UPDATE alerts SET state = 'resolved'; DELETE FROM silences")
        db.execute("DELETE FROM internal.outbox")
        db.execute("DELETE FROM internal.letter_pieces WHERE position = 5")
    publisher.publish()
    assert_equal(lake, store)

    Retention(store).delete_run("resnet", "tuesday")
    refresh_rollups(store)
    publisher.publish()
    assert_equal(lake, store)


def test_history_reaches_a_new_lake_in_pieces_and_an_emptied_one(
    pipeline, lake, opened, monkeypatch
):
    monkeypatch.setattr("stepwatch.store.lake.extract.COMMIT_ROWS", 150)
    fill_history(pipeline)
    Retention(pipeline.store).run(Ages(0, 0), END - timedelta(minutes=5))
    assert pipeline.value("SELECT count(*) FROM internal.lake_changes") == 0
    publisher = opened(LakePublisher(pipeline.store, str(lake)))
    publisher.publish()
    assert_equal(lake, pipeline.store)
    assert len(DeltaTable(lake / "steps").file_uris()) == 2

    shutil.rmtree(lake)
    publisher.publish()
    assert_equal(lake, pipeline.store)

    shutil.rmtree(lake / "steps")
    send_run(pipeline, "new")
    publisher.publish()
    assert read_lake(lake, "steps") == read_store(pipeline.store, "steps")


def test_what_changed_with_no_lake_set_is_caught_up_with_a_new_column(
    pipeline, lake, publisher, opened
):
    send_run(pipeline, "deleted", [3000])
    send_run(pipeline, "kept")
    publisher.publish()
    with pipeline.store.transaction() as db:
        stop_tracking(db)
    send_run(pipeline, "kept", [2])
    assert pipeline.value("SELECT count(*) FROM internal.lake_changes") == 0
    Retention(pipeline.store).delete_run("job", "deleted")
    refresh_rollups(pipeline.store)
    opened(LakePublisher(pipeline.store, str(lake))).publish()
    assert_equal(lake, pipeline.store)

    with pipeline.store.transaction() as db:
        db.execute("""CREATE OR REPLACE VIEW steps AS
                      SELECT * EXCLUDE (batch), step + 1 AS next FROM internal.all_steps""")
    opened(LakePublisher(pipeline.store, str(lake))).publish()
    assert read_lake(lake, "steps") == read_store(pipeline.store, "steps")


def test_age_deletes_only_what_is_published_and_leaves_it_in_the_lake(pipeline, lake, publisher):
    def retain():
        Retention(pipeline.store).run(DELETING, LATER)
        return pipeline.tuples("SELECT (SELECT count(*) FROM steps), (SELECT count(*) FROM runs)")

    send_run(pipeline, "first")
    assert retain() == [(2, 1)]
    publisher.publish()
    send_run(pipeline, "second", [86_400 * 2])
    with pipeline.store.transaction() as db:
        db.execute("INSERT INTO drops VALUES ('job', 'first', '0', now(), 'full', 1)")
    history = {table: read_store(pipeline.store, table) for table in list_tables(pipeline.store)}
    assert retain() == [(1, 2)]
    publisher.publish()
    assert retain() == [(0, 0)]
    publisher.publish()
    assert {table: read_lake(lake, table) for table in history} == history

    assert not publisher.delete_history("job", "firs")
    assert publisher.delete_history("job", "first")
    publisher.publish()
    assert [read_lake(lake, table).total() for table in ("steps", "runs", "drops")] == [1, 1, 0]


def test_restored_backup_sets_the_lake_back_and_takes_over(
    pipeline, lake, publisher, opened, tmp_path
):
    send_run(pipeline, "aged", [-86_400 * 9])
    aged = read_store(pipeline.store, "steps")
    send_run(pipeline, "deleted")
    publisher.publish()
    Retention(pipeline.store).run(Ages(5, 5, 5, 5), END)
    steps = send_run(pipeline, "changed")
    (tmp_path / "backup.tar").write_bytes(b"".join(stream_backup(pipeline.store)))
    pipeline.send_trace(STATS, steps[0], origin=Origin("job", "changed", "0"))
    send_run(pipeline, "later")
    Retention(pipeline.store).delete_run("job", "deleted")
    publisher.publish()

    (tmp_path / "restored").mkdir()
    restore(tmp_path / "backup.tar", tmp_path / "restored")
    restored = opened(Store(tmp_path / "restored"))
    opened(LakePublisher(restored, str(lake))).publish()
    assert read_lake(lake, "steps") == read_store(restored, "steps") + aged
    for table in list_tables(restored):
        recent = {row: n for row, n in read_lake(lake, table).items() if "aged" not in row}
        assert recent == read_store(restored, table) or table == "rollup_jobs", table
    with pytest.raises(BadInputError, match="a restored copy of this store publishes"):
        publisher.publish()


def test_shards_write_the_same_tables_at_once_and_keep_to_their_own(lake, opened, tmp_path):
    pipelines = [opened(Pipeline(tmp_path / str(shard))) for shard in range(2)]
    publishers = [opened(LakePublisher(p.store, str(lake), n, 2)) for n, p in enumerate(pipelines)]
    with ThreadPoolExecutor() as pool:
        for second in range(3):
            # The same names, which must not replace each other.
            for pipeline in pipelines:
                send_run(pipeline, "run", [second])
            list(pool.map(LakePublisher.publish, publishers))
    for shard, pipeline in enumerate(pipelines):
        assert_equal(lake, pipeline.store, shard)
    with pytest.raises(BadInputError, match="as shard 1, so its rows would be there twice"):
        opened(LakePublisher(pipelines[1].store, str(lake), 2, 3)).publish()


def test_another_store_is_refused_until_told_and_then_destroys_nothing(
    pipeline, lake, publisher, opened, tmp_path
):
    other = opened(Pipeline(tmp_path / "other"))
    send_run(pipeline, "first")
    send_run(other, "second")
    publisher.publish()
    second = opened(LakePublisher(other.store, str(lake)))
    with pytest.raises(BadInputError, match=r"another store .* remove status/shard-0.json"):
        second.publish()
    assert_equal(lake, pipeline.store)
    (lake / "status" / "shard-0.json").unlink()
    second.publish()
    for table in "steps", "runs":
        both = read_store(pipeline.store, table) + read_store(other.store, table)
        assert read_lake(lake, table) == both


def test_copied_folder_that_publishes_beside_its_original_is_noticed(lake, opened, tmp_path):
    with closing(Store(ensure_store(tmp_path / "original"))) as store:
        LakePublisher(store, str(lake))
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    original = opened(Pipeline(tmp_path / "original"))
    copy = opened(Pipeline(tmp_path / "copy"))
    first, second = (opened(LakePublisher(p.store, str(lake))) for p in (original, copy))
    send_run(original, "first")
    first.publish()
    send_run(copy, "second")
    second.publish()
    for run in "third", "fourth":
        send_run(original, run)
        with pytest.raises(BadInputError, match="a copy of this store has published"):
            first.publish()
    opened(LakePublisher(original.store, str(lake))).publish()
    assert_equal(lake, original.store)


@contextmanager
def failing_after(method):
    """The lake's process does its work, and its answer is lost."""
    call = LakeProcess.call

    def lose_answer(self, name, *arguments):
        answer = call(self, name, *arguments)
        if name == method:
            raise UnavailableError("lost")
        return answer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LakeProcess, "call", lose_answer)
        yield


def test_commit_whose_answer_is_lost_repeats_nothing(pipeline, lake, publisher):
    # A failure to clean up does not pass unseen either.
    for _ in range(2):
        with failing_after("clean"), pytest.raises(UnavailableError, match="lost"):
            publisher.publish()
    send_run(pipeline, "run")
    with failing_after("apply"), pytest.raises(UnavailableError, match="lost"):
        publisher.publish()
    assert read_lake(lake, "steps").total() == 2
    send_run(pipeline, "run", [2])
    publisher.publish()
    assert_equal(lake, pipeline.store)


def test_table_that_is_not_ours_is_left_alone_and_holds_up_no_other(pipeline, lake, publisher):
    DeltaTable.create(lake / "runs", pa.schema({"laps": pa.int64()}))
    send_run(pipeline, "run")
    with pytest.raises(BadInputError, match="runs is not Stepwatch's table"):
        publisher.publish()
    assert read_lake(lake, "steps").total() == 2
    assert Place(str(lake)).read_status(0).published_at is None
