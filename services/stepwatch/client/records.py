"""What the job's threads hand to the sender, and the messages that the sender makes of it."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from stepwatch.client.measure.gauge import Reading
from stepwatch.importers.traces.step_stats import parse_binary
from stepwatch.wire.times import first_start_micros
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, Diagnosis, Payload, Phase, Step, Trace

# How long a step is held back for its wait to be read from a device.
_SYNC_WAIT_MICROS = 2_000_000


class Pending(Protocol):
    """A number that a device has yet to compute. Both methods may raise, as after its failure."""

    def is_ready(self) -> bool: ...

    def read(self) -> float: ...


def is_settled(value: float | Pending | None) -> bool:
    with suppress(Exception):
        return value is None or isinstance(value, (float, int)) or value.is_ready()
    return True


def _read_if_ready(value: Pending) -> float | None:
    with suppress(Exception):
        return value.read() if value.is_ready() else None
    return None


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


def _add_memory(step: Step, readings: list[Reading]) -> None:
    for allocator, peak, held, limit, method, reserved in readings:
        step.memory.add(
            allocator=allocator,
            peak_bytes=peak,
            held_bytes=held,
            limit_bytes=limit,
            method=method,
            reserved_bytes=reserved,
        )


class StepRecord(NamedTuple):
    identity: StepIdentity
    duration_nanos: int
    memory: list[Reading]
    gap_nanos: int | None = None
    sync_wait_nanos: int | Pending | None = None

    def is_ready(self) -> bool:
        if is_settled(self.sync_wait_nanos):
            return True
        return time.time_ns() // 1000 > (self.identity.ended_at_micros or 0) + _SYNC_WAIT_MICROS

    def add_to(self, payload: Payload) -> None:
        identity, wait = self.identity, self.sync_wait_nanos
        waited = wait if wait is None or isinstance(wait, int) else _read_if_ready(wait)
        step = payload.steps.add(
            id=identity.id,
            number=identity.number,
            phase=identity.phase,
            started_at_micros=identity.started_at_micros,
            duration_nanos=self.duration_nanos,
            traced=identity.traces > 0,
            gap_nanos=self.gap_nanos,
            sync_wait_nanos=None if waited is None else max(int(waited), 0),
        )
        _add_memory(step, self.memory)


class LogRecord(NamedTuple):
    identity: StepIdentity
    values: list[tuple[str, float | Pending]]
    drop: Callable[[str], None]

    def is_ready(self) -> bool:
        return all(is_settled(value) for _, value in self.values)

    def add_to(self, payload: Payload) -> None:
        log, identity = payload.logs.add(), self.identity
        step = log.step
        step.id, step.phase = identity.id, identity.phase
        step.started_at_micros = identity.started_at_micros
        if identity.number is not None:
            step.number = identity.number
        for name, value in self.values:
            number = value if isinstance(value, float) else _read_if_ready(value)
            if number is None:
                self.drop("logged numbers that their device did not deliver")
            else:
                log.metrics.add(name=name, value=number)


class SampleRecord(NamedTuple):
    """Memory that belongs to no step."""

    id: int
    phase: Phase
    at_micros: int
    memory: list[Reading]

    def add_to(self, payload: Payload) -> None:
        sample = payload.samples.add(id=self.id, phase=self.phase, started_at_micros=self.at_micros)
        _add_memory(sample, self.memory)


class DiagnosisRecord(NamedTuple):
    diagnosis: Diagnosis

    def add_to(self, payload: Payload) -> None:
        payload.diagnoses.append(self.diagnosis)


class OperationRecord(NamedTuple):
    id: int
    name: str
    parent: str
    source: str
    phase: Phase | None
    step: int | None
    started_at_micros: int
    duration_nanos: int
    memory_before: int | None
    memory_after: int | None
    gpu_memory_used: int | None
    heap_delta: int | None
    sample: list[Reading]

    def add_to(self, payload: Payload) -> None:
        before, after, start = self.memory_before, self.memory_after, self.started_at_micros
        payload.operations.add(
            id=self.id,
            name=self.name,
            parent=self.parent,
            source=self.source,
            phase=self.phase,
            step=self.step,
            started_at_micros=start,
            ended_at_micros=start + self.duration_nanos // 1000,
            duration_ms=self.duration_nanos / 1e6,
            memory_before=before,
            memory_after=after,
            memory_delta=None if before is None or after is None else after - before,
            heap_delta=self.heap_delta,
            gpu_memory_used=self.gpu_memory_used,
        )
        if self.sample:
            SampleRecord(self.id, self.phase or PHASE_INFER, start, self.sample).add_to(payload)


class TraceRecord(NamedTuple):
    identity: StepIdentity
    position: int
    content: bytes
    read: Callable[[bytes], Trace]

    def payload(self) -> Payload:
        trace = self.read(self.content)
        trace.step.CopyFrom(self.identity.message())
        trace.index = self.position
        return Payload(traces=[trace])


def read_step_stats(content: bytes) -> Trace:
    return Trace(step_stats=parse_binary(content))


def find_start_micros(content: bytes) -> int | None:
    """For a trace that comes before any timing of its step."""
    try:
        return first_start_micros(parse_binary(content))
    except ValueError:
        return None
