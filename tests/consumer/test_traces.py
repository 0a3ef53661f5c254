"""What is derived from a trace: its length, its peaks, and its work counted once."""

import pytest

from stepwatch.importers.traces.step_stats import parse_step_stats
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.pipeline import START_MICROS, seal_trace
from tests.support.programs import DATA

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
GPU = "/job:localhost/replica:0/task:0/device:GPU:0"
OPS = "SELECT device, lane, node, op_type, duration_ns // 1000 FROM ops ORDER BY lane, start_ns"
PEAKS = "SELECT allocator, peak_bytes, method FROM step_memory ORDER BY ALL"


def recorded(name):
    return parse_step_stats((DATA / name).read_bytes())


def node(name, start=0, micros=1, label="", **fields):
    times = {"all_start_micros": START_MICROS + start, "all_end_rel_micros": micros}
    return {"node_name": name, "timeline_label": label, **times, **fields}


def trace(devices):
    return StepStats(dev_stats=[{"device": d, "node_stats": n} for d, n in devices.items()])


def test_peaks_are_the_allocators_own_even_in_one_batch(pipeline):
    answers = {
        "mlp_bfc-train-step1.pb": (86, 3_008_000),
        "mlp_bfc-infer-step1.pb": (19, 2_547_456),
        "cnn_bfc-train-step1.pb": (97, 69_964_544),
        "cnn_bfc-infer-step1.pb": (23, 2_071_808),
    }
    pipeline.send(*(seal_trace(pipeline.sealer, recorded(name)) for name in answers))
    assert pipeline.tuples(
        """SELECT count(*), any_value(peak_bytes) FROM node_stats JOIN step_memory USING (step_id)
           WHERE allocator = 'bfc_cpu_allocator_for_gpu' AND method = 'allocator'
           GROUP BY step_id ORDER BY step_id"""
    ) == list(answers.values())


def test_allocator_that_reports_no_use_gets_a_lower_bound(pipeline):
    stats = recorded("mlp_noonednn-train-step1.pb")
    records = [
        (record.alloc_micros, record.alloc_bytes)
        for row in stats.dev_stats[0].node_stats
        for memory in row.memory
        for record in memory.allocation_records
    ]
    level = highest = 0
    for _, size in sorted(records):
        level += size
        highest = max(highest, level)
    pipeline.send(*(seal_trace(pipeline.sealer, stats) for _ in range(2)))
    assert pipeline.tuples(PEAKS) == [("cpu", highest, "lower_bound")] * 2


def test_gpu_step(pipeline):
    pipeline.send_trace(recorded("gpu-quirks.pbtxt"))
    assert pipeline.value("SELECT count(*) FROM node_stats") == 12
    assert pipeline.value("SELECT duration_ms FROM steps") == 0.7
    assert pipeline.tuples(PEAKS) == [
        ("GPU_0_bfc", 5_300_000_000, "allocator"),
        ("cpu", None, None),
    ]
    assert pipeline.tuples(OPS) == [
        ("GPU:0", "copy", "net/relu", "MEMCPYDtoH", 30),
        ("GPU:0", "host", "net/conv", "Conv2D", 20),
        ("GPU:0", "host", "net/relu", "Relu", 5),
        ("GPU:0", "kernel", "net/conv", "Conv2D", 400),
        ("GPU:0", "kernel", "net/conv", "Conv2D", 100),
        ("GPU:0", "kernel", "net/relu", "Relu", 50),
    ]


@pytest.mark.parametrize(
    "streams",
    [
        ["/gpu:0/stream:all"],
        ["/gpu:0/stream:3"],
        ["/device:GPU:0/stream:all", "/gpu:0/stream:3"],
        [f"{GPU}/stream:all", f"{GPU}/stream:3"],
        ["/gpu:0 (Quadro P5000)/context#0/stream#1:Kernel"],
    ],
)
def test_kernels_count_once_however_they_are_listed(pipeline, streams):
    alike = [node("conv", 5, 9)] * 2
    devices = {GPU: [node("conv", label="conv = Conv2D(x)")], **dict.fromkeys(streams, alike)}
    pipeline.send_trace(trace(devices))
    assert pipeline.tuples(OPS)[1:] == [("GPU:0", "kernel", "conv", "Conv2D", 9)] * 2


def test_two_gpus_with_the_same_kernel_both_count(pipeline):
    pipeline.send_trace(trace({f"/gpu:{n}/stream:all": [node("a:Add")] for n in (0, 1)}))
    assert sorted(row[0] for row in pipeline.tuples(OPS)) == ["GPU:0", "GPU:1"]


def test_copy_is_known_by_its_name_or_by_its_twin(pipeline):
    named = node("MEMCPYHtoD", 0, 2, "conv:Conv2D num_bytes: 112")
    plain = node("w:Assign", 9, 3)
    pipeline.send_trace(trace({"/gpu:0/memcpy": [plain], "/gpu:0/stream:7": [named, plain]}))
    assert pipeline.tuples(OPS) == [
        ("GPU:0", "copy", "conv", "Conv2D", 2),
        ("GPU:0", "copy", "w", "Assign", 3),
    ]


@pytest.mark.parametrize("with_executor", [True, False])
def test_cpu_op_repeated_by_the_host_tracer_counts_once(pipeline, with_executor):
    devices = {"/host:CPU": [node("mul:Mul", micros=4)]}
    if with_executor:
        devices[CPU] = [
            node("_SOURCE", label="_SOURCE = NoOp()"),
            node("_arg_x_0_0", label="_arg_x_0_0 = _Arg()"),
            node("mul", micros=4, label="[cpu 1MB 1MB] [mklcpu 2MB 2MB] mul = Mul(a, b)"),
        ]
    pipeline.send_trace(trace(devices))
    assert pipeline.tuples(OPS) == [("CPU:0", "host", "mul", "Mul", 4)]


def test_allocators_are_grouped_by_task_and_not_by_device(pipeline):
    def using(size):
        return [node("a", memory=[{"allocator_name": "pinned", "allocator_bytes_in_use": size}])]

    worker, ps = "/job:worker/replica:0/task:1", "/job:ps/replica:0/task:0"
    devices = {f"{worker}/cpu:0": using(5), f"{worker}/gpu:0": using(7), f"{ps}/cpu:0": using(90)}
    pipeline.send_trace(trace(devices))
    assert pipeline.tuples(PEAKS) == [
        (f"pinned@{ps}", 90, "allocator"),
        (f"pinned@{worker}", 7, "allocator"),
    ]
    assert {row[0] for row in pipeline.tuples(OPS)} == {
        f"{worker}/CPU:0",
        f"{worker}/GPU:0",
        f"{ps}/CPU:0",
    }


def test_length_prefers_nanoseconds_and_ignores_unset_starts(pipeline):
    precise = node("b", all_start_nanos=START_MICROS * 1000 + 2_500, all_end_rel_nanos=250)
    pipeline.send_trace(trace({CPU: [node("a"), precise, {"node_name": "unset"}]}))
    assert pipeline.value("SELECT duration_ms FROM steps") == 0.00275
    assert pipeline.value("SELECT duration_ns FROM ops WHERE node = 'b'") == 250


def test_trace_without_times_has_an_unknown_length(pipeline):
    pipeline.send_trace(trace({CPU: [{"node_name": "a"}]}))
    assert pipeline.value("SELECT duration_ms FROM steps") is None
