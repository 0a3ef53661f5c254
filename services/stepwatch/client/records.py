"""What the job's thread hands to the sender, and the payloads that the sender makes of it."""

from dataclasses import dataclass
from typing import NamedTuple

from stepwatch.client.host_memory import Reading
from stepwatch.importers.step_stats import parse_binary
from stepwatch.wire.times import first_start_micros
from stepwatch.wire.v1.payload_pb2 import Payload, Phase, Step, Trace


@dataclass(slots=True)
class StepIdentity:
    """Shared by a step's timing and its traces, which makes them one row."""

    id: int
    number: int | None
    phase: Phase
    started_at_micros: int
    timed: bool
    traces: int = 0
    ended_at_micros: int | None = None

    def message(self) -> Step:
        return Step(
            id=self.id,
            number=self.number,
            phase=self.phase,
            started_at_micros=self.started_at_micros,
        )


class StepRecord(NamedTuple):
    identity: StepIdentity
    duration_nanos: int
    memory: list[Reading]

    def add_to(self, payload: Payload) -> None:
        identity = self.identity
        step = payload.steps.add(
            id=identity.id,
            number=identity.number,
            phase=identity.phase,
            started_at_micros=identity.started_at_micros,
            duration_nanos=self.duration_nanos,
        )
        for allocator, peak, held, limit, method in self.memory:
            step.memory.add(
                allocator=allocator,
                peak_bytes=peak,
                held_bytes=held,
                limit_bytes=limit,
                method=method,
            )


class TraceRecord(NamedTuple):
    identity: StepIdentity
    position: int
    content: bytes
    opens_step: bool

    def payload(self) -> Payload:
        """A trace that came before any timing says when its step started."""
        stats = parse_binary(self.content)
        if self.opens_step and (start := first_start_micros(stats)):
            self.identity.started_at_micros = start
        trace = Trace(step=self.identity.message(), index=self.position, step_stats=stats)
        return Payload(traces=[trace])
