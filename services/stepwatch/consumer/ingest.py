"""One batch of messages into rows and dead letters, inside the caller's transaction."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from duckdb import DuckDBPyConnection

from stepwatch.consumer import parts
from stepwatch.consumer.dead_letters import bury
from stepwatch.consumer.flatten.batch import Rows, flatten
from stepwatch.consumer.flatten.nested import BadPayloadsError
from stepwatch.consumer.received import Received
from stepwatch.consumer.weight import MOST_ITEMS, weigh
from stepwatch.consumer.write import write_rows
from stepwatch.errors import BadInputError
from stepwatch.topics.contract import Message
from stepwatch.wire import envelope as wire
from stepwatch.wire.v1.envelope_pb2 import Envelope

# Of decompressed payloads. DuckDB writes a whole row group straight to its file, at a third of the
# cost of going through its log, so a full batch is about two of those.
BATCH_BYTES = 72 << 20
# Flattening needs five times as much memory, and is quickest when it can use the same again.
CHUNK_BYTES = 12 << 20

Refusals = list[tuple[Message, str]]


class _Opened(NamedTuple):
    envelope: Envelope
    payload: bytes
    weight: int
    messages: list[Message]


def ingest(db: DuckDBPyConnection, messages: Sequence[Message], now: datetime) -> int:
    """Store the first messages, up to a batch's worth, and return how many were dealt with."""
    parsed = [_parse(message) for message in messages]
    envelopes = [envelope for envelope in parsed if isinstance(envelope, Envelope)]
    received = Received(db, (envelope.producer_id for envelope in envelopes))
    small = iter(wire.open_small_payloads(envelopes))
    opened: list[_Opened] = []
    refused: Refusals = []
    size = weight = count = 0
    for message, envelope in zip(messages, parsed, strict=True):
        if size >= BATCH_BYTES or weight >= MOST_ITEMS:
            break
        count += 1
        if isinstance(envelope, BadInputError):
            refused.append((message, str(envelope)))
            continue
        payload = next(small)
        if envelope in received:
            continue
        if item := _open(db, envelope, payload, message, now, refused):
            opened.append(item)
            size += len(item.payload)
            weight += item.weight

    while opened:
        # A copy waits for the outcome of the first, which may be damaged where the copy is not.
        firsts, copies = _without_copies(opened)
        good, rows = _flatten_good(firsts, refused)
        if rows is not None:
            write_rows(db, rows)
        for item in good:
            received.add(item.envelope)
            if len(item.messages) > 1:
                parts.discard(db, item.envelope, len(item.messages))
        opened = [item for item in copies if item.envelope not in received]
    received.save()
    bury(db, refused, now)
    return count


def _parse(message: Message) -> Envelope | BadInputError:
    try:
        return wire.parse(message.value)
    except BadInputError as error:
        return error


def _open(
    db: DuckDBPyConnection,
    envelope: Envelope,
    payload: bytes | None,
    message: Message,
    now: datetime,
    refused: Refusals,
) -> _Opened | None:
    carriers = [message]
    if envelope.part_count > 1:
        if (complete := parts.stage(db, envelope, message, now)) is None:
            return None
        carriers, payload = complete, None
        envelope = wire.join([wire.parse(carrier.value) for carrier in carriers])
    try:
        payload = payload or wire.open_payload(envelope)
        return _Opened(envelope, payload, weigh(envelope, payload), carriers)
    except BadInputError as error:
        refused += [(carrier, str(error)) for carrier in carriers]
        return None


def _without_copies(opened: list[_Opened]) -> tuple[list[_Opened], list[_Opened]]:
    firsts: dict[tuple[str, int], _Opened] = {}
    copies = [
        item
        for item in opened
        if firsts.setdefault((item.envelope.producer_id, item.envelope.sequence), item) is not item
    ]
    return list(firsts.values()), copies


def _flatten_good(items: list[_Opened], refused: Refusals) -> tuple[list[_Opened], Rows | None]:
    good: list[_Opened] = []
    flattened = []
    for chunk in _cut(items):
        kept, rows = _flatten_chunk(chunk, refused)
        good += kept
        flattened += [rows] if rows else []
    return good, Rows.join(flattened) if flattened else None


def _cut(items: list[_Opened]) -> Iterator[list[_Opened]]:
    start = size = 0
    for stop, item in enumerate(items, 1):
        size += len(item.payload)
        if size >= CHUNK_BYTES or stop == len(items):
            yield items[start:stop]
            start, size = stop, 0


def _flatten_chunk(items: list[_Opened], refused: Refusals) -> tuple[list[_Opened], Rows | None]:
    while items:
        try:
            return items, flatten([i.envelope for i in items], [i.payload for i in items])
        except BadPayloadsError as error:
            refused += [(m, str(error)) for row in sorted(error.rows) for m in items[row].messages]
            items = [item for row, item in enumerate(items) if row not in error.rows]
    return items, None
