"""A command that stores a table itself does so in little memory."""

from contextlib import closing

import pytest

from stepwatch.access.local import LocalAccess
from stepwatch.consumer.loop import Consumer
from stepwatch.errors import UnavailableError
from stepwatch.settings import load
from stepwatch.wire.envelope import Sealer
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
