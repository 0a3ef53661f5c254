from contextlib import closing

import duckdb
import pyarrow.parquet as pq
import pytest

from stepwatch.store.archive import sorted_parquet
from stepwatch.store.archive.sorted_parquet import write_sorted
from stepwatch.store.database import Store


@pytest.mark.parametrize("count", [1, 10, 11, 95])
def test_pieces_keep_every_row_and_the_order_among_nulls_and_ties(tmp_path, monkeypatch, count):
    monkeypatch.setattr(sorted_parquet, "PIECE_ROWS", 10)
    rows = f"""
        SELECT nullif(hash(n) % 3, 0)::VARCHAR AS a, nullif(hash(-n) % 2, 0) AS b, n
        FROM range({count}) AS numbers (n)"""
    folder = tmp_path / "it's [a]*"
    folder.mkdir()
    with closing(Store(folder)) as store, store.transaction() as db:
        target = folder / "archive" / "sorted.parquet"
        target.parent.mkdir(exist_ok=True)
        write_sorted(db, rows, count, "a, b", target, folder)
        expected = db.execute(f"SELECT a, b FROM ({rows}) ORDER BY a, b").fetchall()
    written = pq.read_table(target).to_pylist()
    assert [(row["a"], row["b"]) for row in written] == expected
    assert sorted(row["n"] for row in written) == list(range(count))
    assert list(folder.rglob("*.parquet")) == [target]


def test_rows_that_outweigh_the_memory_limit_are_sorted_without_spilling(tmp_path, monkeypatch):
    monkeypatch.setattr(sorted_parquet, "PIECE_ROWS", 20_000)
    rows = "SELECT hash(n) AS a, n, repeat('x', 1000) AS text FROM range(200000) AS numbers (n)"
    config = {"memory_limit": "128MiB", "threads": 2, "temp_directory": ""}
    with duckdb.connect(config=config) as db:
        write_sorted(db, rows, 200_000, "a, n", tmp_path / "sorted.parquet", tmp_path)
        with pytest.raises(duckdb.OutOfMemoryException):
            db.execute(f"COPY (FROM ({rows}) ORDER BY a, n) TO 'whole.parquet'")
    keys = pq.read_table(tmp_path / "sorted.parquet", columns=["a"])["a"].to_pylist()
    assert (len(set(keys)), keys) == (200_000, sorted(keys))


def test_little_memory_means_few_threads(tmp_path):
    with closing(Store(tmp_path, 128)) as store, store.cursor() as db:
        assert db.execute("SELECT current_setting('threads')").fetchall() == [(1,)]
