import io
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.errors import BadInputError
from stepwatch.importers.traces.kineto import read_kineto
from stepwatch.wire.v1.payload_pb2 import LANE_COPY, LANE_HOST, LANE_KERNEL, Memory, Op, Trace


def span(cat, name, ts, dur, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "tid": tid, "ts": ts, "dur": dur, "args": args}


def marker(number, ts, dur, cat="user_annotation"):
    return span(cat, f"ProfilerStep#{number}", ts, dur)


def memory(ts, change, total=None, kind=1):
    args = {"Device Type": kind, "Device Id": 2, "Bytes": change, "Total Allocated": total}
    return {"ph": "i", "name": "[memory]", "ts": ts, "args": args}


def read(*events, **header):
    return list(read_kineto(io.BytesIO(json.dumps({"traceEvents": events, **header}).encode())))


def micros(step):
    return {op.node: op.duration_nanos / 1000 for op in step.ops}


def test_nested_ops_count_their_own_time_on_their_own_thread():
    [step] = read(
        span("cpu_op", "addmm", 0, 60),
        span("cpu_op", "linear", 0, 100, tid="1"),
        span("cpu_op", "copy", 10, 5),
        span("cpu_op", "backward", 20, 100, tid=2),
        span("python_function", "forward", 0, 500),
        span("user_annotation", "my block", 0, 500),
    )
    assert micros(step) == {"linear": 40, "addmm": 55, "copy": 5, "backward": 100}
    assert (step.number, step.started_at_micros, step.duration_nanos) == (None, None, 120_000)
    assert not any(op.HasField("start_nanos") for op in step.ops)


@given(st.lists(st.tuples(st.integers(-20, 20), st.integers(0, 20)), min_size=1))
def test_self_times_add_up_to_the_time_covered_however_ops_overlap(times):
    [step] = read(*(span("cpu_op", "op", *time) for time in times))
    covered = {tick for start, length in times for tick in range(start, start + length)}
    assert sum(op.duration_nanos for op in step.ops) == 1000 * len(covered)
    assert len(step.ops) == len(times)


@pytest.mark.parametrize(
    "categories",
    ["cpu_op cuda_runtime kernel gpu_memcpy gpu_memset", "Operator Runtime Kernel Memcpy Memset"],
)
def test_device_work_goes_to_the_step_and_op_that_launched_it(categories):
    op, launch, kernel, copy, fill = categories.split()
    first, second = read(
        span(kernel, "gemm", 150, 30, device=1, correlation=7),
        span(kernel, "same graph", 180, 1, device=1, correlation=7),
        span(kernel, "early", -50, 2, device=1),
        span(copy, "HtoD", 120, 3, device=0, correlation=8),
        span(fill, "Memset", 900, 4, device=0),
        marker(5, 0, 100, cat=op),
        marker(6, 100, 100, cat=op),
        span(op, "linear", 5, 50),
        span(op, "mm", 10, 20),
        span(op, "empty", 11, 2),
        span(launch, "cudaGraphLaunch", 15, 5, correlation=7),
    )
    assert [(op.device, op.lane, op.node, op.op_type) for op in first.ops] == [
        ("CPU:0", LANE_HOST, "linear", "linear"),
        ("CPU:0", LANE_HOST, "mm", "mm"),
        ("CPU:0", LANE_HOST, "empty", "empty"),
        ("GPU:1", LANE_KERNEL, "gemm", "mm"),
        ("GPU:1", LANE_KERNEL, "same graph", "mm"),
        ("GPU:1", LANE_KERNEL, "early", "early"),
    ]
    assert micros(second) == {"HtoD": 3, "Memset": 4}
    assert {(op.device, op.lane) for op in second.ops} == {("GPU:0", LANE_COPY)}


def test_gpus_copy_of_a_marker_counts_only_without_the_hosts():
    gpu = "gpu_user_annotation"
    steps = read(marker(1, 110, 5, gpu), marker(1, 0, 100), marker(2, 200, 7, gpu))
    assert [(step.number, step.duration_nanos) for step in steps] == [(1, 100_000), (2, 7000)]


