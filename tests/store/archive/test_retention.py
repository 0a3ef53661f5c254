import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import pytest

from stepwatch.errors import BadInputError
from stepwatch.queries.guard import Limits, run_query
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.archive import catalog, retention, sorted_parquet, writer
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.database import FILE_NAME, Store
from stepwatch.topics.contract import Partition
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.step_stats_pb2 import RunMetadata
from tests.support.history import fill_history
from tests.support.pipeline import START_MICROS, Pipeline, make_step, seal_steps, seal_trace
from tests.support.programs import DATA, ROOT, wait_until
from tests.support.snapshot import answer_cookbook, read_everything

STATS = RunMetadata.FromString((DATA / "cnn_bfc-train-step1.pb").read_bytes()).step_stats
START = datetime.fromtimestamp(START_MICROS / 1e6, UTC)
DAY = 86_400
LATER = datetime(2100, 1, 1, tzinfo=UTC)
EVERYTHING = Ages(0, 0)
COUNTS = "SELECT (SELECT count(*) FROM steps), (SELECT count(*) FROM node_stats)"


def send_days(pipeline, days, run="run"):
    """Three steps a day, the first of them traced with 97 nodes."""
    origin = Origin("job", run, "0")
    steps = [
        make_step(day * 3 + n, day * DAY + n * 30, 100 + day, duration_nanos=(n + len(run)) * 10**6)
        for day in days
        for n in range(3)
    ]
    traces = [seal_trace(pipeline.sealer, STATS, step, origin=origin) for step in steps[::3]]
    pipeline.send(seal_steps(pipeline.sealer, steps, origin), *traces)
    refresh_rollups(pipeline.store)
    return steps


def files_on_disk(folder):
    root = folder / catalog.FOLDER_NAME
    return {str(path.relative_to(root)) for path in root.rglob("*.parquet")}


def files_listed(pipeline):
    return {path for (path,) in pipeline.tuples("SELECT path FROM internal.archive_files")}


@pytest.mark.parametrize("piece_rows", [50, sorted_parquet.PIECE_ROWS])
def test_every_table_and_the_cookbook_read_the_same_after_archiving(
    pipeline, monkeypatch, piece_rows
):
    monkeypatch.setattr(sorted_parquet, "PIECE_ROWS", piece_rows)
    fill_history(pipeline)
    send_days(pipeline, range(2))
    before = read_everything(pipeline.store), answer_cookbook(pipeline.store)
    assert Retention(pipeline.store).run(EVERYTHING, LATER).keys() >= {"nodes", "debug_tensors"}
    for name in catalog.TABLES:
        assert pipeline.value(f"SELECT count(*) FROM internal.{name}") == 0
    assert (read_everything(pipeline.store), answer_cookbook(pipeline.store)) == before


def test_detail_moves_first_into_files_by_day_that_others_can_read(pipeline):
    send_days(pipeline, range(6))
    moved = Retention(pipeline.store).run(Ages(2, 4), START + timedelta(days=5.5))
    assert (moved["nodes"], moved["steps"]) == (4 * 97, 2 * 3)
    assert pipeline.tuples(COUNTS) == [(18, 6 * 97)]
    pattern = str(pipeline.store.folder / "archive/nodes/*/*.parquet")
    assert duckdb.execute(
        "SELECT day, run, count(*) FROM read_parquet(?) GROUP BY ALL ORDER BY 1", [pattern]
    ).fetchall() == [(START.date() + timedelta(n), "run", 97) for n in range(4)]


def test_planner_no_longer_counts_the_traces_that_have_left(pipeline):
    send_days(pipeline, range(40))
    Retention(pipeline.store).run(Ages(4, 100), START + timedelta(days=39.5))
    for table in ("traces", "devices", "nodes", "node_outputs"):
        for column in ("trace_id", "started_at"):
            count = f"SELECT stats({column}).approx_unique::INT FROM internal.{table} LIMIT 1"
            assert 3 <= pipeline.value(count) <= 5


def test_large_day_is_cut_and_small_files_are_merged(pipeline, monkeypatch):
    monkeypatch.setattr(retention, "FILE_ROWS", 40)
    pipeline.send_steps([make_step(n, n) for n in range(100)])
    keeper = Retention(pipeline.store)
    sizes = (
        "SELECT list(row_count ORDER BY first_at) FROM internal.archive_files WHERE name = 'steps'"
    )
    for second in range(1, 8):
        keeper.run(EVERYTHING, START + timedelta(seconds=second))
    assert pipeline.value(sizes) == [4, 2, 1]
    keeper.run(EVERYTHING, LATER)
    assert pipeline.value(sizes) == [20, 40, 40]
    assert pipeline.value("SELECT list(step ORDER BY step) FROM steps") == list(range(100))
    assert files_on_disk(pipeline.store.folder) == files_listed(pipeline)


