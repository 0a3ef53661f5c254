"""Races that the fault suite meets by chance, each made certain."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from datetime import UTC, datetime

from stepwatch.consumer import loop
from stepwatch.consumer.ingest import ingest
from stepwatch.errors import UnavailableError
from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.server.schedule import Schedule
from stepwatch.settings import Settings
from stepwatch.store.archive import retention
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.wire.envelope import PART_BYTES, split
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.pipeline import make_step, seal_steps, seal_trace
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

    def run(*arguments, **options):
        if outages:
            raise outages.pop()

    monkeypatch.setattr(Retention, "run", run)
    schedule = Schedule(pipeline.store, Settings(retention_seconds=3600))
    with schedule.running():
        wait_until(lambda: any(t.name == "retention" and t.succeeded_at for t in schedule.report()))
        assert not outages
        assert schedule.problem is None


def test_copy_in_parts_that_straddles_two_batches_leaves_no_part_behind(pipeline):
    label = random.Random(3).randbytes(PART_BYTES).hex()
    stats = StepStats(dev_stats=[{"node_stats": [{"node_name": "big", "timeline_label": label}]}])
    first, *rest = split(seal_trace(pipeline.sealer, stats))
    for batch in ([first, *rest, first], rest):
        pipeline.put_raw(*batch)
        pipeline.drain()
    assert pipeline.value("SELECT count(*) FROM node_stats") == 1
    assert pipeline.value("SELECT count(*) FROM internal.parts") == 0


def test_ingest_that_loses_to_another_writer_interrupts_no_query(pipeline, monkeypatch):
    step, stop, attempts = make_step(), threading.Event(), []
    pipeline.send_steps([step])
    pipeline.publisher.publish([seal_steps(pipeline.sealer, [step, make_step(1)])])
    monkeypatch.setattr(loop, "ingest", lambda *given: attempts.append(1) or ingest(*given))
    monkeypatch.setattr(pipeline.store, "reopen", stop.set)
    with closing(pipeline.transport.reader()) as reader, ThreadPoolExecutor(1) as pool:
        consumer = loop.Consumer(reader, pipeline.store)
        try:
            with pipeline.store.transaction() as db:
                db.execute("DELETE FROM internal.steps")
                pool.submit(consumer.run, stop)
                wait_until(lambda: len(attempts) > 1 or stop.is_set())
                assert not stop.is_set(), "the store was reopened"
                assert consumer.problem is None
            assert consumer.catch_up(30)
        finally:
            stop.set()
    assert pipeline.value("SELECT count(*) FROM steps") == 2
