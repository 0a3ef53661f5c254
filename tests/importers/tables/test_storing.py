"""A table's payloads in the store, and the memory that storing them takes."""

from contextlib import closing

import pytest

from stepwatch.access.local import LocalAccess
from stepwatch.consumer.loop import Consumer
from stepwatch.errors import UnavailableError
from stepwatch.importers.tables.readings import Reading
from stepwatch.importers.tables.steps import make_payloads
from stepwatch.settings import load
from stepwatch.wire.envelope import Sealer
from stepwatch.wire.times import YEAR_2000_MICROS
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import PHASE_TRAIN
from tests.support.pipeline import make_step, seal_steps

STORED = "SELECT count(*) AS steps, current_setting('memory_limit') AS memory FROM steps"


def store_step(folder, **settings):
    with closing(LocalAccess(load(data=folder, **settings))) as access:
        with closing(access.publisher()) as publisher:
            positions = publisher.publish([seal_steps(Sealer(), [make_step()])])
        assert access.wait(positions) == []
        return access.query(STORED, {}).table.to_pylist()


@pytest.mark.parametrize(
    ("settings", "memory"), [({}, "128.0 MiB"), ({"store_memory_mb": 300}, "300.0 MiB")]
)
def test_steps_get_little_memory_unless_a_limit_is_set(tmp_path, settings, memory):
    assert store_step(tmp_path, **settings) == [{"steps": 1, "memory": memory}]


def test_store_that_runs_out_of_memory_gets_its_usual_limit(tmp_path, monkeypatch):
    def run_out(consumer):
        monkeypatch.setattr(Consumer, "drain", drain)
        raise UnavailableError("the store failed: Out of Memory Error")

    drain = Consumer.drain
    monkeypatch.setattr(Consumer, "drain", run_out)
    assert store_step(tmp_path) == [{"steps": 1, "memory": "512.0 MiB"}]


def test_long_table_is_stored_in_several_batches(pipeline):
    for part in range(8):
        steps = [make_step(n, n, peak_bytes=n) for n in range(part * 20_000, (part + 1) * 20_000)]
        pipeline.put_raw(seal_steps(pipeline.sealer, steps).SerializeToString())
    pipeline.drain()
    batches = pipeline.tuples("SELECT count(*) FROM internal.steps GROUP BY batch")
    assert sum(count for (count,) in batches) == 160_000
    assert max(batches) <= (120_000,)


def test_samples_are_stored_once_and_keep_their_mark_without_a_peak(pipeline):
    names = ("job", "run", "0", PHASE_TRAIN)
    sample = Reading(2, *names, None, YEAR_2000_MICROS, "host", None, 7, None, None, None, None)
    for count in (2, 2, 3):
        for origin, payload in make_payloads([sample] * count):
            pipeline.put_raw(pipeline.sealer.seal(origin, TOPIC_STEPS, payload).SerializeToString())
        pipeline.drain()
        stored = pipeline.tuples("SELECT step, held_bytes, method FROM step_memory")
        assert stored == [(None, 7, "imported_elapsed")] * count
    assert pipeline.value("SELECT count(*) FROM steps") == 0
