import random
from contextlib import closing

import duckdb
import pytest

from stepwatch.errors import BadInputError, StepwatchError
from stepwatch.store.database import FILE_NAME, Store
from stepwatch.store.migrate import Migration, migrate, read_migrations


def change(folder, sql):
    Store(folder).close()
    with duckdb.connect(folder / FILE_NAME) as db:
        # As after a crash: the change is still in the log, which a careless open would fold in.
        db.execute(f"PRAGMA disable_checkpoint_on_shutdown; {sql}")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_migrations_are_numbered_without_gaps():
    versions = [migration.version for migration in read_migrations()]
    assert versions == list(range(1, len(versions) + 1))


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("INSERT INTO internal.migrations VALUES (999, 'x', 'x', now())", "a newer release"),
        (
            "UPDATE internal.migrations SET checksum = 'x' WHERE version = 2",
            "0002_steps has changed",
        ),
        ("DROP TABLE internal.migrations", "not a Stepwatch store"),
    ],
)
def test_foreign_file_is_refused_untouched(tmp_path, sql, reason):
    change(tmp_path, sql)
    before = contents(tmp_path)
    with pytest.raises(BadInputError, match=reason):
        Store(tmp_path)
    assert contents(tmp_path) == before


def test_file_that_is_no_database_is_refused_untouched(tmp_path):
    (tmp_path / FILE_NAME).write_text("notes\n" * 5000)
    with pytest.raises(StepwatchError, match="cannot open"):
        Store(tmp_path)
    assert contents(tmp_path) == {FILE_NAME: b"notes\n" * 5000}


def test_failed_migration_leaves_nothing_and_can_be_run_again():
    first = Migration(1, "first", "CREATE TABLE a (x INT)")
    with duckdb.connect() as db:
        with pytest.raises(duckdb.Error):
            migrate(db, [first, Migration(2, "bad", "CREATE TABLE b (x INT); SELECT error('no')")])
        assert db.execute("SHOW TABLES").fetchall() == [("a",)]
        migrate(db, [first, Migration(2, "good", "CREATE TABLE b (x INT)")])
        assert db.execute("SHOW TABLES").fetchall() == [("a",), ("b",)]


def test_dead_letters_keep_their_bytes_when_they_are_put_in_pieces(tmp_path):
    noise = random.Random(1)
    contents = [noise.randbytes(size) for size in (0, 1, 15_000, 15_001, 900_001)] + [b"a"] * 2
    with duckdb.connect(tmp_path / FILE_NAME) as db:
        migrate(db, read_migrations()[:9])
        insert = "INSERT INTO dead_letters VALUES ('t', 0, 7, '2030-01-01', 'bad', ?)"
        db.executemany(insert, [[content] for content in contents])
    with closing(Store(tmp_path, memory_mb=256)) as store, store.cursor() as db:
        stored = db.execute("SELECT bytes FROM dead_letters").fetchall()
        assert sorted(content for (content,) in stored) == sorted(contents)
        assert db.execute("SELECT current_setting('memory_limit')").fetchall() == [("256.0 MiB",)]


def test_every_public_table_and_column_has_a_comment(tmp_path):
    Store(tmp_path).close()
    with closing(Store(tmp_path)) as store, store.cursor() as db:
        comments = db.execute(
            """SELECT name, comment FROM (
                   SELECT *, table_name AS name FROM duckdb_tables()
                   UNION ALL BY NAME SELECT *, view_name AS name FROM duckdb_views()
                   UNION ALL BY NAME
                   SELECT *, table_name || '.' || column_name AS name FROM duckdb_columns()
               ) WHERE database_name = current_database() AND schema_name = 'main'
                 AND NOT internal"""
        ).fetchall()
    assert {"steps", "ops", "ops.lane"} <= dict(comments).keys()
    assert [name for name, comment in comments if not comment] == []


def test_failure_from_before_they_were_kept_apart_keeps_its_exit_code_and_traceback(tmp_path):
    with duckdb.connect(tmp_path / FILE_NAME) as db:
        migrate(db, read_migrations()[:13])
        db.execute(
            """INSERT INTO internal.workers BY NAME
               SELECT 'job' AS job, 'run' AS run, unnest(['0', '1']) AS worker, now() AS started_at,
                      now() AS last_seen_at, now() AS heartbeat_at, 'Traceback' AS traceback,
                      unnest(['failed', 'finished']) AS status, unnest([3, 0]) AS exit_code"""
        )
    with closing(Store(tmp_path)) as store, store.cursor() as db:
        failures = db.execute("SELECT worker, exit_code, traceback FROM internal.failures")
        assert failures.fetchall() == [("0", 3, "Traceback")]
