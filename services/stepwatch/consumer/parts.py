"""Parts of a large envelope wait in the store, so they survive a restart with their offsets."""

from datetime import datetime, timedelta

from duckdb import DuckDBPyConnection

from stepwatch.topics.contract import Message, Partition, Position
from stepwatch.wire.v1.envelope_pb2 import Envelope

LONGEST_WAIT = timedelta(hours=1)

_STAGED = """
    SELECT part_index FROM internal.parts
    WHERE producer_id = ? AND sequence = ? AND part_count = ?"""
_STAGE = "INSERT INTO internal.parts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
_TAKE_OUT = """
    DELETE FROM internal.parts WHERE producer_id = ? AND sequence = ? AND part_count = ?
    RETURNING part_index, topic, partition, position, bytes"""
_OVERDUE = """
    SELECT producer_id, sequence, part_count, count(*) FROM internal.parts
    GROUP BY ALL HAVING max(received_at) < ?"""


def stage(
    db: DuckDBPyConnection, part: Envelope, message: Message, now: datetime
) -> list[Message] | None:
    """Keep one part. If it completes its envelope, take out all the parts, in order."""
    key = [part.producer_id, part.sequence, part.part_count]
    staged = {index for (index,) in db.execute(_STAGED, key).fetchall()}
    if part.part_index in staged:
        return None
    partition, offset = message.position
    db.execute(_STAGE, [*key, part.part_index, *partition, offset, now, message.value])
    return _take_out(db, key) if len(staged) + 1 == part.part_count else None


def discard(db: DuckDBPyConnection, part: Envelope) -> None:
    """Drop what has arrived of a copy. Its other parts will be skipped, so it cannot complete."""
    _take_out(db, [part.producer_id, part.sequence, part.part_count])


def take_overdue(db: DuckDBPyConnection, now: datetime) -> list[tuple[Message, str]]:
    """Give up on envelopes that have stopped arriving. Call it only when caught up."""
    refused = []
    for *key, arrived in db.execute(_OVERDUE, [now - LONGEST_WAIT]).fetchall():
        reason = f"only {arrived} of the envelope's {key[2]} parts arrived"
        refused += [(message, reason) for message in _take_out(db, key)]
    return refused


def _take_out(db: DuckDBPyConnection, key: list[object]) -> list[Message]:
    rows = sorted(db.execute(_TAKE_OUT, key).fetchall())
    return [
        Message(Position(Partition(topic, number), offset), value)
        for _, topic, number, offset, value in rows
    ]
