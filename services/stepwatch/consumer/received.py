"""Which envelopes are already stored, kept as ranges of each producer's sequence numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection

from stepwatch.consumer.flatten.nested import Bools, Ints
from stepwatch.store.database import append

# Only the ranges that the batch can touch. A producer that numbers the envelopes of many jobs
# together leaves a shard with many, which must not all be rewritten at every batch.
_TAKE_OUT = """
    DELETE FROM internal.received USING producers
    WHERE producer_id = name AND last_sequence >= least - 1 AND first_sequence - 1 <= most
    RETURNING producer_id, first_sequence, last_sequence"""


class Received:
    """Takes a batch's producers' ranges out of the store. `save` puts them back, in one
    transaction. The other methods name envelopes by their rows in the batch."""

    def __init__(self, db: DuckDBPyConnection, envelopes: pa.Table) -> None:
        self._db = db
        encoded = envelopes["producer_id"].combine_chunks().dictionary_encode()
        self._names = encoded.dictionary
        self._producers = encoded.indices.to_numpy()
        self._sequences = envelopes["sequence"].to_numpy().astype(np.int64)
        least = np.full(len(self._names), np.iinfo(np.int64).max)
        most = np.zeros(len(self._names), np.int64)
        np.minimum.at(least, self._producers, self._sequences)
        np.maximum.at(most, self._producers, self._sequences)
        db.register("producers", pa.table({"name": self._names, "least": least, "most": most}))
        names, firsts, lasts = db.sql(_TAKE_OUT).to_arrow_table().columns
        owners = pc.index_in(names, self._names)
        self._keep(np.array([column.to_numpy() for column in (owners, firsts, lasts)], np.int64))

    def holds(self, rows: Ints) -> Bools:
        owners, firsts, lasts = self._ranges
        if not len(owners):
            return np.zeros(len(rows), np.bool_)
        producers, sequences = self._producers[rows], self._sequences[rows]
        # Sorted in among the ranges' starts, an envelope follows the only range that can hold it.
        order = np.lexsort((np.r_[firsts, sequences], np.r_[owners, producers]))
        before = np.empty_like(order)
        before[order] = np.maximum.accumulate(np.where(order < len(owners), order, 0))
        at = before[len(owners) :]
        is_within = (firsts[at] <= sequences) & (sequences <= lasts[at])
        held: Bools = is_within & (owners[at] == producers)
        return held

    def find_copies(self, rows: Ints) -> Bools:
        """Which of these repeat an earlier one of them."""
        keys = np.array([self._sequences[rows], self._producers[rows]])
        order = np.lexsort(keys)
        copies = np.zeros(len(rows), np.bool_)
        copies[order[1:]] = ~np.diff(keys[:, order]).any(axis=0)
        return copies

    def add(self, rows: Ints) -> None:
        """None may be held yet, or be a copy of another."""
        sequences = self._sequences[rows]
        self._keep(np.hstack([self._ranges, [self._producers[rows], sequences, sequences]]))

    def _keep(self, ranges: Ints) -> None:
        """In order, with neighbours joined."""
        owners, firsts, lasts = ranges[:, np.lexsort((ranges[1], ranges[0]))]
        starts = np.ones(len(owners), np.bool_)
        starts[1:] = (owners[1:] != owners[:-1]) | (firsts[1:] - 1 != lasts[:-1])
        self._ranges: Ints = np.array([owners[starts], firsts[starts], lasts[np.roll(starts, -1)]])

    def save(self) -> None:
        owners, firsts, lasts = self._ranges
        names = ["producer_id", "first_sequence", "last_sequence"]
        rows = pa.table([self._names.take(owners), firsts, lasts], names)
        append(self._db, "internal.received", rows)
