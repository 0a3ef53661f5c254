"""One watched value, as it comes off a stream and until the buffer makes a row of it."""

import json
from functools import lru_cache
from typing import NamedTuple

from stepwatch.errors import BadInputError
from stepwatch.gateway.tfdbg.chunks import Whole
from stepwatch.gateway.tfdbg.tensors import describe, describe_header
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.debug_pb2 import Debug
from stepwatch.wire.v1.tensor_pb2 import TensorProto


class Place(NamedTuple):
    """Where an event belongs. Outside any known step, `started_at_micros` is 0."""

    origin: Origin
    phase: str = ""
    step: int | None = None
    step_id: int | None = None
    started_at_micros: int = 0


class Sighting(NamedTuple):
    place: Place
    key: str
    device: str
    at_micros: int
    header: TensorProto | None
    """The type and shape of a tensor that comes in chunks, in case some never do."""


Value = Whole[Sighting, TensorProto]


@lru_cache(maxsize=1024)
def read_metadata(content: bytes) -> tuple[str, int, int]:
    """The device, the chunk's index and the number of chunks."""
    try:
        fields = json.loads(content or b"{}")
        index = int(fields.get("chunkIndex", fields.get("chunk_index", 0)))
        count = int(fields.get("numChunks", fields.get("num_chunks", 1)))
        return str(fields.get("device", "")).encode().decode(), index, count or 1
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BadInputError("a tensor whose metadata does not parse") from error


@lru_cache(maxsize=65_536)
def split_key(key: str) -> tuple[str, int, str]:
    parts = key.rsplit(":", 2)
    if len(parts) != 3 or not parts[1].isdecimal() or len(parts[1]) > 9:
        raise BadInputError("a tensor whose name is not node:slot:op")
    return parts[0], int(parts[1]), parts[2]


def add_row(value: Value, debug: Debug) -> None:
    place, key, device, at_micros, header = value.about
    node, slot, debug_op = split_key(key)
    row = debug.tensors.add(
        phase=place.phase,
        step=place.step,
        step_id=place.step_id,
        started_at_micros=place.started_at_micros or at_micros,
        watched_at_micros=at_micros,
        device=device,
        node=node,
        output_slot=slot,
        debug_op=debug_op,
    )
    if value.problem is None:
        describe(row, value.in_order())
    else:
        row.note = f"it {value.problem}"
        if header is not None:
            describe_header(row, header)
