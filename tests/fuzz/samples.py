"""A small good input of every format, for the fuzzer to start from."""

import struct

from crc32c import crc32c

from stepwatch.wire.v1.event_file_pb2 import LoggedEvent
from stepwatch.wire.v1.payload_pb2 import Payload, Trace
from stepwatch.wire.v1.step_stats_pb2 import RunMetadata
from stepwatch.wire.v1.xplane_pb2 import XSpace
from tests.importers.traces.test_kineto import marker, memory, span
from tests.importers.traces.test_timeline import gpu_timeline
from tests.importers.traces.test_xplane import EPOCH_NANOS, plane
from tests.support.history import make_debug
from tests.support.pipeline import START_MICROS, make_step
from tests.support.programs import DATA

METADATA = RunMetadata.FromString((DATA / "mlp_bfc-infer-step1.pb").read_bytes())
METADATA_TEXT = (DATA / "gpu-quirks.pbtxt").read_bytes()
TABLE = b"step,started_at,peak_bytes,duration_ms,phase\n" + b"".join(
    b"%d,2026-01-02 03:04:%02d,1%03d,1.5,train\n" % (n, n, n) for n in range(5)
)
XSPACE = XSpace(
    planes=[
        plane("/host:CPU", {"tf_Compute/1": [("a:MatMul", 5, 9, {"step_num": 3})]}, EPOCH_NANOS),
        plane("/device:GPU:0", {"Stream #7": [("k", 6, 4, {"tf_op": "a:MatMul"})]}, EPOCH_NANOS),
    ]
)
KINETO_EVENTS = [
    marker(3, START_MICROS, 100),
    span("cpu_op", "aten::mm", START_MICROS + 1, 50, **{"External id": 1}),
    span("kernel", "gemm", START_MICROS + 9, 20, device=0, stream=7, **{"External id": 1}),
    memory(START_MICROS + 2, 512, 1024),
]
DOCUMENTS = [
    {"traceEvents": KINETO_EVENTS, "distributedInfo": {"rank": 1}, "baseTimeNanoseconds": 0},
    {"traceEvents": gpu_timeline()},
    [{"step": n, "peak_bytes": 9, "started_at": 1.8e9 + n, "worker": "a"} for n in range(3)],
    [{"operation": "a", "start_time": 1.8e12, "duration_ms": 2, "memory_after": 5}] * 2,
    {"devStats": [{"device": "/cpu:0", "nodeStats": [{"nodeName": "a", "allStartMicros": "1"}]}]},
]


def make_event_file(metadata, number):
    def checksum(data):
        crc = crc32c(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    tagged = {"tag": f"step{number}", "run_metadata": metadata}
    event = LoggedEvent(tagged_run_metadata=tagged).SerializeToString()
    length = struct.pack("<Q", len(event))
    return length + checksum(length) + event + checksum(event)


def make_payload(number):
    step = make_step(number, number, peak_bytes=1 << 30, duration_nanos=10**8)
    at = step.started_at_micros
    operation = {"id": number + 1, "name": "a", "started_at_micros": at, "ended_at_micros": at}
    op = {"device": "GPU:0", "node": "a", "start_nanos": at * 1000, "duration_nanos": 5}
    return Payload(
        heartbeat={"at_micros": at, "status": "STATUS_RUNNING", "tags": {"a": "b"}},
        steps=[step],
        samples=[make_step(number, number + 0.5, peak_bytes=5)],
        traces=[Trace(step=step, step_stats=METADATA.step_stats, ops=[op])],
        operations=[operation],
        drops=[{"at_micros": at, "reason": "full", "count": 1}],
        debug=make_debug([step]),
    )