def test_data_sent_again_or_late_joins_what_is_archived(pipeline, tmp_path):
    with closing(Pipeline(tmp_path / "unarchived")) as plain:
        steps = [make_step(n, n * 20, 50, duration_nanos=n * 10**6) for n in range(9)]
        for each in (pipeline, plain):
            each.send_steps(steps[::2])
            each.send_trace(STATS, steps[0])
            refresh_rollups(each.store)
        Retention(pipeline.store).run(EVERYTHING, LATER)
        for each in (pipeline, plain):
            each.send_steps(steps)
            each.send_trace(STATS, steps[0])
            each.send_trace(STATS, steps[2])
            refresh_rollups(each.store)
        assert pipeline.tuples(COUNTS) == [(9, 2 * 97)]
        assert read_everything(pipeline.store) == read_everything(plain.store)


def test_another_run_at_the_same_time_leaves_the_files_alone(pipeline):
    send_days(pipeline, [0])
    Retention(pipeline.store).run(EVERYTHING, LATER)
    before = {path for path in files_listed(pipeline) if not path.startswith("rollup_jobs")}
    send_days(pipeline, [0], run="other")
    assert files_listed(pipeline) == before
    assert pipeline.value("SELECT sum(steps) FROM rollup_jobs WHERE window_minutes = 1") == 6


def test_queries_during_moves_see_each_row_once(pipeline):
    send_days(pipeline, range(4))
    stop = threading.Event()

    def ask():
        seen = []
        while not stop.is_set():
            table = run_query(pipeline.store, COUNTS, {}, Limits(60, 1)).table
            seen.append(tuple(column[0].as_py() for column in table))
        return seen

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            for half_minutes in range(1, 4):
                Retention(pipeline.store).run(EVERYTHING, START + timedelta(0, 30 * half_minutes))
            Retention(pipeline.store).run(EVERYTHING, LATER)
        finally:
            stop.set()
    assert set(asking.result()) == {(12, 4 * 97)}


def test_open_snapshot_keeps_the_files_that_it_reads(pipeline):
    send_days(pipeline, [0])
    keeper = Retention(pipeline.store, readers_seconds=0)
    keeper.run(EVERYTHING, LATER)
    with pipeline.store.transaction() as reader:
        assert reader.execute(COUNTS).fetchall() == [(3, 97)]
        keeper.run(Ages(0, 0, delete_steps=1), LATER)
        assert pipeline.tuples(COUNTS) == [(0, 0)]
        assert reader.execute(COUNTS).fetchall() == [(3, 97)]
    keeper.run(EVERYTHING, LATER)
    assert files_on_disk(pipeline.store.folder) == set()


def move_and_die(folder, module, name, calls):
    real, left = getattr(module, name), [calls]

    def dying(*arguments):
        result = real(*arguments)
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(module, name, dying)
    Retention(Store(Path(folder))).run(EVERYTHING, LATER)


@pytest.mark.parametrize(
    ("module", "name", "calls"),
    [(retention, "write_file", 3), (catalog, "replace_files", 8), (retention, "write_file", 12)],
    ids=["files written", "rows deleted", "in a later slice"],
)
def test_kill_during_a_move_loses_and_doubles_nothing(tmp_path, module, name, calls):
    with closing(Pipeline(tmp_path)) as pipeline:
        send_days(pipeline, range(2))
        before = read_everything(pipeline.store)
    target = module.__name__.rpartition(".")[2]
    program = f"from {__name__} import *; move_and_die(sys.argv[1], {target}, {name!r}, {calls})"
    killed = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    with closing(Pipeline(tmp_path)) as pipeline:
        assert read_everything(pipeline.store) == before
        Retention(pipeline.store).run(EVERYTHING, LATER)
        assert read_everything(pipeline.store) == before
        assert files_on_disk(tmp_path) == files_listed(pipeline)


def test_row_that_changes_during_its_move_is_moved_as_changed(pipeline, monkeypatch):
    step = make_step(1, duration_nanos=10**6)
    pipeline.send_steps([step])
    late = [lambda: pipeline.send_trace(STATS, step)]

    def write_and_be_overtaken(*arguments):
        files = writer.write_file(*arguments)
        while late:
            late.pop()()
        return files

    monkeypatch.setattr(retention, "write_file", write_and_be_overtaken)
    Retention(pipeline.store).run(EVERYTHING, LATER)
    assert pipeline.tuples("SELECT traced FROM archive.steps") == [(True,)]
    assert pipeline.tuples(COUNTS) == [(1, 97)]


