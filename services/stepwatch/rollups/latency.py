"""`rollup_latency` and `rollup_jobs`, from a histogram of each series' minute.

A bucket is 1% wide, and stands for its steps by the longest of them. So a percentile is a real
step's duration, less than 1% above the exact one, and no window reads its steps again.
"""

from duckdb import DuckDBPyConnection

from stepwatch.rollups.windows import COVERED, JOB, MINUTE_ROWS, SERIES, Bounds

_BUCKET = "floor(ln(ms + 1e-12) / ln(1.01))::INTEGER"
_MINUTES = MINUTE_ROWS.format(table="internal.all_latency")
_COVERED = COVERED.format(windows="windows")

# From `entries`, which has for each window's `number` some counts of steps, with their longest and
# their mean duration. Steps of unknown duration have a bucket of their own.
_FIGURES = f"""
    buckets AS (
        SELECT number, max(ms) AS ms, sum(steps)::BIGINT AS steps, sum(steps * mean_ms) AS total_ms
        FROM entries GROUP BY number, {_BUCKET}
    ), ranked AS (
        SELECT *, sum(steps) OVER (PARTITION BY number ORDER BY ms) * 100 AS rank,
               sum(steps) FILTER (ms IS NOT NULL) OVER (PARTITION BY number) AS timed
        FROM buckets
    ), figures AS (
        SELECT number, sum(steps) AS steps, max(ms) AS max_ms,
               sum(total_ms) FILTER (ms IS NOT NULL) / max(timed) AS mean_ms,
               min(ms) FILTER (rank >= 50 * timed) AS p50_ms,
               min(ms) FILTER (rank >= 95 * timed) AS p95_ms,
               min(ms) FILTER (rank >= 99 * timed) AS p99_ms,
               list({{'ms': ms, 'steps': steps}} ORDER BY ms) AS histogram
        FROM ranked GROUP BY number
    )"""

_STEPS = f"""
    (SELECT *, internal.minute_end(started_at) AS window_end FROM steps
     WHERE started_at >= $first - INTERVAL 1 MINUTE AND started_at < $last)
    JOIN (FROM windows WHERE window_minutes = 1) USING ({SERIES}, window_end)"""
_SERIES_MINUTES = f"""
    ({_COVERED} WHERE window_minutes > 1) JOIN ({_MINUTES}) USING ({SERIES}, minute)"""
_JOB_MINUTES = f"({_COVERED}) JOIN ({_MINUTES}) USING ({JOB}, minute)"

_SINGLE = f"""
    WITH entries AS (
        SELECT number, duration_ms AS ms, 1 AS steps, duration_ms AS mean_ms FROM {_STEPS}
    ), {_FIGURES}
    FROM figures JOIN windows USING (number)"""

_LONGER = f"""
    WITH entries AS (
        SELECT number, mean_ms, unnest(histogram, recursive := true) FROM {_SERIES_MINUTES}
    ), {_FIGURES}
    SELECT * EXCLUDE (histogram) FROM figures JOIN windows USING (number)"""

_JOBS = f"""
    WITH entries AS (
        SELECT number, mean_ms, unnest(histogram, recursive := true) FROM {_JOB_MINUTES}
    ), {_FIGURES},
    workers AS (
        SELECT number, count(DISTINCT (run, worker)) AS workers FROM {_JOB_MINUTES} GROUP BY ALL
    ), allocators AS (
        SELECT number, allocator, max(max_peak_bytes) AS peak
        FROM ({_COVERED}) JOIN ({MINUTE_ROWS.format(table="rollup_memory")}) USING ({JOB}, minute)
        GROUP BY ALL
    ), peaks AS (
        SELECT number, map_from_entries(list((allocator, peak) ORDER BY allocator)) AS peaks
        FROM allocators GROUP BY ALL
    )
    SELECT * EXCLUDE (histogram, peaks), coalesce(peaks, MAP {{}}) AS max_peak_bytes
    FROM figures JOIN windows USING (number) JOIN workers USING (number)
    LEFT JOIN peaks USING (number)"""

# Gaps and sync waits have no histogram. Where there are none, a pass does not pay for them.
_HAS_WAITS = f"""
    (SELECT 1 FROM ({_MINUTES}) WHERE known_gaps IS NOT NULL OR known_waits IS NOT NULL LIMIT 1)
    UNION ALL
    (SELECT 1 FROM steps WHERE started_at >= $first - INTERVAL 1 MINUTE AND started_at < $last
                           AND (gap_ms IS NOT NULL OR sync_wait_ms IS NOT NULL) LIMIT 1)"""
_WAITS_OF_STEPS = f"""
    SELECT number, nullif(count(gap_ms), 0) AS known_gaps, avg(gap_ms) AS mean_gap_ms,
           quantile_disc(gap_ms, 0.5) AS usual_gap_ms, max(gap_ms) AS max_gap_ms,
           nullif(count(sync_wait_ms), 0) AS known_waits, avg(sync_wait_ms) AS mean_sync_wait_ms
    FROM {_STEPS} GROUP BY number"""
_WAITS_OF_MINUTES = """
    SELECT number, sum(known_gaps) AS known_gaps,
           sum(known_gaps * mean_gap_ms) / sum(known_gaps) AS mean_gap_ms,
           quantile_disc(usual_gap_ms, 0.5) AS usual_gap_ms, max(max_gap_ms) AS max_gap_ms,
           sum(known_waits) AS known_waits,
           sum(known_waits * mean_sync_wait_ms) / sum(known_waits) AS mean_sync_wait_ms
    FROM {} GROUP BY number"""


def has_waits(db: DuckDBPyConnection, bounds: Bounds) -> bool:
    """Whether a gap or a sync wait may lie in a window that the slice reaches."""
    return bool(db.execute(_HAS_WAITS, bounds).fetchall())


def insert_series(db: DuckDBPyConnection, bounds: Bounds, with_waits: bool) -> None:
    """Fill the series' `windows`. Single minutes go first, as the longer are made of them."""
    longer_waits = _WAITS_OF_MINUTES.format(_SERIES_MINUTES)
    for rows, waits in ((_SINGLE, _WAITS_OF_STEPS), (_LONGER, longer_waits)):
        db.execute(_compose("rollup_latency", rows, waits if with_waits else None), bounds)


def insert_jobs(db: DuckDBPyConnection, bounds: Bounds, with_waits: bool) -> None:
    """Fill the jobs' `windows`. The series' rollups must be up to date."""
    waits = _WAITS_OF_MINUTES.format(_JOB_MINUTES)
    db.execute(_compose("rollup_jobs", _JOBS, waits if with_waits else None), bounds)


def _compose(table: str, rows: str, waits: str | None) -> str:
    joined = f"LEFT JOIN ({waits}) USING (number)" if waits else ""
    return f"INSERT INTO internal.{table} BY NAME SELECT * EXCLUDE (number) FROM ({rows}) {joined}"
