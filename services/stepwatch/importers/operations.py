"""`PerformanceMetrics` records, as JSON or JSON Lines, from programs in any language."""

from __future__ import annotations

import json
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

from stepwatch.errors import BadInputError
from stepwatch.importers.json_records import keyword, plain_name, read_records
from stepwatch.wire.envelope import Origin, check_name
from stepwatch.wire.ids import derived_id
from stepwatch.wire.phase import parse_phase
from stepwatch.wire.times import LATEST_MICROS, WALL_CLOCK_MICROS
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, Operation, Payload, Phase

_RECORDS_AT_ONCE = 10_000
_SIZES = ("memory_before", "memory_after", "memory_delta", "gpu_memory_used")


def read_operations(
    text: str | Iterable[str], origin: Origin, phase: Phase | None
) -> list[Payload]:
    """All of them or none: one bad record raises `BadInputError`, which says where it is.

    A record's id comes from its content, so sending the same text again adds nothing.
    """
    payloads: list[Payload] = []
    copies: Counter[bytes] = Counter()
    for number, (_, record) in enumerate(read_records(text)):
        try:
            operation = _operation(record, phase)
        except BadInputError as error:
            raise BadInputError(f"record {number + 1}: {error}") from error
        content = operation.SerializeToString()
        copies[content] += 1
        operation.id = derived_id(origin.job, origin.run, origin.worker, content, copies[content])
        if number % _RECORDS_AT_ONCE == 0:
            payloads.append(Payload())
        payloads[-1].operations.append(operation)
        _add_sample(payloads[-1], operation)
    return payloads


def _operation(record: Any, phase: Phase | None) -> Operation:
    if not isinstance(record, dict):
        raise BadInputError("it is not a JSON object")
    fields = {plain_name(key): value for key, value in record.items()}
    name = fields.get("operation")
    if not isinstance(name, str):
        raise BadInputError("it has no `operation` name")
    # macOS writes an accent as a separate character, which would make a second name.
    check_name("operation", name := unicodedata.normalize("NFC", name))
    start, end, duration = (_number(fields, n) for n in ("start_time", "end_time", "duration_ms"))
    if start is None and end is not None and duration is not None:
        start = end - duration
    if start is None or (end is None and duration is None):
        raise BadInputError("it needs two of start_time, end_time and duration_ms")
    end = start + (duration or 0) if end is None else end
    if not all(WALL_CLOCK_MICROS <= moment * 1000 < LATEST_MICROS for moment in (start, end)):
        raise BadInputError(
            f"{start:g} to {end:g} is not in milliseconds since 1970, as Date.now()"
        )
    if abs(duration or 0) * 1000 > LATEST_MICROS:
        raise BadInputError("duration_ms is too long to be a time")
    return Operation(
        name=name,
        phase=parse_phase(keyword(str(fields["phase"]))) if fields.get("phase") else phase,
        started_at_micros=round(start * 1000),
        ended_at_micros=round(end * 1000),
        duration_ms=end - start if duration is None else duration,
        **{field: _integer(fields, field) for field in ("step", *_SIZES)},  # type: ignore[arg-type]
    )


def _number(fields: dict[str, Any], name: str) -> float | None:
    value = fields.get(name.replace("_", ""))
    if value is None or value == "":
        return None
    try:
        number = value if type(value) is int else float(value)
        if abs(number) < 1 << 63 and not math.isnan(number) and not isinstance(value, bool):
            return number
    except (ValueError, TypeError):
        pass
    raise BadInputError(f"{name} must be a number, not {json.dumps(value)[:40]}")


def _integer(fields: dict[str, Any], name: str) -> int | None:
    number = _number(fields, name)
    if number is not None and number < 0 and name != "memory_delta":
        raise BadInputError(f"{name} is negative")
    return None if number is None else round(number)


def _add_sample(payload: Payload, operation: Operation) -> None:
    """`memory_after` is a level. Some producers write 0 for what they do not know."""
    levels = (("host", operation.memory_after), ("gpu", operation.gpu_memory_used))
    memory = [
        {"allocator": name, "peak_bytes": size, "held_bytes": size, "method": "sampled"}
        for name, size in levels
        if size
    ]
    if memory and not operation.HasField("step"):
        payload.samples.add(
            id=operation.id,
            phase=operation.phase or PHASE_INFER,
            started_at_micros=operation.ended_at_micros,
            memory=memory,
        )
