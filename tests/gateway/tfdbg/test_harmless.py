"""Whatever goes wrong, the job goes on and the loss is counted."""

import queue
import signal
import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import stepwatch
from stepwatch.errors import BadInputError
from stepwatch.gateway.tfdbg.buffer import Buffer
from stepwatch.gateway.tfdbg.chunks import Budget
from stepwatch.wire import rpc
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.tfdbg_pb2 import Event
from tests.support.broker import Broker
from tests.support.debugging import Debugged, core_event, value_event, watch_options
from tests.support.programs import wait_until
from tests.support.site import Site

DROPS = "SELECT reason, sum(count)::INTEGER FROM drops GROUP BY reason ORDER BY reason"


@pytest.fixture
def make_step(tf1, session):
    inputs = tf1.placeholder(tf1.float32)
    outputs = tf1.negative(inputs, name="out")

    def make(url):
        options = watch_options(tf1, session, url, node_name_regex_allowlist="out")
        return lambda: session.run(outputs, {inputs: 2}, options)

    return make


def test_bad_content_ends_no_call_and_earns_no_surplus_reply(debugged):
    replies = debugged.send(
        [
            Event(graph_def=b"no header").SerializeToString(),
            Event(graph_def=b"1,cpu,2|0|1|\xff\xff").SerializeToString(),
            Event(graph_def=b"2,cpu,2|1|2|").SerializeToString(),
            core_event(),
            b"\xff\xff",
            value_event("metadata", [1], metadata=b"{broken"),
            value_event("index", [1], index=5, count=2),
            value_event("cut", [1], index=0, count=2),
            value_event("misshapen", [1, 2], size=3),
            value_event("mixed", [3], index=1, count=2, at=float("inf")),
            value_event("good", [4]),
            value_event("mixed", [1], index=0, count=2, at=float("inf")),
        ]
    )
    assert len(replies) == 4
    assert debugged.tuples("SELECT node, numbers, note FROM debug_tensors ORDER BY node", 4) == [
        ("cut", None, "it had chunks missing"),
        ("good", [4], None),
        ("misshapen", None, "it has 2 elements, which does not fit its shape"),
        ("mixed", [1, 3], None),
    ]
    assert debugged.tuples(DROPS.replace("GROUP", "WHERE job = 'job' GROUP"), 7) == [
        ("a chunk whose number is impossible", 1),
        ("a graph that does not parse", 1),
        ("a graph that had chunks missing", 1),
        ("a graph whose header does not parse", 1),
        ("a tensor that had chunks missing", 1),
        ("a tensor whose metadata does not parse", 1),
        ("an event that does not parse", 1),
    ]
    for name in ("SendTracebacks", "SendSourceFiles"):
        assert debugged.channel.unary_unary(f"/{rpc.LISTENER}/{name}")(b"\xff", timeout=30) == b""
    assert debugged.rows("FROM dead_letters", 0) == []


def test_tensor_over_the_memory_bound_is_noted_and_the_buffer_recovers(start_debugged):
    debugged = start_debugged(debug_buffer_mb=16)
    chunk = np.ones(1 << 20)
    for number, count in enumerate([8, 3, 8, 3]):
        debugged.send([core_event(), *(value_event(number, chunk, i, count) for i in range(count))])
        rows = debugged.tuples(
            "SELECT element_count, mean FROM debug_tensors ORDER BY node", number + 1
        )
    assert rows == [(8 << 20, None), (3 << 20, 1)] * 2
    assert debugged.rows("SELECT 1 FROM drops HAVING sum(count) = 2")


def test_200_open_streams_do_not_hold_up_another_job(debugged, make_step):
    feeds = [queue.SimpleQueue() for _ in range(200)]
    calls = [debugged.send_events(iter(feed.get, None)) for feed in feeds]
    try:
        for number, (feed, call) in enumerate(zip(feeds, calls, strict=True)):
            feed.put(core_event(f"/idle/{number}"))
            next(call)
        step = make_step(f"{debugged.url}/job/run")
        assert [step() for _ in range(5)] == [-2] * 5
        assert not any(call.done() for call in calls)
    finally:
        for feed in feeds:
            feed.put(None)
    assert len(debugged.rows("FROM debug_tensors", 5)) == 5


