"""One alert pass, all rules on, over 10,000 live workers that each have 2,000 steps behind them.

The rules work in their own process, as under a server. An argument gives another number of workers.
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from stepwatch.alerts.live import SAVE_EVERY_SECONDS, start_in_process
from stepwatch.alerts.process.handle import MODULE
from stepwatch.alerts.state_file import FILE_NAME
from tests.support.pipeline import Pipeline
from tests.support.processes import find_children

WORKERS, HISTORY, NEW, PASSES, TARGET_SECONDS = 10_000, 2_000, 10, 48, 10

# One worker in a hundred leaks, and one job in ten waits for its data in bursts. Ingest is not what
# is measured, so the rows are written directly.
ADD_STEPS = """
    CREATE OR REPLACE TEMP TABLE new AS
    SELECT 'job' || w // 100 AS job, 'run' AS run, (w % 100)::VARCHAR AS worker, 'train' AS phase,
           step, step + 1 AS step_id, to_timestamp({start} + step) AS started_at, w,
           {stop} AS batch
    FROM range({first}, {stop}) AS s (step), range({workers}) AS workers (w) ORDER BY step;
    INSERT INTO internal.steps BY NAME
    SELECT * EXCLUDE (w), 900 + hash(w, step) % 50 AS duration_ms, false AS traced,
           1 + hash(step, w) % 5 + (w // 100 % 10 = 0 AND step % 8 = 0)::INTEGER * 4000 AS gap_ms,
           hash(w, step, 1) % 50 AS sync_wait_ms
    FROM new;
    INSERT INTO internal.metrics BY NAME
    SELECT * EXCLUDE (w), 'loss' AS name, 1 / (step + 1) AS value FROM new WHERE step >= {history};
    INSERT INTO internal.step_memory BY NAME
    SELECT * EXCLUDE (w), 'host' AS allocator, 2 ** 36 AS limit_bytes,
           2 ** 32 + hash(w, step) % 9000000 + (w % 100 = 0)::INTEGER * step * 1e6 AS held_bytes,
           held_bytes + 2 ** 30 AS peak_bytes
    FROM new;
    CREATE OR REPLACE TEMP TABLE taken AS SELECT * REPLACE ({stop} AS batch) FROM internal.workers;
    DELETE FROM internal.workers;
    INSERT INTO internal.workers FROM taken"""
ADD_WORKERS = """
    INSERT INTO internal.workers BY NAME
    SELECT job, run, worker, min(started_at) AS started_at, now() AS last_seen_at,
           'running' AS status, now() AS heartbeat_at, now() AS last_step_at, true AS trains,
           now() AS heard_at, now() AS stepped_at
    FROM steps GROUP BY ALL"""


def main(workers=WORKERS):
    start = int(time.time()) - HISTORY
    step = HISTORY
    with tempfile.TemporaryDirectory() as folder, closing(Pipeline(Path(folder))) as pipeline:

        def add_steps(first, stop):
            with pipeline.store.transaction() as db:
                sizes = {"start": start, "workers": workers, "history": HISTORY}
                db.execute(ADD_STEPS.format(first=first, stop=stop, **sizes))

        def restart():
            pipeline.restart_alerts(start=start_in_process(pipeline.store))

        def timed(work):
            began = time.perf_counter()
            return work(), time.perf_counter() - began

        def catch_up():
            """The seconds of each pass, until no series waits."""
            passes, waiting = [], True
            while waiting:
                waiting, seconds = timed(lambda: pipeline.alerts.run_pass(datetime.now(UTC)))
                passes.append(seconds)
            return passes

        def advance(count=NEW):
            nonlocal step
            add_steps(step, step + count)
            step += count
            return catch_up()

        for first in range(0, HISTORY, 200):
            add_steps(first, first + 200)
        with pipeline.store.transaction() as db:
            db.execute(ADD_WORKERS)
            db.execute("UPDATE internal.judged SET batch = ?", [HISTORY])
        restart()
        cold = advance()
        steady = [seconds for _ in range(PASSES) for seconds in advance()]
        [rules] = find_children(None, MODULE)
        rules_mib = rules.memory_info().rss / 2**20
        _, saving = timed(pipeline.alerts.save)
        saved_mib = (Path(folder) / FILE_NAME).stat().st_size / 2**20
        restart()
        stopped = advance()
        # Killed just before the next save, at a step a second.
        advance(SAVE_EVERY_SECONDS - NEW)
        restart()
        killed = advance()
        firing = pipeline.tuples(
            "SELECT worker, count(*) FROM alerts WHERE state = 'firing' GROUP BY 1"
        )
    print(f"steady pass: mean {statistics.mean(steady):.2f} s, ", end="")
    print(f"median {statistics.median(steady):.1f} s, slowest {max(steady):.1f} s")
    print(f"the rules process: {rules_mib:.0f} MiB")
    print(f"saving the state: {saving:.1f} s, {saved_mib:.0f} MiB")
    restarts = {
        "state saved at the stop": stopped,
        f"state {SAVE_EVERY_SECONDS} steps old": killed,
        "no state": cold,
    }
    for name, passes in restarts.items():
        print(
            f"restart with {name}: first pass {passes[0]:.1f} s, slowest {max(passes):.1f} s, "
            f"caught up after {len(passes)} in {sum(passes):.1f} s"
        )
    assert firing == [("0", workers // 100)], firing
    return 0 if max(max(steady) + saving, *stopped, *killed, *cold) < TARGET_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
