"""Messages that were refused, kept whole with the reason."""

import logging
from collections.abc import Sequence
from datetime import datetime

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.store.database import Store, append
from stepwatch.topics.contract import Message, Position

log = logging.getLogger(__name__)

_REASONS = """
    SELECT reason FROM dead_letters
    WHERE (topic, partition, position) IN (SELECT (unnest(?), unnest(?), unnest(?)))
    ORDER BY received_at, position"""


def bury(db: DuckDBPyConnection, refused: Sequence[tuple[Message, str]], now: datetime) -> None:
    if not refused:
        return
    rows = [
        {
            "topic": position.partition.topic,
            "partition": position.partition.number,
            "position": position.offset,
            "received_at": now,
            "reason": reason,
            "bytes": value,
        }
        for (position, value), reason in refused
    ]
    append(db, "dead_letters", pa.Table.from_pylist(rows))
    log.warning(
        "%d message(s) went to dead_letters, the first because %s", len(rows), refused[0][1]
    )


def reasons_at(store: Store, positions: Sequence[Position]) -> list[str]:
    if not positions:
        return []
    columns = zip(*((*partition, offset) for partition, offset in positions), strict=True)
    with store.cursor() as db:
        return [reason for (reason,) in db.execute(_REASONS, [list(c) for c in columns]).fetchall()]
