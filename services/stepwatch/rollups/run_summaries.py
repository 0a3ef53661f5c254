"""The latest paces, and memory in a few dozen points, for the lists of runs and of hosts."""

from duckdb import DuckDBPyConnection

from stepwatch.rollups.windows import MINUTE_ROWS, SERIES, Bounds

MOST_POINTS = 64

# Five minutes hold too few steps of this length for their count to give a rate.
_LONG_STEP_MS = 10_000

# The minute before is read too, for the workers that have no step in the newest one yet, and the
# hour after, whose figures a late step changes.
_LATEST = """
    CREATE TEMP TABLE latest AS
    FROM rollup_latency SEMI JOIN stale USING (job, run)
    WHERE window_minutes = 5
      AND window_end BETWEEN $first - INTERVAL 1 MINUTE AND $last + INTERVAL 59 MINUTE
    QUALIFY window_end = max(window_end) OVER (PARTITION BY job, run, worker, phase)"""
_LAST_HOUR = f"""
    FROM ({MINUTE_ROWS.format(table="rollup_latency")})
    JOIN (SELECT {SERIES}, window_end FROM latest WHERE {{condition}}) USING ({SERIES})
    WHERE minute > window_end - INTERVAL 60 MINUTE"""

# Without gaps, the pace is by the clock, and so counts the time spent in other phases too.
_PACES = f"""
    WITH long_steps AS (
        SELECT {SERIES}, sum(steps) AS hour_steps, min(minute) AS first_minute
        {_LAST_HOUR.format(condition=f"steps_per_second IS NULL AND mean_ms > {_LONG_STEP_MS}")}
        GROUP BY ALL
    ), timed AS (
        SELECT *, epoch(least(window_end, last_step_at))
                  - epoch(greatest(window_end - INTERVAL 5 MINUTE, started_at)) AS seconds,
               least(epoch(window_end) + max_ms / 1000, epoch(last_step_at))
               - if(internal.minute_end(started_at) = first_minute,
                    epoch(started_at), epoch(first_minute) - 30) AS hour_seconds
        FROM latest JOIN internal.workers USING (job, run, worker)
        LEFT JOIN long_steps USING ({SERIES})
    )
    SELECT job, run, phase, max(window_end) AS window_end,
           median(coalesce(timed.steps_per_second, CASE
               WHEN hour_steps = 1 THEN 1000 / mean_ms
               WHEN hour_steps > 1 THEN hour_steps / greatest(hour_seconds, max_ms / 1000)
               WHEN seconds > 0 THEN steps / seconds END)) AS steps_per_second,
           max(p95_ms) AS p95_ms
    FROM timed GROUP BY ALL"""

# The median minute leaves out warm-up and checkpoints. Waits have only a mean, so it is taken from
# the steps' mean, which the same long waits have raised.
_WORKER_PACES = f"""
    SELECT job, run, worker, window_end,
           quantile_disc(p50_ms + coalesce(usual_gap_ms, 0), 0.5) AS total_ms,
           quantile_disc(coalesce(mean_ms - mean_sync_wait_ms, p50_ms)
                         + coalesce(usual_gap_ms, 0), 0.5) AS own_ms,
           quantile_disc(usual_gap_ms, 0.5) AS gap_ms
    {_LAST_HOUR.format(condition="phase = 'train'")} GROUP BY ALL"""

_SERVICES = """
    SELECT job, run FROM internal.workers SEMI JOIN stale USING (job, run)
    GROUP BY ALL HAVING bool_or(has_operations) AND max(last_step_at) IS NULL"""
# Nested operations would count a request several times, so one name stands for the run: the most
# frequent of the outermost. The rollups have neither parents nor percentiles of five minutes.
_OPERATION_PACES = f"""
    WITH recent AS (
        SELECT job, run, worker, operation, parent, started_at, ended_at, duration_ms,
               internal.minute_end(max(started_at) OVER (PARTITION BY job, run)) AS window_end
        FROM operations SEMI JOIN ({_SERVICES}) USING (job, run)
        WHERE started_at >= $first - INTERVAL 6 MINUTE AND started_at < $last + INTERVAL 4 MINUTE
        QUALIFY started_at >= window_end - INTERVAL 5 MINUTE
    ), counted AS (
        SELECT job, run, worker, operation, window_end, count(*) AS calls,
               bool_or(parent IS NULL) AS is_outermost, max(ended_at) AS ended_at,
               quantile_disc(duration_ms, 0.95) AS p95_ms
        FROM recent GROUP BY ALL
    ), timed AS (
        SELECT *, epoch(max(ended_at) OVER (PARTITION BY job, run))
                  - epoch(greatest(window_end - INTERVAL 5 MINUTE, started_at)) AS seconds
        FROM counted JOIN internal.workers USING (job, run, worker)
    )
    SELECT job, run, operation, window_end, max(ended_at) AS last_ended_at,
           median(calls / greatest(seconds, 1)) AS calls_per_second, max(p95_ms) AS p95_ms
    FROM timed WHERE window_end >= $first - INTERVAL 1 MINUTE
    GROUP BY job, run, operation, window_end
    QUALIFY row_number() OVER (
        PARTITION BY job, run ORDER BY bool_or(is_outermost) DESC, sum(calls) DESC, operation
    ) = 1"""

_KEEP_NEWER = """
    DELETE FROM internal.{table} AS old USING new_{table} AS new
    WHERE {same} AND old.window_end <= new.window_end;
    INSERT INTO internal.{table} BY NAME
    FROM new_{table} AS new ANTI JOIN internal.{table} AS old ON {same}"""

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
    db.execute(_LATEST, bounds)
    _save_paces(db, bounds, "run_paces", ("job", "run", "phase"), _PACES)
    _save_paces(db, bounds, "worker_paces", ("job", "run", "worker"), _WORKER_PACES)
    if db.execute(f"{_SERVICES} LIMIT 1").fetchall():
        _save_paces(db, bounds, "operation_paces", ("job", "run"), _OPERATION_PACES)
    db.execute(_CURVES, bounds)
    db.execute(_SAVE_CURVES)


def _save_paces(
    db: DuckDBPyConnection, bounds: Bounds, table: str, keys: tuple[str, ...], find: str
) -> None:
    db.execute(f"CREATE TEMP TABLE new_{table} AS {find}", bounds)
    same = " AND ".join(f"old.{key} = new.{key}" for key in keys)
    db.execute(_KEEP_NEWER.format(table=table, same=same))
