from datetime import UTC, datetime, timedelta

import duckdb

from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.store.archive import catalog
from stepwatch.store.archive.retention import Ages, Retention
from stepwatch.store.migrate import migrate, read_migrations
from stepwatch.wire.envelope import Origin
from stepwatch.wire.times import YEAR_2000_MICROS
from stepwatch.wire.v1.step_stats_pb2 import RunMetadata
from tests.support.logs import make_log, send_log
from tests.support.pipeline import make_step
from tests.support.programs import DATA

STATS = RunMetadata.FromString((DATA / "cnn_bfc-train-step1.pb").read_bytes()).step_stats
AGES = Ages(2, 14, delete_detail=30, delete_steps=365)
SUMMARIES = ("runs", "steps", "step_memory", "rollup_latency", "rollup_memory")


def send_undated(pipeline, run):
    steps = [
        make_step(n, peak_bytes=100, duration_nanos=10**6, started_at_micros=YEAR_2000_MICROS + n)
        for n in range(20)
    ]
    pipeline.send_steps(steps, Origin("job", run, "0"))
    pipeline.send_trace(STATS, steps[0], origin=Origin("job", run, "0"))
    refresh_rollups(pipeline.store)


def test_rows_with_no_date_are_as_old_as_their_import(pipeline):
    for run in ("earlier", "later"):
        send_undated(pipeline, run)
    with pipeline.store.transaction() as db:
        db.execute(
            "UPDATE internal.workers SET stored_at = stored_at - INTERVAL 100 DAY "
            "WHERE run = 'earlier'"
        )

    def kept_after(days):
        # The second pass finds the job's rollups corrected.
        for _ in range(2):
            Retention(pipeline.store).run(AGES, datetime.now(UTC) + timedelta(days=days))
            refresh_rollups(pipeline.store)
        detail, *summaries = (
            {run for (run,) in pipeline.tuples(f"SELECT run FROM {table}")}
            for table in ("ops", *SUMMARIES)
        )
        assert all(runs == summaries[0] for runs in summaries)
        counted = pipeline.value("SELECT sum(steps) FROM rollup_jobs WHERE window_minutes = 1")
        return detail, summaries[0], counted

    assert kept_after(0) == ({"later"}, {"earlier", "later"}, 40)
    assert kept_after(32) == (set(), {"earlier", "later"}, 40)
    assert kept_after(364) == (set(), {"later"}, 20)
    assert kept_after(367) == (set(), set(), None)
    assert not list((pipeline.store.folder / catalog.FOLDER_NAME).rglob("*.parquet"))


def test_a_scheduled_pass_leaves_an_old_log_until_the_rules_have_read_it(pipeline):
    send_log(pipeline, make_log(range(1000, 3000, 2)))
    retention, now = Retention(pipeline.store), datetime.now(UTC)
    assert not retention.run(AGES, now, waits_for_rules=True)["step_memory"]
    pipeline.evaluate()
    assert pipeline.tuples("SELECT rule, state FROM alerts") == [("memory_growth", "firing")]
    assert retention.run(AGES, now, waits_for_rules=True)["step_memory"] == 1000


def test_an_undated_run_that_an_early_release_stored_is_as_old_as_the_upgrade():
    with duckdb.connect() as db:
        migrate(db, read_migrations()[:10])
        db.execute(
            "INSERT INTO internal.workers (job, run, worker, started_at, last_seen_at) "
            "VALUES ('job', 'run', '0', '2000-01-01', '2000-01-02')"
        )
        migrate(db, read_migrations())
        age = "SELECT epoch(now() - stored_at) FROM internal.workers"
        assert 0 <= db.execute(age).fetchall()[0][0] < 600
