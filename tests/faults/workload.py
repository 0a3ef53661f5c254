"""What one worker sends, with the rows that each envelope must become."""

import itertools
import time
from dataclasses import dataclass

from stepwatch.wire import envelope as wire
from stepwatch.wire.v1 import envelope_pb2 as pb
from stepwatch.wire.v1.payload_pb2 import Memory, Payload, Step

# The old run is past both archive ages, so its rows keep moving to Parquet and coming back.
AGE_DAYS = {"recent": 0, "old": 20}
SPAN_MICROS = 7 * 60_000_000
DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"
PARTS_EVERY = 20


@dataclass(frozen=True)
class Parcel:
    job: str
    body: bytes
    rows: dict
    in_parts: bool

    @property
    def is_bad(self):
        return not self.rows


class Workload:
    def __init__(self, worker, noise):
        self._worker, self._noise = worker, noise
        self._sealer = wire.Sealer()
        self._numbers, self._rounds = itertools.count(1), itertools.count()
        self._now_micros = time.time_ns() // 1000

    def next_round(self, job):
        """Something for every topic, and an envelope that the consumer must refuse."""
        count = next(self._rounds)
        origin = wire.Origin(job, "old" if count % 3 == 1 else "recent", self._worker)
        steps = [self._make_step(origin.run, traced=n == 0) for n in range(20)]
        keys = [(origin.run, origin.worker, s.started_at_micros, s.number) for s in steps]
        padding = wire.PART_BYTES if count % PARTS_EVERY == 1 else 1
        contents = [
            summarize(steps, keys),
            self._trace(steps[0], keys[0], padding),
            self._operations(keys[:5]),
            self._tensors(keys[:5]),
            (pb.TOPIC_STEPS, Payload(steps=[Step(id=0, number=count)]), {}),
        ]
        self._noise.shuffle(contents)
        return [seal(self._sealer, origin, *content) for content in contents]

    def _make_step(self, run, traced):
        draw = self._noise.randrange
        peak = draw(1 << 20, 1 << 30)
        return Step(
            id=draw(1, 1 << 62),
            number=next(self._numbers),
            started_at_micros=self._now_micros - AGE_DAYS[run] * 86_400_000_000 - draw(SPAN_MICROS),
            duration_nanos=draw(1, 5000) * 1_000_000,
            memory=[
                Memory(allocator="host", peak_bytes=peak, held_bytes=draw(peak), method="test")
            ],
            traced=traced,
        )

    def _trace(self, step, key, padding):
        payload, rows = Payload(), {"node_stats": [], "ops": []}
        device = payload.traces.add(step=step).step_stats.dev_stats.add(device=DEVICE)
        for index, op_type in enumerate(["MatMul", "Relu", "MatMul"]):
            name, millis = f"node{index}", self._noise.randrange(1, 100)
            label = f"{name} = {op_type}({'x' * (padding if index == 0 else 1)})"
            device.node_stats.add(
                node_name=name,
                timeline_label=label,
                all_start_micros=step.started_at_micros + index * 100_000,
                all_end_rel_micros=millis * 1000,
            )
            rows["node_stats"].append((*key, name, len(label)))
            rows["ops"].append((*key, op_type, millis))
        return pb.TOPIC_STEP_STATS, payload, rows

    def _operations(self, keys):
        payload, rows = Payload(), []
        for key in keys:
            name, millis = self._noise.choice(["load", "forward"]), self._noise.randrange(1, 100)
            payload.operations.add(
                id=self._noise.randrange(1, 1 << 62),
                name=name,
                step=key[3],
                started_at_micros=key[2],
                ended_at_micros=key[2] + millis * 1000,
                duration_ms=millis,
            )
            rows.append((*key, name, millis))
        return pb.TOPIC_OPERATIONS, payload, {"operations": rows}

    def _tensors(self, keys):
        payload, rows = Payload(), []
        for key in keys:
            mean = self._noise.random()
            payload.debug.tensors.add(
                step=key[3],
                started_at_micros=key[2],
                watched_at_micros=key[2],
                node="loss",
                debug_op="DebugIdentity",
                mean=mean,
            )
            rows.append((*key, "loss", mean))
        return pb.TOPIC_DEBUG_EVENTS, payload, {"debug_tensors": rows}


def seal(sealer, origin, topic, payload, rows):
    envelope = sealer.seal(origin, topic, payload)
    if payload.ByteSize() > wire.PART_BYTES:
        envelope.compression, envelope.payload = pb.COMPRESSION_NONE, payload.SerializeToString()
    return Parcel(origin.job, envelope.SerializeToString(), rows, len(wire.split(envelope)) > 1)


def summarize(steps, keys):
    pairs = list(zip(keys, steps, strict=True))
    rows = {
        "steps": [(*key, s.duration_nanos / 1e6, s.traced) for key, s in pairs],
        "step_memory": [(*key, s.memory[0].peak_bytes, s.memory[0].held_bytes) for key, s in pairs],
    }
    return pb.TOPIC_STEPS, Payload(steps=steps), rows


def make_junk(topic, noise):
    """Messages that no consumer can use. None is Kafka's tombstone."""

    def sealed(**changes):
        envelope = wire.Sealer().seal(wire.Origin("junk", "junk"), topic, Payload(steps=[Step()]))
        for name, value in changes.items():
            setattr(envelope, name, value)
        return envelope.SerializeToString()

    return [
        None,
        b"",
        b'{"job": "junk"}',
        noise.randbytes(noise.randrange(1, 5000)),
        sealed()[: -noise.randrange(1, 10)],
        sealed(version=99),
        sealed(part_index=7, part_count=2),
        sealed(payload=noise.randbytes(100)),
        sealed(compression=pb.COMPRESSION_NONE, payload=b"\xff" * 20),
    ]
