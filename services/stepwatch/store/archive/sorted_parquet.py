"""Writes many rows to one sorted Parquet file, in little memory.

A single COPY would spill, but only after taking all the memory that ingest and queries share, and
it sometimes runs out all the same.
"""

from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

from stepwatch.store.archive.catalog import quote, scan
from stepwatch.store.database import staging

# A row of `nodes`, the widest, takes about 1 KB on its way.
PIECE_ROWS = 125_000
_SAMPLES_A_PIECE = 200

_COMPACT = "FORMAT parquet, PARQUET_VERSION v2, COMPRESSION zstd, COMPRESSION_LEVEL 6"
# A variable is a constant to the planner, so a piece's rows are picked before any wide join.
_TAKE_SAMPLE = """
    SET VARIABLE sample = (
        SELECT list(key ORDER BY key)
        FROM (SELECT ({order}) AS key FROM ({rows}) USING SAMPLE {size} ROWS))"""


def write_sorted(
    db: DuckDBPyConnection, rows: str, count: int, order: str, target: Path, data_folder: Path
) -> None:
    """`rows` is a query with `count` rows. `order` lists two or more of its columns."""
    pieces = -(-count // PIECE_ROWS)
    if pieces == 1:
        db.execute(f"COPY (FROM ({rows}) ORDER BY {order}) TO {quote(target)} ({_COMPACT})")
        return
    size = min(pieces * _SAMPLES_A_PIECE, count)
    db.execute(_TAKE_SAMPLE.format(rows=rows, order=order, size=size))
    places = [1 + n * size // pieces for n in range(1, pieces)]
    cuts = [f"({order}) >= getvariable('sample')[{place}]" for place in places]
    names = [f"{n}.parquet" for n in range(pieces)]
    with staging(data_folder) as folder:
        for name, lower, upper in zip(names, ["true", *cuts], [*cuts, "false"], strict=True):
            piece = f"FROM ({rows}) WHERE {lower} AND NOT ({upper}) ORDER BY {order}"
            db.execute(f"COPY ({piece}) TO {quote(folder / name)} (FORMAT parquet)")
        # One thread streams the rows. Several would keep them in memory, to keep them in order.
        with duckdb.connect(config={"threads": 1, "temp_directory": str(folder)}) as alone:
            alone.execute(f"COPY (FROM {scan(folder, names)}) TO {quote(target)} ({_COMPACT})")