def test_sigterm_publishes_what_an_endless_stream_has_sent(debugged):
    done = threading.Event()

    def endless():
        yield from (value_event(number, [number]) for number in range(500))
        yield core_event()
        done.wait(60)

    call = debugged.send_events(endless())
    next(call)
    assert debugged.gateway.stop() == 0
    done.set()
    assert len(debugged.rows("FROM debug_tensors", 0)) == 500


@pytest.mark.long
def test_broker_outage_holds_up_no_step_and_loses_none(tmp_path, make_step):
    broker = Broker(tmp_path)
    broker.start()
    try:
        with (
            closing(Site(tmp_path, broker.address)) as site,
            closing(Debugged(site, {})) as debugged,
        ):
            step = make_step(f"{debugged.url}/job/run")
            step()
            debugged.rows("FROM debug_tensors")
            broker.stop()
            assert [step() for _ in range(50)] == [-2] * 50
            wait_until(lambda: not debugged.gateway.is_ready())
            assert step() == -2
            broker.start()
            wait_until(debugged.gateway.is_ready)
            steps = debugged.tuples("SELECT step FROM debug_tensors ORDER BY step", 52)
            assert steps == [(number,) for number in range(52)]
    finally:
        broker.stop()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_relay_answers_for_a_listener_that_is_dead_or_frozen(
    tf1, debugged, site, make_step, monkeypatch, fault
):
    monkeypatch.setenv("STEPWATCH_DATA", str(site.data))
    monkeypatch.setenv("STEPWATCH_TOPIC_PREFIX", site.prefix)
    with stepwatch.init("job") as run:
        step = make_step(run.debug_url(debugged.address))
        step()
        debugged.rows("FROM debug_tensors")
        debugged.gateway.process.send_signal(fault)
        assert [step() for _ in range(3)] == [-2] * 3
        debugged.gateway.process.kill()
        debugged.gateway.process.wait()
        site.start("gateway", env={"STEPWATCH_GRPC": debugged.address})
        wait_until(lambda: step() and debugged.rows("FROM debug_tensors WHERE step > 3", 0))
    [(reason, _)] = debugged.tuples(DROPS)
    assert "did not take them" in reason


def test_raw_ops_through_the_run_get_its_steps(tf1, debugged, site, monkeypatch):
    with stepwatch.init("eager", url=debugged.gateway.url) as run:
        urls = [run.debug_url(debugged.address)]
        for number in (5, 6):
            with run.step(step=number):
                tf1.raw_ops.DebugIdentity(input=[number], tensor_name="a:0", debug_urls=urls)
        tf1.raw_ops.DebugIdentity(input=[7], tensor_name="a:0", debug_urls=urls)
    assert debugged.tuples("SELECT job, phase, step, max FROM debug_tensors ORDER BY max", 3) == [
        ("eager", "train", 5, 5),
        ("eager", "train", 6, 6),
        ("eager", None, None, 7),
    ]


def test_under_serve_the_listener_outlives_the_store(site, make_step):
    server = site.start()
    supervisor = psutil.Process(server.process.pid)
    assert not [m.path for m in supervisor.memory_maps() if "duckdb" in m.path]
    children = supervisor.children()
    for child in children:
        child.suspend()
    try:
        assert make_step(f"grpc://{server.grpc}/job/run")() == -2
    finally:
        for child in children:
            child.resume()
    wait_until(lambda: server.rows("FROM debug_tensors"))


def test_events_wait_for_a_topic_that_refuses_their_size():
    refusals, published = [BadInputError("too large for the topic")], []

    def publish(envelopes):
        if refusals:
            raise refusals.pop()
        published.extend(envelopes)

    buffer = Buffer(SimpleNamespace(publish=publish), Budget(1 << 20))
    buffer.offer(Origin("job", "run"), lambda debug: debug.tensors.add(node="a"), 10)
    wait_until(lambda: published)
    buffer.close(5)
    assert [envelope.job for envelope in published] == ["job"]
