"""Gaps in the embedded topics, and how the status tells of them."""

import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

from stepwatch.consumer.loop import Consumer
from stepwatch.topics.contract import OffsetLostError, Partition
from stepwatch.topics.embedded import FILE_NAME, EmbeddedReader
from stepwatch.web.api.metrics import list_readings
from stepwatch.web.api.status import collect_status, find_problems
from tests.support.pipeline import Pipeline, make_step, seal_steps

GAPS = "SELECT topic, first_offset, last_offset, count, reason FROM gaps"
TOPIC = "stepwatch.steps"


def send(pipeline, count):
    pipeline.send(*[seal_steps(pipeline.sealer, [make_step()]) for _ in range(count)])


def test_new_store_on_trimmed_topics_says_what_it_lacks(pipeline, tmp_path):
    send(pipeline, 4)
    with closing(Pipeline(tmp_path / "new", pipeline.transport)) as new:
        send(new, 1)
        send(new, 1)
        assert new.tuples(GAPS) == [(TOPIC, 0, 3, 4, "deleted")]
        for minutes, recent in ((0, 1), (16, 0)):
            now = datetime.now(UTC) + timedelta(minutes=minutes)
            status = collect_status(new.store, None, 10, now)
            found = {reading.name: reading.value for reading in list_readings(status)}
            assert (found["gaps"], found["gap_messages"], found["recent_gaps"]) == (1, 4, recent)
            assert sum("gaps table" in problem for problem in find_problems(status)) == recent


def test_older_copy_of_a_store_lacks_only_what_came_after_it(tmp_path):
    with closing(Pipeline(tmp_path / "data")) as pipeline:
        send(pipeline, 2)
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    with closing(Pipeline(tmp_path / "data")) as pipeline:
        send(pipeline, 3)
    with closing(Pipeline(tmp_path / "copy", pipeline.transport)) as restored:
        restored.drain()
        assert restored.tuples(GAPS) == [(TOPIC, 2, 4, 3, "deleted")]


def test_log_that_ends_too_soon_is_a_gap_and_is_read_again(pipeline):
    send(pipeline, 5)
    with closing(sqlite3.connect(pipeline.transport.data / FILE_NAME)) as db, db:
        db.execute("UPDATE topics SET next_offset = 2 WHERE name = ?", [TOPIC])
    send(pipeline, 1)
    send(pipeline, 1)
    assert pipeline.tuples(GAPS) == [(TOPIC, 5, None, None, "truncated")]
    assert pipeline.value("SELECT count(*) FROM steps") == 7


def test_log_that_was_cut_and_grew_again_is_read_from_the_cut(pipeline):
    class CutOnce(EmbeddedReader):
        cut_at = Partition(TOPIC, 0), 1
        sought = ()

        def seek(self, offsets):
            self.sought += (offsets[Partition(TOPIC, 0)],)
            super().seek(offsets)

        def poll(self, wait_seconds):
            if self.cut_at and self.tell()[Partition(TOPIC, 0)] == 3:
                cut_at, self.cut_at = self.cut_at, None
                raise OffsetLostError(dict([cut_at]))
            return super().poll(wait_seconds)

        def trim(self, offsets):
            """Like Kafka, it keeps what was read."""

    with closing(CutOnce(pipeline.transport.data, "stepwatch")) as reader:
        consumer = Consumer(reader, pipeline.store)
        for _ in range(2):
            sealed = [seal_steps(pipeline.sealer, [make_step()]) for _ in range(3)]
            pipeline.publisher.publish(sealed)
            consumer.drain()
    assert reader.sought == (0, 1)
    assert pipeline.tuples(GAPS) == [(TOPIC, 3, None, None, "truncated")]
    assert pipeline.value("SELECT count(*) FROM steps") == 6
