import platform
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import duckdb
import numpy as np
import psutil
import pyarrow as pa
import pytest

from stepwatch.errors import UnavailableError
from stepwatch.store.database import Store, append

CACHE = """
    SELECT memory_usage_bytes >> 20, temporary_storage_bytes, current_setting('memory_limit')
    FROM duckdb_memory() WHERE tag = 'BASE_TABLE'"""


def test_open_transaction_does_not_keep_appended_rows(pipeline):
    numbers = np.arange(1000)
    alive = weakref.ref(numbers)
    with pipeline.store.transaction() as db:
        db.execute("CREATE TEMP TABLE numbers (n BIGINT)")
        append(db, "numbers", pa.table({"n": numbers}))
        del numbers
        assert alive() is None
        assert db.execute("SELECT sum(n) FROM numbers").fetchall() == [(499_500,)]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A store with twice the cache that it keeps, which is always due for a trim."""
    monkeypatch.setattr("stepwatch.store.database._TRIM_SECONDS", 0)
    with closing(Store(tmp_path, memory_mb=128)) as store:
        with store.cursor() as db:
            db.execute("CREATE TABLE noise AS SELECT hash(range) AS n FROM range(8000000)")
            db.execute("CHECKPOINT; SELECT sum(n) FROM noise").fetchall()
            assert db.execute(CACHE).fetchone()[0] >= 60
        yield store


def test_cache_is_trimmed_to_a_quarter_of_the_limit_beside_an_open_transaction(cached):
    with cached.transaction() as db:
        total = db.execute("SELECT sum(n) FROM noise").fetchall()
        cached.trim_cache()
        assert db.execute(CACHE).fetchone() == (pytest.approx(32, abs=2), 0, "128.0 MiB")
        assert db.execute("SELECT sum(n) FROM noise").fetchall() == total
    with cached.cursor() as db, pytest.raises(duckdb.InvalidInputException, match="locked"):
        db.execute("SET allowed_configs = ['enable_external_access']")


def test_trimming_waits_while_much_memory_is_at_work(cached):
    with cached.cursor() as db:
        db.execute("CREATE TEMP TABLE work AS SELECT hash(range) FROM range(3000000)")
        cached.trim_cache()
        assert db.execute(CACHE).fetchone()[0] >= 60
    cached.trim_cache()
    with cached.cursor() as db:
        assert db.execute(CACHE).fetchone()[0] <= 34


def test_trimming_fails_no_query_beside_it(cached):
    def ask():
        with cached.cursor() as db:
            query = "SELECT count(DISTINCT n % 1000000), sum(n) FROM noise"
            return {db.execute(query).fetchone() for _ in range(4)}

    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(ask)
        while not answers.done():
            cached.trim_cache()
    assert len(answers.result()) == 1


def test_failed_trim_is_not_tried_again_at_once(cached, monkeypatch):
    monkeypatch.setattr("stepwatch.store.database._TRIM_SECONDS", 3600)
    cached.close()
    with pytest.raises(UnavailableError, match="closed"):
        cached.trim_cache()
    cached.trim_cache()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps them")
def test_trimming_gives_back_free_pages_from_the_middle_of_the_heap(tmp_path, monkeypatch):
    monkeypatch.setattr("stepwatch.store.database._TRIM_SECONDS", 0)
    with closing(Store(tmp_path)) as store:
        store.trim_cache()
        pieces = [b"x" * 2**16 for _ in range(1600)]
        del pieces[::2]
        before = psutil.Process().memory_info().rss
        store.trim_cache()
        assert before - psutil.Process().memory_info().rss > len(pieces) * 2**16 / 2
