"""Scheduled jobs that collide, or fail for a moment, must not leave the server unready."""

from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime

from stepwatch.errors import UnavailableError
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.server.schedule import Schedule
from stepwatch.settings import Settings
from stepwatch.store import retention
from stepwatch.store.retention import Ages, Retention
from tests.support.pipeline import make_step
from tests.support.programs import wait_until

LATER = datetime(2100, 1, 1, tzinfo=UTC)


def archive_with(pipeline, monkeypatch, name, meanwhile):
    """A retention pass, with `meanwhile` called in the middle of each move of one table."""
    write_file = retention.write_file

    def write_and_collide(store, db, table, day, rows):
        if table.name == name:
            meanwhile()
        return write_file(store, db, table, day, rows)

    with monkeypatch.context() as patch:
        patch.setattr(retention, "write_file", write_and_collide)
        return Retention(pipeline.store).run(Ages(0, 0), LATER)


def test_rollup_pass_waits_for_a_move_of_rollups(pipeline, monkeypatch):
    pipeline.send_steps([make_step(0)])
    refresh_rollups(pipeline.store)
    passes = []
    with ThreadPoolExecutor(1) as pool:

        def roll_up_a_late_step():
            pipeline.send_steps([make_step(1)])
            passes.append(pool.submit(refresh_rollups, pipeline.store))
            wait(passes, timeout=1)

        moved = archive_with(pipeline, monkeypatch, "rollup_latency", roll_up_a_late_step)
    assert moved["rollup_latency"] == 3
    assert [done.exception() for done in passes] == [None]
    assert pipeline.tuples("SELECT steps FROM rollup_latency") == [(2,)] * 3


def test_rows_that_late_data_keeps_changing_move_in_a_later_pass(pipeline, monkeypatch):
    step = make_step(peak_bytes=1)
    pipeline.send_steps([step])
    moved = archive_with(pipeline, monkeypatch, "steps", lambda: pipeline.send_steps([step]))
    assert moved == {"step_memory": 1}
    assert Retention(pipeline.store).run(Ages(0, 0), LATER) == {"steps": 1}


def test_failed_job_is_tried_again_long_before_its_interval(pipeline, monkeypatch):
    outages = [UnavailableError("No space left on device")]

    def run(*arguments):
        if outages:
            raise outages.pop()

    monkeypatch.setattr(Retention, "run", run)
    schedule = Schedule(pipeline.store, Settings(retention_seconds=3600))
    with schedule.running():
        wait_until(lambda: any(t.name == "retention" and t.succeeded_at for t in schedule.report()))
        assert not outages
        assert schedule.problem is None
