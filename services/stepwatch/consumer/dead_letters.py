"""Messages that were refused, kept whole with the reason."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.alert_settings import OWN_JOB
from stepwatch.errors import BadInputError
from stepwatch.store.database import Store, append
from stepwatch.topics.contract import Message, Position, Publisher
from stepwatch.wire import envelope as wire
from stepwatch.wire.v1.envelope_pb2 import Envelope

log = logging.getLogger(__name__)

# The migration that made `internal.letter_pieces` says why.
_PIECE_BYTES = 15_000
_ID = "concat_ws(':', topic, partition, position)"

NEWEST_LETTERS = f"""
    SELECT {_ID} AS id, received_at, size_bytes, reason FROM internal.letters
    ORDER BY received_at DESC, topic, partition, position DESC LIMIT $limit"""
# A recreated topic uses its positions again, so an id can name several letters.
LETTER_BY_ID = f"FROM dead_letters WHERE {_ID} = $id ORDER BY received_at DESC LIMIT 1"

_NEW_NUMBERS = "SELECT nextval('internal.letter_numbers') FROM range(?)"
_REASONS = """
    SELECT reason FROM internal.letters
    WHERE (topic, partition, position) IN (SELECT (unnest(?), unnest(?), unnest(?)))
    ORDER BY received_at, position"""
# Each row also costs something beside its bytes, so that empty messages are bounded too.
_FIND_OLDEST = """
    CREATE TEMP TABLE oldest AS
    SELECT letter, topic, partition, position FROM internal.letters
    QUALIFY sum(size_bytes + 256) OVER (ORDER BY received_at DESC, letter DESC) > ?"""
_EVICT = f"""
    INSERT INTO drops
    SELECT '{OWN_JOB}', 'dead_letters', topic || ':' || partition, now(),
           format('dead letters over dead_letters_mb, from offset {{}} to {{}}',
                  min(position), max(position)), count(*)
    FROM oldest GROUP BY topic, partition;
    DELETE FROM internal.letter_pieces WHERE letter IN (SELECT letter FROM oldest)"""
_CHOSEN = f"""
    SELECT letter, {_ID} AS id, bytes FROM internal.letter_pieces
    WHERE $ids::VARCHAR[] IS NULL OR list_contains($ids, id)
    ORDER BY received_at, position, letter, piece"""
_FORGET = "DELETE FROM internal.letter_pieces WHERE letter IN (SELECT unnest(?))"


class _Letter(NamedTuple):
    key: int
    id: str
    content: bytes


class Replayed(NamedTuple):
    positions: list[Position]
    kept: list[str]
    """For each letter that could not be published, its id and why."""


def store_dead_letters(
    db: DuckDBPyConnection, refused: Sequence[tuple[Message, str]], now: datetime
) -> None:
    if not refused:
        return
    numbers = db.execute(_NEW_NUMBERS, [len(refused)]).fetchall()
    rows = [
        {
            "letter": letter,
            "piece": start // _PIECE_BYTES,
            "topic": position.partition.topic,
            "partition": position.partition.number,
            "position": position.offset,
            "received_at": now,
            "reason": reason,
            "size_bytes": len(value),
            "bytes": value[start : start + _PIECE_BYTES],
        }
        for ((position, value), reason), (letter,) in zip(refused, numbers, strict=True)
        for start in range(0, len(value) or 1, _PIECE_BYTES)
    ]
    append(db, "internal.letter_pieces", pa.Table.from_pylist(rows))
    log.warning(
        "%d message(s) went to dead_letters, the first because %s", len(refused), refused[0][1]
    )


def reasons_at(store: Store, positions: Sequence[Position]) -> list[str]:
    if not positions:
        return []
    columns = zip(*((*partition, offset) for partition, offset in positions), strict=True)
    with store.cursor() as db:
        return [reason for (reason,) in db.execute(_REASONS, [list(c) for c in columns]).fetchall()]


def evict(store: Store, most_bytes: int) -> None:
    """Throw away the oldest, and say in `drops` which they were."""
    with store.transaction() as db:
        db.execute(_FIND_OLDEST, [most_bytes])
        db.execute(_EVICT)


def replay(store: Store, publisher: Publisher, ids: Sequence[str] | None) -> Replayed:
    """Publish these letters, or all, again. One that is still refused comes back as a new letter.

    A letter goes only after the topic has it, so a crash can repeat a letter but not lose it.
    """
    with store.cursor() as db:
        rows = db.execute(_CHOSEN, {"ids": None if ids is None else list(ids)}).fetchall()
    letters = [
        _Letter(key, name, b"".join(content for *_, content in pieces))
        for (key, name), pieces in groupby(rows, lambda row: row[:2])
    ]
    if unknown := set(ids or ()) - {letter.id for letter in letters}:
        raise BadInputError(f"there is no dead letter {min(unknown)}")
    envelopes, used, kept = _reassemble(letters)
    if not envelopes:
        return Replayed([], kept)
    positions = publisher.publish(envelopes)
    with store.transaction() as db:
        db.execute(_FORGET, [[each.key for each in used]])
    return Replayed(positions, kept)


def _reassemble(letters: Sequence[_Letter]) -> tuple[list[Envelope], list[_Letter], list[str]]:
    """The whole envelopes, the letters that they are made of, and why each other one is not."""
    kept = []
    wholes: dict[object, list[tuple[Envelope, _Letter]]] = defaultdict(list)
    for number, letter in enumerate(letters):
        try:
            part = wire.parse(letter.content)
        except BadInputError as error:
            kept.append(f"{letter.id}: {error}")
            continue
        key = (part.producer_id, part.sequence, part.part_count) if part.part_count > 1 else number
        wholes[key].append((part, letter))
    envelopes, used = [], []
    for found in wholes.values():
        parts = {part.part_index: part for part, _ in found}
        if len(parts) < found[0][0].part_count:
            reason = f"only {len(parts)} of its envelope's {found[0][0].part_count} parts are here"
            kept += [f"{letter.id}: {reason}" for _, letter in found]
        else:
            envelopes.append(wire.join([parts[index] for index in sorted(parts)]))
            used += [letter for _, letter in found]
    return envelopes, used, kept
