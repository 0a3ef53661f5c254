import random

import pytest

from stepwatch.alerts.evaluate import evaluate_alerts
from stepwatch.wire.v1.payload_pb2 import Memory
from tests.support.pipeline import START_MICROS, make_step

GIB, MIB = 1 << 30, 1 << 20


def feed(pipeline, numbers, size):
    noise = random.Random(6)
    for start in range(0, len(numbers), 100):
        steps = []
        for n in numbers[start : start + 100]:
            peak = GIB + size(n) + noise.randrange(MIB)
            memory = Memory(allocator="host", peak_bytes=peak, limit_bytes=3 * GIB)
            steps.append(make_step(n, seconds=n, memory=[memory]))
        pipeline.send_steps(steps)
        evaluate_alerts(pipeline.store)


def test_leak_fires_once_with_its_rate_and_resolves_when_it_stops(pipeline):
    feed(pipeline, range(500), lambda n: n * MIB)
    [alert] = pipeline.rows("FROM alerts")
    assert (alert["rule"], alert["state"], alert["allocator"]) == (
        "memory_growth",
        "firing",
        "host",
    )
    assert alert["bytes_per_step"] == pytest.approx(MIB, rel=0.02)
    assert alert["limit_at"].timestamp() - START_MICROS / 1e6 == pytest.approx(2048, rel=0.03)
    feed(pipeline, range(500, 1000), lambda n: 500 * MIB)
    [alert] = pipeline.rows("FROM alerts")
    assert alert["state"] == "resolved"
    assert alert["resolved_step"] > 500


@pytest.mark.parametrize(
    "size",
    [
        pytest.param(lambda n: 0, id="steady"),
        pytest.param(lambda n: min(n, 60) * 4 * MIB, id="warm-up"),
        pytest.param(lambda n: (n > 300) * 200 * MIB, id="one rise"),
        pytest.param(lambda n: n % 50 * 4 * MIB, id="sawtooth"),
    ],
)
def test_healthy_memory_stays_quiet(pipeline, size):
    feed(pipeline, range(800), size)
    assert pipeline.rows("FROM alerts") == []
