import itertools
import threading
from functools import partial

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stepwatch.errors import UnavailableError
from stepwatch.server.supervisor import run_child, supervise
from stepwatch.wire.envelope import Sealer
from tests.support.failing import fail_when_ready
from tests.support.pipeline import make_step, seal_steps
from tests.support.programs import wait_until


class RecordedPauses(threading.Event):
    """Notes each pause instead of taking it, and is set after so many."""

    def __init__(self, most):
        super().__init__()
        self.pauses, self._most = [], most

    def wait(self, timeout=None):
        self.pauses.append(timeout)
        if len(self.pauses) == self._most:
            self.set()
        return self.is_set()


def test_consumer_is_started_again_through_a_whole_day_of_failures():
    starts = itertools.chain([True], [False] * 2998, [True])

    def attempt(stop, on_ready):
        if next(starts):
            on_ready()
        return "cannot reach Kafka"

    supervise(attempt, stop := RecordedPauses(3000))
    assert stop.pauses == [0.5, 1, 2, 4, 8, 16] + [30] * 2993 + [0.5]


@pytest.mark.parametrize(
    ("error", "said"),
    [(UnavailableError("the disk is gone"), "the disk is gone"), (KeyError(7), "KeyError(7)")],
)
def test_log_gives_the_exception_that_ended_a_ready_consumer(error, said, caplog, capfd):
    supervise(partial(run_child, partial(fail_when_ready, error)), RecordedPauses(1))
    assert caplog.messages == [f"the consumer ended: {said}; starting it again"]
    assert ("in fail_when_ready" in capfd.readouterr().err) == isinstance(error, KeyError)


def test_intake_goes_on_while_the_consumer_is_stopped_and_started_again(site):
    server, sealer = site.start(), Sealer()

    def publish(number):
        body = seal_steps(sealer, [make_step(number)]).SerializeToString()
        return server.post("/v1/envelopes", content=body).json()["positions"]

    children = psutil.Process(server.process.pid).children()
    [consumer] = [child for child in children if "spawn_main" in str(child.cmdline())]
    consumer.suspend()
    try:
        positions = publish(1)
    finally:
        consumer.kill()
    positions += publish(2)
    wait_until(lambda: not consumer.is_running())
    assert server.post("/v1/wait", json={"positions": positions, "timeout_seconds": 55}).json()[
        "done"
    ]
    assert server.rows("SELECT step FROM steps ORDER BY step") == [{"step": 1}, {"step": 2}]
    metrics = server.read_metrics()
    names = [family.name for family in text_string_to_metric_families(metrics)]
    assert len(names) == len(set(names))
    assert {"stepwatch_store_up", "stepwatch_tfdbg_buffer_bytes"} <= set(names)
    assert 'outcome="accepted",path="/v1/envelopes"} 2.0' in metrics
    assert (site.data / "server.url").read_text() == server.url
    assert server.stop() == 0
