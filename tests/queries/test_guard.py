import pytest

from stepwatch.errors import BadInputError
from stepwatch.queries.guard import Limits, run_query
from stepwatch.store.render import plain_rows
from tests.support.pipeline import make_step

LIMITS = Limits(seconds=30, rows=1000)


def rows(pipeline, sql, **params):
    return plain_rows(run_query(pipeline.store, sql, params, LIMITS).table)


def test_nothing_but_reading_is_possible(pipeline, tmp_path, monkeypatch):
    pipeline.send_steps([make_step()])
    monkeypatch.chdir(pipeline.store.folder)
    (tmp_path / "secret.csv").write_text("a\n1\n")
    for sql in [
        "",
        "DELETE FROM steps",
        "COMMIT; DELETE FROM steps",
        "SELECT 1; SELECT 2",
        "WITH d AS (DELETE FROM steps RETURNING *) FROM d",
        "WITH c AS (COPY steps TO 'out.csv') FROM c",
        "EXPLAIN ANALYZE DELETE FROM steps",
        "CREATE TEMP TABLE t AS SELECT 1",
        "ATTACH 'other.db'",
        "SET threads = 1",
        "SET memory_limit = '100GB'",
        "INSTALL httpfs",
        "FROM checkpoint()",
        "SELECT (SELECT 1 FROM system.main.CHECKPOINT())",
        "FROM query('FROM checkpoint()')",
        "FROM read_blob('stepwatch.duckdb')",
        "FROM 'stepwatch.duckdb'",
        "FROM stepwatch.duckdb",
        "DESCRIBE 'stepwatch.duckdb'",
        f"FROM '{tmp_path}/secret.csv'",
        "FROM limits",
        "SELECT 1\0; DELETE FROM steps",
        "SELECT '\ud800'",
        "SELECT " + "(" * 5000 + "1" + ")" * 5000,
    ]:
        with pytest.raises(BadInputError) as refusal:
            rows(pipeline, sql)
        assert "\n" not in str(refusal.value)
    assert rows(pipeline, "SELECT count(*) FROM steps") == [[1]]
    assert not (pipeline.store.folder / "out.csv").exists()


def test_ordinary_queries_pass(pipeline):
    pipeline.send_steps([make_step(3)])
    for sql in [
        "select step from main.steps; -- a comment",
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 3) FROM r",
        "FROM range(2) UNION SELECT unnest([1])",
        "PIVOT steps ON phase IN ('train') USING count(*)",
        "DESCRIBE node_stats",
        "SUMMARIZE steps",
        "SHOW TABLES",
        "SHOW ALL TABLES",
        "FROM information_schema.columns",
        "SELECT 'DELETE FROM steps; a.csv'",
    ]:
        assert rows(pipeline, sql)


def test_parameters_are_values_and_never_sql(pipeline):
    text = "'; DELETE FROM steps; --"
    assert rows(pipeline, "SELECT $a, $b + 1", a=text, b=2) == [[text, 3]]
    with pytest.raises(BadInputError, match="a"):
        rows(pipeline, "SELECT $a")


@pytest.mark.parametrize(("count", "cut"), [(1000, False), (1001, True), (10**12, True)])
def test_cut_result_says_so(pipeline, count, cut):
    result = run_query(pipeline.store, f"FROM range({count})", {}, LIMITS)
    assert (result.table.num_rows, result.truncated) == (1000, cut)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT sum(hash(range)) FROM range(10000000000000)",
        "FROM range(10000000000000) WHERE range < 300000 OR hash(range) = 1",
    ],
)
def test_slow_query_is_stopped(pipeline, sql):
    with pytest.raises(BadInputError, match=r"limit of 0\.2 seconds"):
        run_query(pipeline.store, sql, {}, Limits(seconds=0.2, rows=10**6))
    assert rows(pipeline, "SELECT 1") == [[1]]


def test_values_come_out_as_json_can_hold_them(pipeline):
    sql = """SELECT sum(5), 1.5::DECIMAL(4, 1), 'nan'::DOUBLE, 'ab'::BLOB, MAP {'a': [1]},
                    TIMESTAMPTZ '2030-01-02 03:04:05+01', INTERVAL 90 SECOND, NULL"""
    assert rows(pipeline, sql) == [
        [5, 1.5, "nan", "YWI=", {"a": [1]}, "2030-01-02T02:04:05+00:00", "P0DT90S", None]
    ]
