"""Each run's latest pace, and its memory in a few dozen points, for the list of runs."""

from duckdb import DuckDBPyConnection

from stepwatch.rollups.windows import Bounds

MOST_POINTS = 64

# The minute before is read too, for the workers that have no step in the newest one yet.
# Without gaps, the pace is by the clock, and so counts the time spent in other phases too.
_PACES = """
    CREATE TEMP TABLE paces AS
    WITH latest AS (
        FROM rollup_latency SEMI JOIN (FROM stale WHERE has_steps) USING (job, run)
        WHERE window_minutes = 5 AND window_end BETWEEN $first - INTERVAL 1 MINUTE AND $last
        QUALIFY window_end = max(window_end) OVER (PARTITION BY job, run, worker, phase)
    ), timed AS (
        SELECT *, epoch(least(window_end, last_step_at))
                  - epoch(greatest(window_end - INTERVAL 5 MINUTE, started_at)) AS seconds
        FROM latest JOIN internal.workers USING (job, run, worker)
    )
    SELECT job, run, phase, max(window_end) AS window_end,
           median(coalesce(timed.steps_per_second, if(seconds > 0, steps / seconds, NULL)))
               AS steps_per_second,
           max(p95_ms) AS p95_ms
    FROM timed GROUP BY ALL"""
_SAVE_PACES = """
    DELETE FROM internal.run_paces AS old USING paces AS new
    WHERE old.job = new.job AND old.run = new.run AND old.phase = new.phase
      AND old.window_end <= new.window_end;
    INSERT INTO internal.run_paces FROM paces
    ANTI JOIN internal.run_paces USING (job, run, phase)"""

# A slot is a power of two of microseconds. As a run grows, old slots therefore merge whole, and
# since only the highest peak is kept, a step may be counted twice.
_CURVES = f"""
    CREATE TEMP TABLE curves AS
    WITH slots AS (
        SELECT job, run, (2 ** ceil(log2(1 + (epoch_us(max(last_seen_at))
                          - epoch_us(min(started_at))) / {MOST_POINTS})))::BIGINT AS slot
        FROM internal.workers SEMI JOIN (FROM stale WHERE has_memory) USING (job, run) GROUP BY ALL
    ), readings AS (
        SELECT job, run, allocator, epoch_us(started_at) AS at_micros, peak_bytes, limit_bytes
        FROM step_memory
        WHERE started_at >= $first - INTERVAL 1 MINUTE AND started_at < $last
          AND peak_bytes IS NOT NULL
        UNION ALL
        SELECT job, run, allocator, unnest(points, recursive := true)
        FROM internal.run_curves SEMI JOIN slots USING (job, run)
    ), points AS (
        SELECT job, run, allocator, at_micros // slot * slot AS slot_at,
               max(peak_bytes) AS peak_bytes, arg_max(limit_bytes, peak_bytes) AS limit_bytes
        FROM readings JOIN slots USING (job, run) GROUP BY ALL
    )
    SELECT job, run, allocator, list_sort(list({{'at_micros': slot_at, 'peak_bytes': peak_bytes,
                                                'limit_bytes': limit_bytes}})) AS points
    FROM points GROUP BY ALL"""
_SAVE_CURVES = """
    DELETE FROM internal.run_curves WHERE (job, run) IN (SELECT (job, run) FROM curves);
    INSERT INTO internal.run_curves FROM curves"""


def refresh_run_summaries(db: DuckDBPyConnection, bounds: Bounds) -> None:
    """For the runs in `stale`, whose `rollup_latency` must be up to date."""
    for find, save in ((_PACES, _SAVE_PACES), (_CURVES, _SAVE_CURVES)):
        db.execute(find, bounds)
        db.execute(save)
