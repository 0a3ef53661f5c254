"""Which envelopes are already stored, kept as ranges of each producer's sequence numbers."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from operator import itemgetter

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.store.database import append
from stepwatch.wire.v1.envelope_pb2 import Envelope

_TAKE_OUT = """
    DELETE FROM internal.received WHERE producer_id IN (SELECT producer_id FROM producers)
    RETURNING producer_id, first_sequence, last_sequence"""


class Received:
    """Takes some producers' ranges out of the store. `save` puts them back, in one transaction."""

    def __init__(self, db: DuckDBPyConnection, producers: Iterable[str]) -> None:
        self._db = db
        self._ranges: dict[str, list[tuple[int, int]]] = defaultdict(list)
        db.register("producers", pa.table({"producer_id": pa.array(set(producers), pa.string())}))
        for producer, first, last in sorted(db.execute(_TAKE_OUT).fetchall()):
            self._ranges[producer].append((first, last))

    def __contains__(self, envelope: Envelope) -> bool:
        ranges, sequence = self._ranges[envelope.producer_id], envelope.sequence
        after = bisect_right(ranges, sequence, key=itemgetter(0))
        return after > 0 and sequence <= ranges[after - 1][1]

    def add(self, envelope: Envelope) -> None:
        """It must not be here yet."""
        ranges = self._ranges[envelope.producer_id]
        first = last = envelope.sequence
        start = stop = bisect_right(ranges, first, key=itemgetter(0))
        if start > 0 and ranges[start - 1][1] == first - 1:
            start -= 1
            first = ranges[start][0]
        if stop < len(ranges) and ranges[stop][0] == last + 1:
            last = ranges[stop][1]
            stop += 1
        ranges[start:stop] = [(first, last)]

    def save(self) -> None:
        rows = [(producer, *span) for producer, spans in self._ranges.items() for span in spans]
        if rows:
            names = ["producer_id", "first_sequence", "last_sequence"]
            append(self._db, "internal.received", pa.table(list(zip(*rows, strict=True)), names))
