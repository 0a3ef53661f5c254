"""Flattened traces into the store, inside the caller's transaction."""

from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection

from stepwatch.consumer.flatten.traces import without_traces
from stepwatch.store.database import append, find_bounds
from stepwatch.store.kinds import KINDS, Kinds

# Labels that hold a counter make a kind of every row. So that a search never costs more than this,
# an older kind is stored again.
SEARCHED_KINDS = 1_000_000

_KNOWN_TRACES = """
    SELECT trace_id
    FROM (FROM internal.traces UNION ALL BY NAME
          FROM archive.traces WHERE started_at BETWEEN $first AND $last)
    WHERE trace_id IN (SELECT trace_id FROM arriving)"""
_KNOWN_KINDS = """
    SELECT digest, kind FROM {table}
    WHERE kind > $oldest AND digest IN (SELECT digest FROM arriving)"""


def write_traces(db: DuckDBPyConnection, tables: dict[str, pa.Table]) -> None:
    """Skips the traces that are already stored. The caller holds `Store.kinds_lock`."""
    db.register("arriving", tables["internal.traces"])
    bounds = find_bounds(tables["internal.traces"])
    known = db.sql(_KNOWN_TRACES, params=bounds).to_arrow_table()["trace_id"]
    new = without_traces(tables, known)
    for kinds in KINDS:
        values = new.pop(kinds.table)
        if new[kinds.rows].num_rows:
            new[kinds.rows] = _number(db, kinds, values, new[kinds.rows])
    for name, rows in new.items():
        # DuckDB would take the chunks side by side, and then copy them again to join them.
        append(db, name, rows.combine_chunks())


def _number(db: DuckDBPyConnection, kinds: Kinds, values: pa.Table, rows: pa.Table) -> pa.Table:
    """Stores the kinds that are new, and returns the rows with numbers in place of digests."""
    [(last,)] = db.execute(f"SELECT coalesce(max(kind), 0) FROM {kinds.table}").fetchall()
    db.register("arriving", values.select(["digest"]))
    query, oldest = _KNOWN_KINDS.format(table=kinds.table), last - SEARCHED_KINDS
    known = db.sql(query, params={"oldest": oldest}).to_arrow_table()
    unknown = values.filter(pc.invert(pc.is_in(values["digest"], known["digest"])))
    if unknown.num_rows:
        firsts = np.sort(np.unique(unknown["digest"].to_numpy(), return_index=True)[1])
        numbers = pa.array(last + 1 + np.arange(len(firsts)))
        added = unknown.take(firsts).append_column("kind", numbers)
        append(db, kinds.table, added)
        known = pa.concat_tables([known, added.select(known.column_names)])
    chunks = rows[kinds.column].chunks
    digests = pa.chunked_array(chunk.dictionary for chunk in chunks)
    places = pc.index_in(digests, known["digest"].combine_chunks())
    numbers = known["kind"].take(places).combine_chunks()
    starts = accumulate((len(chunk.dictionary) for chunk in chunks), initial=0)
    numbered = pa.chunked_array(
        numbers[start:].take(chunk.indices) for chunk, start in zip(chunks, starts, strict=False)
    )
    return rows.set_column(rows.column_names.index(kinds.column), kinds.column, numbered)
