"""One alert pass, all rules on, over 10,000 live workers that each have 2,000 steps behind them."""

import statistics
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from tests.support.pipeline import Pipeline

WORKERS, HISTORY, NEW, PASSES, TARGET_SECONDS = 10_000, 2_000, 10, 8, 10

# One worker in a hundred leaks. Ingest is not what is measured, so the rows are written directly.
ADD_STEPS = """
    CREATE OR REPLACE TEMP TABLE new AS
    SELECT 'job' || w // 100 AS job, 'run' AS run, (w % 100)::VARCHAR AS worker, 'train' AS phase,
           step, step + 1 AS step_id, to_timestamp({start} + step) AS started_at, w
    FROM range({first}, {stop}) AS s (step), range({workers}) AS workers (w) ORDER BY step;
    INSERT INTO steps BY NAME
    SELECT * EXCLUDE (w), 900 + hash(w, step) % 50 AS duration_ms, false AS traced FROM new;
    INSERT INTO step_memory BY NAME
    SELECT * EXCLUDE (w), 'host' AS allocator, 2 ** 36 AS limit_bytes,
           2 ** 32 + hash(w, step) % 9000000 + (w % 100 = 0)::INTEGER * step * 1e6 AS held_bytes,
           held_bytes + 2 ** 30 AS peak_bytes
    FROM new;
    INSERT INTO internal.stale_series
    SELECT job, run, worker, phase, max(started_at) - to_seconds({new} - 1) FROM new GROUP BY ALL"""
ADD_WORKERS = """
    INSERT INTO internal.workers BY NAME
    SELECT job, run, worker, min(started_at) AS started_at, now() AS last_seen_at,
           'running' AS status, now() AS heartbeat_at, now() AS last_step_at, true AS trains
    FROM steps GROUP BY ALL"""


def main():
    start = int(time.time()) - HISTORY
    with tempfile.TemporaryDirectory() as folder, closing(Pipeline(Path(folder))) as pipeline:

        def add_steps(first, stop):
            with pipeline.store.transaction() as db:
                sizes = {"start": start, "workers": WORKERS, "new": NEW}
                db.execute(ADD_STEPS.format(first=first, stop=stop, **sizes))

        def timed_pass():
            began = time.perf_counter()
            pipeline.judge(datetime.now(UTC))
            return time.perf_counter() - began

        for first in range(0, HISTORY, 200):
            add_steps(first, first + 200)
        with pipeline.store.transaction() as db:
            db.execute(ADD_WORKERS)
            db.execute("DELETE FROM internal.stale_series WHERE since < ?", [_last(start)])
        cold = timed_pass()
        passes = []
        for first in range(HISTORY, HISTORY + PASSES * NEW, NEW):
            add_steps(first, first + NEW)
            passes.append(timed_pass())
        firing = pipeline.tuples(
            "SELECT worker, count(*) FROM alerts WHERE state = 'firing' GROUP BY 1"
        )
    print(f"first pass after a restart: {cold:.1f} s")
    print(f"later passes: median {statistics.median(passes):.1f} s, slowest {max(passes):.1f} s")
    assert firing == [("0", WORKERS // 100)], firing
    return 0 if max(passes) < TARGET_SECONDS else 1


def _last(start):
    return datetime.fromtimestamp(start + HISTORY - NEW, UTC)


if __name__ == "__main__":
    sys.exit(main())
