"""Step messages into rows of `steps` and `step_memory`."""

import pyarrow as pa
import pyarrow.compute as pc

from stepwatch.consumer.flatten.nested import TIME, Ints, Level, bools, labels, require
from stepwatch.wire.envelope import MAX_NAME_CHARACTERS
from stepwatch.wire.times import LATEST_MICROS

_PHASES = ["train", "train", "infer"]
_SIZES = ("peak_bytes", "held_bytes", "limit_bytes", "reserved_bytes")


def times(level: Level, field: str) -> pa.Array:
    """NULL where an optional field is absent."""
    micros = level[field]
    is_wrong = pc.or_(pc.less_equal(micros, 0), pc.greater_equal(micros, LATEST_MICROS))
    require(~bools(is_wrong), level.parent, f"{field} is not a time from 1970 to 2200")
    return micros.cast(TIME)


def blank_to_null(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(texts, ""), None, texts)


def names(texts: pa.Array, payload_rows: Ints, owner: str) -> pa.Array:
    lengths = pc.utf8_length(texts).to_numpy()
    require(
        (lengths > 0) & (lengths <= MAX_NAME_CHARACTERS),
        payload_rows,
        f"{owner}'s name must have 1 to {MAX_NAME_CHARACTERS} characters",
    )
    return texts


def step_keys(steps: Level, origins: pa.Table) -> pa.Table:
    """The seven columns that name a step. `origins` has a row for each list of steps."""
    phases = steps.ints("phase")
    require((phases >= 0) & (phases < len(_PHASES)), steps.parent, "a step has an unknown phase")
    require(steps.ints("id") != 0, steps.parent, "a step has no id")
    return (
        origins.take(steps.parent)
        .append_column("phase", labels(_PHASES, phases))
        .append_column("step", steps["number"])
        .append_column("step_id", steps["id"])
        .append_column("started_at", times(steps, "started_at_micros"))
    )


def step_rows(steps: Level, keys: pa.Table, traced_ms: pa.Array | None = None) -> pa.Table:
    """`timed_ms` is what the producer measured, and `traced_ms` what its trace spans."""
    count = len(steps)
    return (
        keys.append_column("timed_ms", _milliseconds(steps, "duration_nanos", "duration", "a step"))
        .append_column("gap_ms", _milliseconds(steps, "gap_nanos", "gap", "a gap"))
        .append_column("sync_wait_ms", _milliseconds(steps, "sync_wait_nanos", "wait", "a wait"))
        .append_column(
            "traced_ms", pa.nulls(count, pa.float64()) if traced_ms is None else traced_ms
        )
        .append_column("traced", pc.or_(steps["traced"], traced_ms is not None))
    )


def _milliseconds(steps: Level, field: str, noun: str, subject: str) -> pa.Array:
    nanos = steps[field]
    if nanos.null_count == len(nanos):
        return pa.nulls(len(nanos), pa.float64())
    require(~bools(pc.less(nanos, 0)), steps.parent, f"a step has a negative {noun}")
    is_endless = bools(pc.greater(nanos, LATEST_MICROS * 100))
    require(~is_endless, steps.parent, f"{subject} lasts over 20 years")
    return pc.divide(nanos.cast(pa.float64(), safe=False), 1e6)


def memory_rows(steps: Level, keys: pa.Table) -> pa.Table:
    memory = steps.below("memory")
    payload_rows = steps.parent[memory.parent]
    allocators = names(memory["allocator"], payload_rows, "an allocator")
    rows = keys.take(memory.parent).append_column("allocator", allocators)
    for name in _SIZES:
        require(~bools(pc.less(memory[name], 0)), payload_rows, f"a step has negative {name}")
        rows = rows.append_column(name, memory[name])
    return rows.append_column("method", blank_to_null(memory["method"]))
