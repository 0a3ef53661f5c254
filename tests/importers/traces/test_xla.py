import re
from collections import Counter

from stepwatch.importers.files import read_file
from stepwatch.importers.traces.placement import Labels
from stepwatch.importers.traces.xplane import read_xplane
from stepwatch.wire.v1.payload_pb2 import LANE_HOST, LANE_KERNEL
from tests.importers.traces.test_xplane import plane, rows, space

STEPS = [("train", 0, 100, {"step_num": 1}), ("train", 100, 100, {"step_num": 2})]
LAUNCH = "CommonPjRtLoadedExecutable::ExecuteHelperOnSingleDevice"


def hlo(name, start, duration, run_id=7):
    return name, start, duration, {"hlo_op": name, "run_id": run_id}


def nodes(*planes):
    return [[op.node for op in step.ops] for step in read_xplane(space(*planes))]


def test_real_compiled_loop_gives_each_step_its_own_ops_once(tf1, tmp_path):
    import tensorflow as tf

    @tf.function(jit_compile=True)
    def compiled(x, turns):
        return tf.while_loop(lambda i, _: i < turns, lambda i, x: (i + 1, tf.tanh(x)), (0, x))

    outer, x = tf.function(lambda x, turns: compiled(x, turns)), tf.ones((64, 64))
    outer(x, tf.constant(1))
    with tf.profiler.experimental.Profile(str(tmp_path)):
        for turns in (2, 3, 5):
            with tf.profiler.experimental.Trace("train", step_num=turns, _r=1):
                outer(x, tf.constant(turns))
    [path] = tmp_path.rglob("*.xplane.pb")
    steps = list(read_xplane(path.read_bytes()))
    assert [step.number for step in steps] == [2, 3, 5]
    for step in steps:
        types = Counter(op.op_type for op in step.ops)
        assert sum(count for name, count in types.items() if "tanh" in name) == step.number
        assert types["while"] == 1
        assert not any(re.search("Xla|PartitionedCall|inference", name) for name in types)
        assert sum(op.duration_nanos for op in step.ops) <= step.duration_nanos


def test_loop_leaves_out_its_body_and_a_wrapper_its_program():
    caller = [("cluster:_XlaRun", 0, 100), ("other:_XlaRun", 200, 9)]
    pool = [hlo("while.3", 10, 80), hlo("dot.1.clone", 20, 50), ("end: dot.1.clone", 70, 1)]
    [step] = read_xplane(space(plane("/host:CPU", {"main": caller, "pool": pool})))
    assert rows(step) == [
        ("CPU:0", LANE_HOST, "while.3", "while", 30),
        ("CPU:0", LANE_HOST, "dot.1.clone", "dot", 50),
        ("CPU:0", LANE_HOST, "other", "_XlaRun", 9),
    ]


def test_program_that_runs_late_belongs_to_the_step_that_launched_it():
    main = [*STEPS, (LAUNCH, 10, 5), (LAUNCH, 110, 5)]
    pool = [hlo("a", 150, 10, run_id=-9), hlo("b", 300, 10, run_id=-8)]
    assert nodes(plane("/host:CPU", {"main": main, "pool": pool})) == [["a"], ["b"]]


def test_program_whose_launch_is_unknown_stays_whole_in_the_step_where_it_began():
    pool = [hlo("a", 90, 20), hlo("b", 120, 10), hlo("c", 150, 10, run_id=8)]
    assert nodes(plane("/host:CPU", {"main": STEPS, "pool": pool})) == [["a", "b"], ["c"]]


def test_gpu_kernel_has_the_type_of_its_instruction():
    gpu = {
        "Stream #7(Compute)": [("gemm", 5, 40, {"hlo_op": "custom-call.2"})],
        "XLA Modules": [("jit_step(1)", 5, 40)],
        "XLA Ops": [hlo("custom-call.2", 5, 40)],
    }
    [step] = read_xplane(space(plane("/device:GPU:0", gpu)))
    assert rows(step) == [("GPU:0", LANE_KERNEL, "gemm", "custom-call", 40)]


def test_tpu_ops_count_once_in_the_step_that_launched_them():
    host = [*STEPS, ("DoEnqueueProgram", 10, 5, {"run_id": 4})]
    tpu = {
        "Steps": [("0", 150, 90)],
        "XLA Modules": [("jit_step(1)", 150, 90, {"run_id": 4})],
        "XLA Ops": [("%while.1 = (f32[8]) while(%a)", 150, 90), ("fusion.2", 160, 70)],
    }
    first, second = read_xplane(space(plane("/device:TPU:1", tpu), plane("/host:CPU", {"": host})))
    assert rows(first) == [
        ("TPU:1", LANE_KERNEL, "while.1", "while", 20),
        ("TPU:1", LANE_KERNEL, "fusion.2", "fusion", 70),
    ]
    assert rows(second) == []


def test_steps_without_ops_are_noted(tmp_path):
    path, notes = tmp_path / "host.xplane.pb", []
    path.write_bytes(space(plane("/host:CPU", {"main": STEPS})))
    assert len(list(read_file(path, Labels("job"), notes.append))) == 2
    assert notes == ["2 of its 2 step(s) have no ops: the profiler recorded none in them"]
