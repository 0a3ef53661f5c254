from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stepwatch.wire.v1.tfdbg_pb2 import Event, GraphDef
from tests.support.debugging import core_event, value_event, watch_options
from tests.support.programs import wait_until

SEEN = "SELECT node, list(step ORDER BY step) FROM debug_tensors GROUP BY node ORDER BY node"


@pytest.fixture
def make_step(tf1, session):
    inputs = tf1.placeholder(tf1.float32)
    outputs = tf1.square(tf1.negative(inputs, name="first"), name="second")

    def make(debugged, path="", fetch=outputs):
        options = watch_options(
            tf1, session, debugged.url + path, ["DebugIdentity(gated_grpc=true)"]
        )
        return lambda: session.run(fetch, {inputs: [1, 2]}, options).tolist()

    return make


def held(debugged):
    return [(row["watch"], row["held"]) for row in debugged.watch() if row["held"]]


def test_gate_turns_on_and_off_mid_run(start_debugged, make_step, capfd):
    debugged = start_debugged(debug_watches="sec*")
    step = make_step(debugged)
    step()
    states = {row["watch"]: row["state"] for row in debugged.watch()}
    assert states["first:0:DebugIdentity"] == "DISABLED"
    assert states["second:0:DebugIdentity"] == "READ_ONLY"
    for state in ("READ_ONLY", "disabled"):
        debugged.watch("first", "--job", "unnamed", "--set", state)
        step()
        step()
    debugged.rows("FROM debug_tensors WHERE step = 4")
    assert debugged.tuples(SEEN) == [("first", [1, 2]), ("second", [0, 1, 2, 3, 4])]
    assert "Attempt to disable" not in capfd.readouterr().err
    assert "no gated watch" in debugged.watch("first", "--job=x", "--set=READ_ONLY", status=1)
    assert "needs a pattern" in debugged.watch("--set=READ_WRITE", status=2)


def test_breakpoints_hold_in_turn_and_are_released(debugged, make_step):
    step = make_step(debugged)
    step()
    debugged.watch("[fs]*", "--job", "unnamed", "--set", "READ_WRITE")
    with ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(step)
            shown = {}
            for _ in range(2):
                [(key, tensor)] = wait_until(lambda: held(debugged))
                shown[key] = (tensor["step"], tensor["shape"], tensor["numbers"])
                assert not running.done()
                debugged.watch("--release", "--override", "[7, 8]")
            assert running.result(30) == [1, 4]
        finally:
            debugged.watch("*", "--job", "unnamed", "--set", "DISABLED")
    assert shown == {
        "first:0:DebugIdentity": (1, [2], [-1, -2]),
        "second:0:DebugIdentity": (1, [2], [1, 4]),
    }
    assert step() == [1, 4]
    assert "nothing" in debugged.watch("--release", status=1)


def test_forgotten_breakpoint_times_out_and_turns_itself_off(debugged, make_step):
    step = make_step(debugged)
    step()
    debugged.watch("first", "--job", "unnamed", "--set", "READ_WRITE", "--hold-seconds", "0.2")
    assert step() == [1, 4]
    assert [row["state"] for row in debugged.watch("first")] == ["READ_ONLY"]
    assert step() == [1, 4]


def test_breakpoint_does_not_hang_another_run_that_shares_its_gate(debugged, make_step):
    mine, other = make_step(debugged), make_step(debugged, fetch="first:0")
    mine()
    [row] = debugged.watch("first")
    other()
    where = ["--job=unnamed", f"--run={row['run']}"]
    debugged.watch("first", *where, "--set=READ_WRITE", "--hold-seconds=0.1")
    assert [mine(), other(), mine(), other()] == [[1, 4], [-1, -2]] * 2


def test_gates_on_a_url_with_a_path_stay_shut_and_the_user_is_told(start_debugged, make_step):
    debugged = start_debugged(debug_watches="*")
    make_step(debugged, "/job/run")()
    assert "with a path" in debugged.rows("FROM drops")[0]["reason"]
    assert debugged.rows("FROM debug_tensors", 0) == []
    assert "with a path" in debugged.watch("first", "--job=job", "--set=READ_ONLY", status=1)


def test_sigterm_releases_a_held_job_and_a_new_listener_frees_it_of_the_breakpoint(
    debugged, start_debugged, make_step
):
    step = make_step(debugged)
    step()
    debugged.watch("first", "--job", "unnamed", "--set", "READ_WRITE")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(step)
        wait_until(lambda: held(debugged))
        assert debugged.gateway.stop() == 0
        assert running.result(30) == [1, 4]
    assert debugged.tuples(SEEN) == [("first", [1])]

    # The job's gate is still READ_WRITE, and it will not send its graph again.
    debugged.site.start("gateway", env={"STEPWATCH_GRPC": debugged.address})
    assert [step(), step()] == [[1, 4]] * 2
    assert [row["state"] for row in debugged.watch("first")] == ["READ_ONLY"]


def test_override_is_carried_in_the_one_reply_to_a_held_value(debugged):
    watch = {"name": "__dbg_a:0_0_DebugIdentity", "op": "DebugIdentity"}
    graph = GraphDef(node=[{**watch, "attr": {"gated_grpc": {"b": True}}}]).SerializeToString()
    chunks = [b"1,cpu,2|0|2|" + graph[:9], b"1,cpu,2|1|2|" + graph[9:]]
    first = [Event(graph_def=chunk).SerializeToString() for chunk in chunks] + [core_event("")]
    assert len(debugged.send([*first, value_event("b", [1])])) == 2

    debugged.watch("a", "--job", "unnamed", "--set", "READ_WRITE")
    second = [core_event("", step=1), value_event("a", [1], 0, 2), value_event("a", [2], 1, 2)]
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(debugged.send, second)
        wait_until(lambda: held(debugged))
        assert "2 elements, not 3" in debugged.watch("--release", "--override=[1,2,3]", status=1)
        debugged.watch("--release", "--override", "0.5")
        _, reply = sending.result(30)
    assert np.frombuffer(reply.tensor.tensor_content, np.float32).tolist() == [0.5, 0.5]
