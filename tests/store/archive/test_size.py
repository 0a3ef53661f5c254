from datetime import UTC, datetime, timedelta

import pytest

from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.archive.size import KEPT
from tests.support.pipeline import START_MICROS, make_step
from tests.support.snapshot import read_everything

START = datetime.fromtimestamp(START_MICROS / 1e6, UTC)
HOUR = timedelta(hours=1)
HOURS, ROWS_AN_HOUR = 10, 50_000
END = START + HOURS * HOUR
FILL = f"""
    INSERT INTO internal.steps BY NAME
    SELECT 'bulk' AS job, 'run' AS run, '0' AS worker, 'train' AS phase, range AS step,
           (hash(range) >> 1)::BIGINT AS step_id, hash(range + 1) / 1e18 AS duration_ms,
           make_timestamptz({START_MICROS} + range * {3_600_000_000 // ROWS_AN_HOUR}) AS started_at,
           false AS traced, 1 AS batch
    FROM range({HOURS * ROWS_AN_HOUR})"""


def retain(pipeline, mb, now=END):
    ages = Ages(2, 14, archive_after_mb=mb)
    return Retention(pipeline.store, readers_seconds=0).run(ages, now)


def measure_mb(pipeline):
    return pipeline.value("SELECT used_blocks * block_size >> 20 FROM pragma_database_size()")


@pytest.fixture
def full_mb(pipeline):
    """Fills the store with ten hours of steps."""
    with pipeline.store.cursor() as db:
        db.execute(f"{FILL}; CHECKPOINT")
    return measure_mb(pipeline)


def test_oldest_rows_move_until_the_store_is_within_its_size(pipeline, full_mb):
    assert retain(pipeline, full_mb + 1) == {}
    moved = retain(pipeline, full_mb - 1)["steps"]
    assert 1 / 4 < moved / (HOURS * ROWS_AN_HOUR) < 1 / 2
    assert pipeline.value("SELECT min(step) FROM internal.steps") == moved
    assert pipeline.value("SELECT count(*) FROM steps") == HOURS * ROWS_AN_HOUR
    assert pipeline.value("SELECT count(*) FROM internal.archive_files") == 1
    assert measure_mb(pipeline) < full_mb - 1
    assert retain(pipeline, full_mb - 1) == {}


def test_room_that_an_open_query_holds_makes_no_more_rows_move(pipeline, full_mb):
    with pipeline.store.transaction() as reader:
        reader.execute("SELECT count(*) FROM steps").fetchall()
        assert retain(pipeline, full_mb - 1)
        assert retain(pipeline, full_mb - 1) == {}


def test_last_hours_of_a_backlog_stay_whatever_the_size(pipeline, full_mb):
    retain(pipeline, 1, END + 24 * HOUR)
    oldest = pipeline.value("SELECT min(started_at) FROM internal.steps")
    assert KEPT <= END - oldest < KEPT + HOUR


def test_rows_wait_for_the_rules_and_then_read_the_same(pipeline):
    with pipeline.store.cursor() as db:
        db.execute("CREATE TABLE internal.other (n) AS SELECT hash(range) FROM range(300_000)")
        db.execute("CHECKPOINT")
    pipeline.send_steps([make_step(n, n * 600, 100) for n in range(6 * HOURS)])
    refresh_rollups(pipeline.store)
    archived = "SELECT count(*) FROM archive.step_memory"
    assert "rollup_latency" in retain(pipeline, 1)
    assert pipeline.value(archived) == 0
    pipeline.evaluate(END)
    before = read_everything(pipeline.store)
    retain(pipeline, 1)
    assert pipeline.value(archived) > 0
    assert read_everything(pipeline.store) == before


def test_store_that_stays_too_large_makes_few_files_and_brings_none_back(pipeline, full_mb):
    retain(pipeline, 1)
    archived = []
    for n in range(12):
        now = END + n * HOUR / 12
        pipeline.send_steps([make_step(n, (now - START).total_seconds())])
        refresh_rollups(pipeline.store)
        archived.append(retain(pipeline, 1, now)["steps"])
    assert [rows for rows in archived if rows] == [ROWS_AN_HOUR // 4] * 4
    assert pipeline.value("SELECT count(*) FROM internal.archive_files") == 2
