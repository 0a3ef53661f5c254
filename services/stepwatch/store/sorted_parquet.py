"""Writes many rows to one sorted Parquet file, in little memory.

A single COPY would spill, but only after taking all the memory that ingest and queries share, and
it sometimes runs out all the same.
"""

from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

from stepwatch.store.archive import quote, scan
from stepwatch.store.database import staging

# A row of `nodes`, the widest, takes about 1 KB on its way.
PIECE_ROWS = 125_000
_SAMPLES_A_PIECE = 200

_COMPACT = "FORMAT parquet, PARQUET_VERSION v2, COMPRESSION zstd, COMPRESSION_LEVEL 6"
_FIND_CUTS = """
    CREATE OR REPLACE TEMP TABLE cuts AS
    SELECT piece, first(key ORDER BY key) AS key FROM (
        SELECT key, ntile({pieces}) OVER (ORDER BY key) AS piece
        FROM (SELECT ({order}) AS key FROM ({rows}) USING SAMPLE {samples} ROWS)
    ) GROUP BY piece"""
_IS_FROM_CUT = "({order}) >= (SELECT key FROM temp.cuts WHERE piece = {piece})"


def write_sorted(
    db: DuckDBPyConnection, rows: str, count: int, order: str, target: Path, data_folder: Path
) -> None:
    """`rows` is a query with `count` rows. `order` lists two or more of its columns."""
    pieces = -(-count // PIECE_ROWS)
    if pieces == 1:
        db.execute(f"COPY (FROM ({rows}) ORDER BY {order}) TO {quote(target)} ({_COMPACT})")
        return
    samples = pieces * _SAMPLES_A_PIECE
    db.execute(_FIND_CUTS.format(rows=rows, order=order, pieces=pieces, samples=samples))
    cuts = [_IS_FROM_CUT.format(order=order, piece=n) for n in range(2, pieces + 1)]
    names = [f"{n}.parquet" for n in range(pieces)]
    with staging(data_folder) as folder:
        for name, lower, upper in zip(names, ["true", *cuts], [*cuts, "false"], strict=True):
            piece = f"FROM ({rows}) WHERE {lower} AND NOT ({upper}) ORDER BY {order}"
            db.execute(f"COPY ({piece}) TO {quote(folder / name)} (FORMAT parquet)")
        # One thread streams the rows. Several would keep them in memory, to keep them in order.
        with duckdb.connect(config={"threads": 1, "temp_directory": str(folder)}) as alone:
            alone.execute(f"COPY (FROM {scan(folder, names)}) TO {quote(target)} ({_COMPACT})")
