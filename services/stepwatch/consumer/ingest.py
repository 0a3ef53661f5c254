"""One batch of messages into rows and dead letters, inside the caller's transaction."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

import numpy as np
from duckdb import DuckDBPyConnection

from stepwatch.consumer import parts
from stepwatch.consumer.dead_letters import store_dead_letters
from stepwatch.consumer.envelopes import measure_small, open_small, parse_all
from stepwatch.consumer.flatten.batch import Rows, flatten
from stepwatch.consumer.flatten.nested import BadPayloadsError, Ints
from stepwatch.consumer.received import Received
from stepwatch.consumer.weight import MOST_ITEMS, count_name_costs, weigh
from stepwatch.consumer.write.batch import write_rows
from stepwatch.errors import BadInputError
from stepwatch.topics.contract import Message
from stepwatch.wire import envelope as wire
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS, Envelope

# Of decompressed payloads, which makes just under two of DuckDB's row groups of nodes. It writes a
# whole group straight to its file, at a third of the cost of going through its log. A batch of just
# over two would leave a scrap, and a checkpoint would write them all again to be rid of it.
BATCH_BYTES = 60 << 20
# Flattening needs five times as much memory, and is quickest when it can use the same again.
CHUNK_BYTES = 12 << 20
# Of rows. A batch of TensorFlow's steps makes about 50 MiB. One of bare nodes whose names never
# repeat, as from a timeline, makes several times that, and is written in several goes.
WRITE_BYTES = 60 << 20
# Of large payloads on the steps topic, as from an imported table. Storing steps takes from nine to
# twenty times their bytes in memory, since each row repeats its names.
STEPS_BATCH_BYTES = 4 << 20
_UNOPENED = -1


def ingest(
    db: DuckDBPyConnection,
    messages: Sequence[Message],
    now: datetime,
    is_server: bool = False,
    keeps_source: bool = True,
) -> int:
    """Store the first messages, up to a batch's worth, and return how many were dealt with.

    To a server, they show that their workers are alive now. A command may be reading old ones.
    """
    return _Batch(db, messages, now, now if is_server else None, keeps_source).store()


class _Batch:
    """A row is a message's place in the batch. An envelope in parts has that of its last."""

    def __init__(
        self,
        db: DuckDBPyConnection,
        messages: Sequence[Message],
        now: datetime,
        heard_at: datetime | None,
        keeps_source: bool,
    ) -> None:
        self._keeps_source = keeps_source
        self._db, self._messages, self._now, self._heard_at = db, messages, now, heard_at
        self._envelopes, self._reasons = parse_all([message.value for message in messages])
        self._origins = self._envelopes.select(["job", "run", "worker"])
        self._received = Received(db, self._envelopes)
        self._payloads = np.empty(len(messages), object)
        self._sizes = np.full(len(messages), _UNOPENED)
        self._parts: dict[int, list[Message]] = {}

    def store(self) -> int:
        rows = np.delete(np.arange(len(self._messages)), list(self._reasons))
        rows, count = self._open(rows[~self._received.holds(rows)])
        while len(rows):
            # A copy waits for the outcome of the first, which may be damaged where the copy is not.
            is_copy = self._received.find_copies(rows)
            self._write(rows[~is_copy])
            rows = rows[is_copy][~self._received.holds(rows[is_copy])]
        self._received.save()
        refused = [
            (message, reason)
            for row, reason in sorted(self._reasons.items())
            if row < count
            for message in self._parts.get(row, [self._messages[row]])
        ]
        store_dead_letters(self._db, refused, self._now)
        return count

    def _open(self, rows: Ints) -> tuple[Ints, int]:
        """The rows whose payloads opened, and how many messages fit in the batch."""
        costs, small = count_name_costs(self._origins), measure_small(self._envelopes)
        # An item takes two bytes at the least, so a small payload need not be weighed.
        small_weights = (small[rows] // 2 * costs[rows]).cumsum()
        count, fitting = len(self._messages), int(small_weights.searchsorted(MOST_ITEMS)) + 1
        if fitting < len(rows):
            rows, count = rows[:fitting], int(rows[fitting])
        easy = rows[small[rows] > 0]
        if payloads := open_small(self._envelopes["payload"].take(easy)):
            self._payloads[easy], self._sizes[easy] = np.array(payloads, object), small[easy]
        size = weight = steps_size = 0
        for place in np.flatnonzero(self._sizes[rows] == _UNOPENED).tolist():
            row = int(rows[place])
            weight += self._open_one(row, int(costs[row]))
            added = len(self._payloads[row] or b"")
            size += added
            if self._envelopes["topic"][row].as_py() == TOPIC_STEPS:
                steps_size += added
            is_full = size >= BATCH_BYTES or steps_size >= STEPS_BATCH_BYTES
            if is_full or weight + small_weights[place] >= MOST_ITEMS:
                rows, count = rows[: place + 1], row + 1
                break
        return rows[self._sizes[rows] != _UNOPENED], count

    def _open_one(self, row: int, cost: int) -> int:
        """Returns the payload's weight."""
        try:
            envelope = wire.parse(self._messages[row].value)
            if envelope.part_count > 1:
                complete = parts.stage(self._db, envelope, self._messages[row], self._now)
                if complete is None:
                    return 0
                self._parts[row] = complete
                envelope = wire.join([wire.parse(part.value) for part in complete])
            payload = wire.open_payload(envelope)
            weight = weigh(payload, cost)
        except BadInputError as error:
            self._reasons[row] = str(error)
            return 0
        self._payloads[row], self._sizes[row] = payload, len(payload)
        return weight

    def _write(self, rows: Ints) -> None:
        flattened: list[Rows] = []
        for chunk in self._flatten(self._cut(rows)):
            flattened.append(chunk if self._keeps_source else chunk.without_source())
            if sum(each.count_trace_bytes() for each in flattened) >= WRITE_BYTES:
                write_rows(self._db, Rows.join(flattened), self._heard_at)
                flattened.clear()
        if flattened:
            write_rows(self._db, Rows.join(flattened), self._heard_at)
        stored = rows[~np.isin(rows, list(self._reasons))]
        self._received.add(stored)
        for row in stored[np.isin(stored, list(self._parts))].tolist():
            parts.discard(self._db, Envelope.FromString(self._messages[row].value))

    def _cut(self, rows: Ints) -> list[Ints]:
        sizes = self._sizes[rows]
        chunks = (sizes.cumsum() - sizes) // CHUNK_BYTES
        return np.split(rows, np.flatnonzero(np.diff(chunks)) + 1)

    def _flatten(self, chunks: Iterable[Ints]) -> Iterator[Rows]:
        for rows in chunks:
            while len(rows):
                try:
                    yield flatten(self._origins.take(rows), self._payloads[rows].tolist())
                    break
                except BadPayloadsError as error:
                    bad = sorted(error.rows)
                    self._reasons.update(dict.fromkeys(rows[bad].tolist(), str(error)))
                    rows = np.delete(rows, bad)
