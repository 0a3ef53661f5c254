"""A query process must answer as the store itself does."""

from contextlib import closing
from datetime import timedelta
from random import Random

import pytest

from stepwatch.queries.guard import Limits, run_query
from stepwatch.queries.messages import Scan
from stepwatch.queries.snapshot import Snapshot
from stepwatch.queries.stream import Stream
from stepwatch.store.archive.retention import Ages, Retention
from tests.support.history import END, START, fill_history
from tests.support.pipeline import Pipeline

LIMITS = Limits(seconds=120, rows=100_000)
# More rows than two batches of a scan hold, with awkward values.
ADD_STEPS = """
    INSERT INTO internal.steps BY NAME
    SELECT 'odd' AS job, ['a', 'A', 'it''s', '', 'é', 'a' || chr(0) || 'b', '\\'][n % 7 + 1] AS run,
           (n % 5)::VARCHAR AS worker, 'train' AS phase, if(n % 11 = 0, NULL, n - 50) AS step,
           n AS step_id, $start + to_microseconds(n * 7001) AS started_at, n % 3 = 0 AS traced,
           ['0', '-0.0', 'nan', 'inf', '-inf', NULL, '0.1', '0.30000000000000004', '1e-320',
            '123456.78901234567'][n % 10 + 1]::DOUBLE AS duration_ms
    FROM range($count) AS numbers (n)"""
TEXTS = ["'a'", "'A'", "'it''s'", "''", "'é'", "'a' || chr(0) || 'b'", "'\\'", "'tuesday'"]
FLOATS = ["0", "-0.0", "nan", "inf", "-inf", "0.1", "0.30000000000000004", "1e-320", "120"]
VALUES = {
    "run": TEXTS,
    "run COLLATE nocase": TEXTS,
    "step": ["-50", "0", "7", "2.5", "70000", "9223372036854775807", "1e30"],
    "traced": ["true", "false"],
    "duration_ms": [f"'{text}'::DOUBLE" for text in [*FLOATS, "123456.78901234567"]],
    "started_at": [
        "TIMESTAMPTZ '2027-01-15 13:40:00.007001+05:30'",
        "TIMESTAMP '2027-01-15 03:12:00' AT TIME ZONE 'America/New_York'",
        "TIMESTAMP '2027-01-15 08:00:00.007001'",
        "DATE '2027-01-15'",
        "TIMESTAMPTZ 'infinity'",
        "TIMESTAMPTZ '-infinity'",
        "TIMESTAMPTZ '0044-03-15 (BC) 12:00:00+00'",
        "TIMESTAMPTZ '20000-01-01 00:00:00+00'",
    ],
}


@pytest.fixture(scope="module")
def both_tiers(tmp_path_factory):
    with closing(Pipeline(tmp_path_factory.mktemp("both_tiers"))) as pipeline:
        fill_history(pipeline)
        Retention(pipeline.store).run(Ages(0, 0), START + timedelta(minutes=5))
        add_steps(pipeline, 150_000)
        assert pipeline.value("SELECT count(*) FROM archive.steps")
        yield pipeline


def add_steps(pipeline, count):
    with pipeline.store.cursor() as db:
        db.execute(ADD_STEPS, {"start": START, "count": count})


def assert_same(pipeline, sql):
    def written(table):
        return table.schema, sorted(map(repr, table.to_pylist()))

    with pipeline.store.cursor() as db:
        expected = db.sql(sql).to_arrow_table()
    assert written(run_query(pipeline.store, sql, {}, LIMITS).table) == written(expected), sql
    return expected.num_rows


def make_filter(random, depth=2):
    if depth and random.random() < 0.6:
        left, right = make_filter(random, depth - 1), make_filter(random, depth - 1)
        return random.choice([f"({left} AND {right})", f"({left} OR {right})", f"NOT ({left})"])
    column = random.choice(list(VALUES))
    a, b, c = (f"({value})" for value in random.choices([*VALUES[column] * 3, "NULL"], k=3))
    tests = [f"{op} {a}" for op in ("=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM")]
    tests += ["IS NULL", "IS NOT NULL", f"BETWEEN {a} AND {b}"]
    tests += [f"IN ({a}, {b}, {c})", f"NOT IN ({a}, {b})"]
    return f"({column}) {random.choice(tests)}"


def test_random_filters_keep_the_same_rows(both_tiers):
    random = Random(0)
    for _ in range(120):
        where = make_filter(random)
        assert_same(both_tiers, f"SELECT count(*), sum(step_id) FROM steps WHERE {where}")