def test_base_time_and_rank_may_follow_the_events():
    base = 1_700_000_000 * 10**9
    [step] = read(
        marker(1, 10, 5),
        span("cpu_op", "add", 11.001, 0.25, huge=2**64),
        baseTimeNanoseconds=base,
        distributedInfo={"rank": 3},
    )
    assert (step.started_at_micros, step.rank) == (base // 1000 + 10, 3)
    names = {"device": "CPU:0", "lane": LANE_HOST, "node": "add", "op_type": "add"}
    expected = Op(**names, start_nanos=base + 11_001, duration_nanos=250, thread=1)
    assert Trace(ops=step.ops) == Trace(ops=[expected])
    assert step.ops[-1:] == [expected]


def test_peak_is_the_allocators_level_in_each_step():
    first, second = read(
        marker(1, 0, 100),
        marker(2, 100, 100),
        memory(30, -20, 2**33 + 30),
        memory(10, 50, 2**33 + 50),
        memory(110, -30, 2**33),
    )
    known = {"allocator": "cuda:2", "method": "allocator"}
    assert first.memory == [Memory(**known, peak_bytes=2**33 + 50, held_bytes=2**33 + 30)]
    assert second.memory == [Memory(**known, peak_bytes=2**33 + 30, held_bytes=2**33)]


def test_host_level_is_marked_as_counted_since_profiling_began():
    [step] = read(marker(1, 0, 9), memory(1, 40, 40, kind=0))
    assert [(m.allocator, m.peak_bytes, m.method) for m in step.memory] == [
        ("cpu", 40, "since_profiling")
    ]


def test_ops_from_before_kineto_have_no_category():
    [step] = read({"name": "mm", "ph": "X", "ts": 1.5, "dur": 3, "tid": 1, "pid": "CPU functions"})
    assert micros(step) == {"mm": 3}


def test_whole_numbers_may_have_a_point():
    [step] = read(marker(1, 0, 9), memory(1, 4.0, 40.0, kind=1.0), distributedInfo={"rank": 2.0})
    assert (step.rank, step.memory[0].peak_bytes) == (2, 40)


def test_summed_bytes_are_a_lower_bound():
    changes = [(3, 40), (1, 70), (2, -60), (0, 5)]
    [step] = read(marker(1, 0, 9), *(memory(*change, kind=0) for change in changes))
    assert step.memory == [Memory(allocator="cpu", peak_bytes=75, method="lower_bound")]


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (span("Op", "MatMul", 0, 1), "no PyTorch ops"),
        (span("kernel", "gemm", None, 1), "ts of the event 'gemm'"),
        (span("cpu_op", "add", 0, float("nan")), "dur of the event 'add'"),
        (span("cpu_op", "add", 8 * 10**15, 1), "out of range"),
        (memory(0, 2**70), "no usable Bytes"),
    ],
)
def test_bad_input_names_its_cause(event, cause):
    with pytest.raises(BadInputError, match=cause):
        read(event)


@pytest.mark.parametrize(
    "odd", [None, True, -1, 2**63 - 1, -(2**63), 2**64, 1e300, "\ud800", [], {"rank": []}]
)
def test_odd_value_in_any_field_is_read_or_refused(odd):
    events = [
        marker(1, 0, 9),
        span("cpu_op", "mm", 0, 9),
        span("cuda_runtime", "launch", 1, 1, correlation=1),
        span("kernel", "gemm", 2, 2, correlation=1, device=0),
        memory(1, 1, 1),
    ]
    for fields in [*events, *(event["args"] for event in events)]:
        for key, value in list(fields.items()):
            fields[key] = odd
            with suppress(BadInputError):
                Trace(ops=read(*events)[0].ops)
            fields[key] = value
    Trace(ops=read(*events, baseTimeNanoseconds=odd, distributedInfo=odd)[0].ops)
