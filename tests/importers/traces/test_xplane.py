import time
from collections import Counter

import pytest

from stepwatch.errors import BadInputError
from stepwatch.importers.traces.xplane import read_xplane
from stepwatch.wire.v1.payload_pb2 import LANE_COPY, LANE_HOST, LANE_KERNEL
from stepwatch.wire.v1.xplane_pb2 import XPlane, XSpace
from tests.support.programs import DATA

EPOCH_NANOS = 1_700_000_000 * 10**9


def plane(name, lines, timestamp_ns=0):
    """An event is a name, a start and a duration in nanoseconds, and perhaps a dict of stats."""
    message = XPlane(name=name)

    def key(table, text):
        table[number := len(table) + 1].name = text
        return number

    for line_id, (line_name, events) in enumerate(lines.items()):
        line = message.lines.add(id=line_id, name=line_name, timestamp_ns=timestamp_ns)
        for text, start, duration, *stats in events:
            event = line.events.add(offset_ps=start * 1000, duration_ps=duration * 1000)
            event.metadata_id = key(message.event_metadata, text)
            for stat_name, value in dict(*stats).items():
                stat = event.stats.add(metadata_id=key(message.stat_metadata, stat_name))
                if isinstance(value, str):
                    stat.ref_value = key(message.stat_metadata, value)
                else:
                    stat.int64_value = value
    return message


def space(*planes):
    return XSpace(planes=planes).SerializeToString()


def rows(step):
    return [(op.device, op.lane, op.node, op.op_type, op.duration_nanos) for op in step.ops]


def assert_is_part_of(ours, theirs):
    assert ours.name == theirs.name
    for field in ours.fields:
        other = theirs.fields_by_number[field.number]
        for trait in ("name", "type", "is_repeated"):
            assert getattr(field, trait) == getattr(other, trait)
        if field.message_type:
            assert_is_part_of(field.message_type, other.message_type)


def test_schema_matches_tensorflows(tf1):
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    assert_is_part_of(XSpace.DESCRIPTOR, xplane_pb2.XSpace.DESCRIPTOR)


def test_real_steps_hold_each_eager_and_graph_op_once(tf1, tmp_path):
    import tensorflow as tf

    x = tf.ones((4, 4))
    function = tf.function(lambda x: tf.math.sin(x, name="wave"))
    function(x)
    before = time.time_ns()
    with tf.profiler.experimental.Profile(str(tmp_path)):
        for number in (0, 1):
            with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
                function(tf.matmul(x, x))
    [path] = tmp_path.rglob("*.xplane.pb")
    steps = list(read_xplane(path.read_bytes()))
    assert [step.number for step in steps] == [0, 1]
    for step in steps:
        ops = Counter((op.node, op.op_type) for op in step.ops if not op.op_type.startswith("_"))
        assert ops == {("MatMul", "MatMul"): 1, ("wave", "Sin"): 1}
        assert not any("inference" in op.node for op in step.ops)
        assert before < step.started_at_micros * 1000 < time.time_ns()


def test_only_ops_are_kept_with_their_own_time():
    events = [
        ("ExecutorState::Process", 0, 500),
        ("loop:While", 10, 100),
        ("loop/add:AddV2", 20, 30),
        ("Iterator::Root", 200, 5),
        ("end: fusion", 210, 5),
        ("$train.py:12 step", 220, 5),
    ]
    [step] = read_xplane(space(plane("/host:CPU", {"main": events}, EPOCH_NANOS)))
    assert rows(step) == [
        ("CPU:0", LANE_HOST, "loop", "While", 70),
        ("CPU:0", LANE_HOST, "loop/add", "AddV2", 30),
    ]
    assert (step.number, step.duration_nanos, step.memory) == (None, 100, [])
    assert step.ops[1].start_nanos == EPOCH_NANOS + 20


def test_eager_op_is_timed_by_its_innermost_record():
    events = [
        ("EagerLocalExecute: Relu", 0, 90),
        ("EagerKernelExecute", 80, 7),
        ("EagerLocalExecute: MatMul", 100, 90),
        ("EagerKernelExecute", 110, 50),
        ("MatMul:MatMul", 120, 30),
        ("EagerExecute", 200, 90, {"is_func": 1}),
        ("EagerLocalExecute: my_function", 201, 80),
        ("EagerLocalExecute: Cast", 300, 4),
    ]
    [step] = read_xplane(space(plane("/host:CPU", {"python": events})))
    assert [row[3:] for row in rows(step)] == [("Relu", 7), ("MatMul", 30), ("Cast", 4)]
    assert step.started_at_micros is None


def test_gpu_work_is_counted_once_in_the_step_that_launched_it():
    host = [
        ("train", 0, 100, {"step_num": 1}),
        ("train", 100, 100, {"step_num": "2"}),
        ("dense:MatMul", 10, 20),
        ("cuLaunchKernel", 15, 2, {"correlation_id": 9}),
    ]
    gpu = {
        "Stream #7(Compute)": [
            ("gemm", 150, 40, {"correlation_id": 9}),
            ("relu_kernel", 190, 5, {"tf_op": "dense/Relu:Relu"}),
        ],
        "Stream #8(MemcpyH2D)": [("MemcpyH2D", 120, 6)],
        "TensorFlow Ops": [("dense:MatMul", 150, 40)],
        "Steps": [("1", 150, 45, {"step_num": 1})],
    }
    content = space(plane("/device:GPU:1", gpu), plane("/host:CPU", {"python": host}))
    first, second = read_xplane(content)
    assert (first.number, second.number) == (1, 2)
    assert rows(first) == [
        ("CPU:0", LANE_HOST, "dense", "MatMul", 20),
        ("GPU:1", LANE_KERNEL, "gemm", "MatMul", 40),
    ]
    assert rows(second) == [
        ("GPU:1", LANE_KERNEL, "relu_kernel", "Relu", 5),
        ("GPU:1", LANE_COPY, "MemcpyH2D", "MemcpyH2D", 6),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (space(plane("/host:CPU", {"main": [("a:Add", 0, 1)]}))[:-3], "cut short"),
        ((DATA / "mlp_bfc-infer-step1.pb").read_bytes(), "not an XPlane"),
        (space(plane("/host:CPU", {})), "no TensorFlow ops"),
        (space(plane("/host:CPU", {"main": [("a:Add", 5, 1)]}, 2**63 - 1)), "out of range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(content, cause):
    with pytest.raises(BadInputError, match=cause):
        list(read_xplane(content))