def test_every_table_and_view_has_the_same_types_and_rows(both_tiers):
    names = both_tiers.tuples("SELECT table_schema, table_name FROM information_schema.tables")
    counts = [
        assert_same(both_tiers, f"FROM {schema}.{name}")
        for schema, name in names
        if schema != "archive" and name not in ("steps", "all_steps")
    ]
    assert sum(map(bool, counts)) > 40


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*), sum(b.step) FROM steps a JOIN steps b ON a.step_id = b.step_id + 1",
        """SELECT count(*) FILTER (a.step_id = b.step_id)
           FROM internal.steps a POSITIONAL JOIN internal.steps b""",
        """SELECT sum(step) FROM (
               (SELECT step FROM internal.steps LIMIT 3) UNION ALL SELECT step FROM steps)""",
        """WITH RECURSIVE r (n) AS (
               SELECT 1::BIGINT UNION ALL
               SELECT step + 1 FROM r JOIN steps ON step = n AND job = 'odd' WHERE n < 4)
           FROM r""",
        "SELECT run, (SELECT count(*) FROM steps WHERE steps.run = runs.run) FROM runs",
        "SELECT step_id FROM steps ORDER BY started_at DESC, step_id LIMIT 5 OFFSET 2",
        "SELECT worker, tags FROM workers WHERE tags['team'] = 'vision'",
        "SELECT node, stack FROM op_sources WHERE stack[1].line > 0",
        "SELECT ptr, shape FROM node_outputs WHERE ptr > 9223372036854775808",
        "SELECT op_type, count(*) FROM ops WHERE run = 'tuesday' GROUP BY ALL",
        "SELECT started_at::VARCHAR, hour(started_at) FROM runs",
        "DESCRIBE alerts",
        "DESCRIBE steps",
        'SELECT column_name, "null" FROM (DESCRIBE SELECT job, worker FROM internal.workers)',
        "FROM pragma_table_info('silences')",
        "SHOW TABLES",
        "SHOW ALL TABLES",
        "WITH names AS (SHOW TABLES FROM internal) FROM names",
        "FROM information_schema.tables",
        "FROM information_schema.columns",
        "SELECT table_name, column_name, comment FROM duckdb_columns() WHERE NOT internal",
        "SELECT relname, nspname FROM pg_class JOIN pg_namespace n ON relnamespace = n.oid",
        "SELECT current_database(), internal.minute_end(TIMESTAMPTZ '2030-01-01 00:00:01Z')",
    ],
)
def test_query_has_the_same_answer(both_tiers, sql):
    assert assert_same(both_tiers, sql)


def test_traces_have_the_same_rows_when_the_store_joins_them(both_tiers):
    tables = [
        "ops",
        "node_stats",
        "node_outputs",
        "node_memory",
        "node_references",
        "trace_devices",
    ]
    assert sum(assert_same(both_tiers, f"FROM {name} WHERE run = 'tuesday'") for name in tables)


def test_joins_of_the_store_can_be_read_side_by_side(pipeline):
    fill_history(pipeline)
    with pipeline.store.cursor() as db:
        db.execute(
            """INSERT INTO internal.nodes
               SELECT nodes.* REPLACE (range AS node_index)
               FROM (FROM internal.nodes LIMIT 1) AS nodes, range(200000)"""
        )
    side = "(SELECT node_index FROM internal.named_nodes WHERE run = 'tuesday')"
    sums = "count(*), sum(a.node_index), sum(b.node_index)"
    assert_same(pipeline, f"SELECT {sums} FROM {side} a POSITIONAL JOIN {side} b")
    assert not list(pipeline.store.folder.glob("staging/*/*"))


def test_limit_ends_a_scan_early(both_tiers, monkeypatch):
    scans, read = [], Snapshot.read
    monkeypatch.setattr(Snapshot, "read", lambda *given: scans.append(given[1]) or read(*given))
    assert_same(both_tiers, "SELECT count(run) FROM (FROM steps WHERE step >= 0 LIMIT 5)")
    assert all('"step" >=' in scan.sql and "duration_ms" not in scan.sql for scan in scans)
    assert 0 < len(scans) < 3


def test_interrupted_scan_finds_its_place_after_a_checkpoint_has_renumbered_rows(pipeline):
    add_steps(pipeline, 400_000)
    with pipeline.store.cursor() as db, pipeline.store.cursor() as writer:
        writer.execute("CHECKPOINT; DELETE FROM internal.steps WHERE step_id % 10 > 0")
        snapshot, found, is_last = Snapshot(pipeline.store, db), [], False
        while not is_last:
            scan = Scan("SELECT step_id FROM internal.steps", len(found), 15_000)
            batch, is_last = snapshot.read(scan)
            found += batch["step_id"].to_pylist()
            assert snapshot.read(Scan("FROM range(1)", 0, 10))[1]
            writer.execute("CHECKPOINT")
    assert found == list(range(0, 400_000, 10))


def test_later_scans_see_the_snapshot_though_its_rows_and_files_are_replaced(pipeline):
    fill_history(pipeline)
    retention, count = Retention(pipeline.store), pipeline.value("SELECT count(*) FROM steps")
    retention.run(Ages(0, 0), START + timedelta(minutes=2))
    files = set(pipeline.store.folder.glob("archive/steps/*/*"))
    sql = "SELECT NULL AS run FROM range(3000000) UNION ALL SELECT run FROM steps"
    with closing(Stream(pipeline.store, sql, {}, LIMITS)) as stream:
        retention.run(Ages(0, 0), END + timedelta(days=2))
        assert sum(len(batch) - batch["run"].null_count for batch in stream) == count
    retention.run(Ages(0, 0), END + timedelta(days=2))
    assert files
    assert not any(file.exists() for file in files)
    assert run_query(pipeline.store, "FROM steps", {}, LIMITS).table.num_rows == count
