"""Reads series from the store, as arrays."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.alerts.findings import Floats, Points

_READ = """
    SELECT number, {allocator} AS allocator, epoch(started_at), step::DOUBLE, {values}
    FROM {table} JOIN wanted USING (job, run, worker, phase)
    WHERE started_at >= make_timestamptz($earliest::BIGINT) AND epoch_us(started_at) >= since
    ORDER BY number, allocator, started_at, step"""
_MEMORY = _READ.format(
    table="step_memory",
    allocator="allocator",
    values="peak_bytes::DOUBLE, held_bytes::DOUBLE, limit_bytes::DOUBLE",
)
_LATENCY = _READ.format(
    table="steps",
    allocator="''",
    values="CASE WHEN NOT traced THEN duration_ms END, duration_ms, NULL::DOUBLE",
)


class Series(NamedTuple):
    job: str
    run: str
    worker: str
    phase: str


def read_points(
    db: DuckDBPyConnection, wanted: Sequence[tuple[Series, int]]
) -> Iterator[tuple[Series, str | None, Points]]:
    """Each series from its own microsecond on: once per allocator, and with None for latency."""
    if not wanted:
        return
    names = zip(*(series for series, _ in wanted), strict=True)
    columns = {
        name: pa.array(c, pa.string()) for name, c in zip(Series._fields, names, strict=True)
    }
    since = [moment for _, moment in wanted]
    db.register("wanted", pa.table({**columns, "since": since, "number": np.arange(len(wanted))}))
    for query in (_MEMORY, _LATENCY):
        table = db.sql(query, params={"earliest": min(since)}).to_arrow_table()
        if not table.num_rows:
            continue
        numbers = table[0].to_numpy()
        allocators = table[1].combine_chunks().dictionary_encode()
        codes, texts = allocators.indices.to_numpy(), allocators.dictionary.to_pylist()
        rows = np.column_stack([column.to_numpy() for column in table.columns[2:]])
        cuts = (np.flatnonzero((np.diff(numbers) != 0) | (np.diff(codes) != 0)) + 1).tolist()
        starts, stops = [0, *cuts], [*cuts, len(numbers)]
        heads = numbers[starts].tolist(), codes[starts].tolist()
        bounds = (np.maximum.reduceat(each, starts).tolist() for each in _measure(Points(rows)))
        for start, stop, number, code, size, share in zip(
            starts, stops, *heads, *bounds, strict=True
        ):
            yield wanted[number][0], texts[code] or None, Points(rows[start:stop], size, share)


def _measure(points: Points) -> tuple[Floats, Floats]:
    """Each point's larger size, and its share of its limit. Unknown is 0."""
    sizes = np.fmax(np.fmax(points.values, points.helds), 0)
    return sizes, sizes / np.where(points.limits > 0, points.limits, np.inf)