def test_nothing_is_deleted_by_age_unless_asked(pipeline):
    send_days(pipeline, range(2), run="old")
    send_days(pipeline, range(6))
    keeper, now = Retention(pipeline.store), START + timedelta(days=5)
    keeper.run(Ages(1, 1), now)
    assert pipeline.tuples(COUNTS) == [(24, 8 * 97)]
    keeper.run(Ages(9, 9, delete_detail=0), now)
    assert pipeline.tuples(COUNTS) == [(24, 97)]
    keeper.run(Ages(9, 9, delete_steps=2), now)
    assert pipeline.tuples(COUNTS) == [(9, 97)]
    assert pipeline.tuples("SELECT run FROM runs UNION SELECT run FROM rollup_memory") == [("run",)]
    assert files_on_disk(pipeline.store.folder) == files_listed(pipeline)


def test_deleted_run_leaves_the_store_as_if_it_never_came(pipeline, tmp_path):
    steps = send_days(pipeline, range(3))
    send_days(pipeline, range(3), run="it's gone")
    keeper = Retention(pipeline.store)
    keeper.run(EVERYTHING, START + timedelta(days=1.5))
    keeper.delete_run("job", "it's gone")
    refresh_rollups(pipeline.store)
    with closing(Pipeline(tmp_path / "other")) as other:
        other.send_steps(steps)
        for step in steps[::3]:
            other.send_trace(STATS, step)
        refresh_rollups(other.store)
        assert read_everything(pipeline.store) == read_everything(other.store)
    for file in pipeline.store.folder.rglob("*.parquet"):
        assert "it's gone" not in str(
            duckdb.execute("FROM read_parquet(?)", [str(file)]).fetchall()
        )
    with pytest.raises(BadInputError, match="has no run named"):
        keeper.delete_run("job", "it's gone")


def test_folder_can_move_to_any_name(tmp_path):
    with closing(Pipeline(tmp_path / "first")) as pipeline:
        send_days(pipeline, [0])
        Retention(pipeline.store).run(EVERYTHING, LATER)
        before = read_everything(pipeline.store)
    moved = shutil.move(tmp_path / "first", tmp_path / "run=it's [1]* {x}")
    with closing(Pipeline(moved)) as pipeline:
        assert read_everything(pipeline.store) == before
        send_days(pipeline, [0, 1], run="more")
        Retention(pipeline.store).run(EVERYTHING, LATER)
        assert pipeline.tuples(COUNTS) == [(9, 3 * 97)]


def test_missing_file_is_named_and_can_be_given_up(site):
    with closing(Pipeline(site.data)) as pipeline:
        send_days(pipeline, range(2))
        Retention(pipeline.store).run(EVERYTHING, LATER)
    lost = min(site.data.glob("archive/steps/*/*"))
    lost.unlink()
    assert lost.name in site.run("sql", "SELECT 1", status=1).stderr
    site.run("archive", "--forget-missing")
    assert site.sql("SELECT count(*) AS n FROM steps") == [{"n": 3}]


def test_new_store_leaves_the_archive_of_a_lost_one(tmp_path):
    with closing(Pipeline(tmp_path)) as pipeline:
        send_days(pipeline, [0])
        Retention(pipeline.store).run(EVERYTHING, LATER)
    files = files_on_disk(tmp_path)
    (tmp_path / FILE_NAME).unlink()
    with closing(Store(tmp_path)) as store:
        Retention(store).run(EVERYTHING, LATER)
    assert files
    assert files_on_disk(tmp_path) == files


def test_embedded_topics_shrink_once_consumed(tmp_path):
    with closing(Pipeline(tmp_path)) as pipeline:
        pipeline.put_raw(*[os.urandom(100_000) for _ in range(100)])
        pipeline.drain()
        with closing(pipeline.transport.reader()) as reader:
            assert reader.extents()[Partition("stepwatch.steps", 0)][1:] == (100, 100)
    assert (tmp_path / "topics.sqlite").stat().st_size < 100_000


def test_server_archives_by_itself_and_deletes_on_request(site):
    server = site.start(env={"STEPWATCH_RETENTION_SECONDS": "0.2"})
    for run in ("kept", "gone"):
        site.run("import", DATA / "gpu-quirks.pbtxt", "--job", "j", "--run", run)
    wait_until(lambda: server.rows("SELECT count(*) AS n FROM internal.nodes") == [{"n": 0}])
    site.run("delete", "j/gone")
    assert server.rows("SELECT run, count(*) AS n FROM node_stats GROUP BY 1") == [
        {"run": "kept", "n": 12}
    ]
