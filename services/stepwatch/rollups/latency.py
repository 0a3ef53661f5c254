"""`rollup_latency` and `rollup_jobs`: exact figures over each window's own steps."""

from collections.abc import Iterator
from datetime import datetime

from duckdb import DuckDBPyConnection

from stepwatch.rollups.windows import COVERED, JOB, MINUTE_ROWS, SERIES

# Exact percentiles hold their inputs in memory, so long windows go about this many steps at a time.
CHUNK_STEPS = 10_000_000

_FIGURES = f"""
    SELECT * EXCLUDE (q), q[1] AS p50_ms, q[2] AS p95_ms, q[3] AS p99_ms
    FROM (
        SELECT {{keys}}, window_minutes, window_end, count(*) AS steps,
               avg(duration_ms) AS mean_ms, max(duration_ms) AS max_ms,
               quantile_disc(duration_ms, [0.5, 0.95, 0.99]) AS q
        FROM (SELECT *, internal.minute_end(started_at) AS minute FROM steps
              WHERE started_at >= $since AND started_at < $until)
        JOIN ({COVERED.format(windows="chunk")}) USING ({{keys}}, minute)
        GROUP BY ALL
    )"""

_LATENCY_MINUTES = MINUTE_ROWS.format(table="rollup_latency")

_PLAN = f"""
    CREATE OR REPLACE TEMP TABLE plan AS
    SELECT * EXCLUDE (weight),
           sum(weight) OVER (ORDER BY window_end, {{keys}}, window_minutes) // $steps AS number
    FROM (
        SELECT {{keys}}, window_minutes, window_end, sum(steps) AS weight
        FROM ({COVERED.format(windows="windows")})
        JOIN ({_LATENCY_MINUTES}) USING ({{keys}}, minute)
        WHERE window_minutes >= $shortest
        GROUP BY ALL
    )"""

_INSERT_SERIES = f"INSERT INTO internal.rollup_latency BY NAME {_FIGURES.format(keys=SERIES)}"

_INSERT_JOBS = f"""
    INSERT INTO internal.rollup_jobs BY NAME
    WITH covered AS ({COVERED.format(windows="chunk")}),
    workers AS (
        SELECT {JOB}, window_minutes, window_end, count(DISTINCT (run, worker)) AS workers
        FROM covered JOIN ({_LATENCY_MINUTES}) USING ({JOB}, minute)
        GROUP BY ALL
    ),
    allocators AS (
        SELECT {JOB}, window_minutes, window_end, allocator, max(max_peak_bytes) AS peak
        FROM covered JOIN ({MINUTE_ROWS.format(table="rollup_memory")}) USING ({JOB}, minute)
        GROUP BY ALL
    ),
    peaks AS (
        SELECT {JOB}, window_minutes, window_end,
               map_from_entries(list((allocator, peak) ORDER BY allocator)) AS peaks
        FROM allocators GROUP BY ALL
    )
    SELECT * EXCLUDE (peaks), coalesce(peaks, MAP {{}}) AS max_peak_bytes
    FROM ({_FIGURES.format(keys=JOB)})
    JOIN workers USING ({JOB}, window_minutes, window_end)
    LEFT JOIN peaks USING ({JOB}, window_minutes, window_end)"""

_SPAN = "SELECT min(window_end - to_minutes(window_minutes)), max(window_end) FROM chunk"

Bounds = dict[str, datetime]


def insert_series(db: DuckDBPyConnection, bounds: Bounds) -> None:
    """Fill the series' `windows`. Single minutes go first, as they weigh the longer windows."""
    db.execute("CREATE OR REPLACE TEMP TABLE chunk AS FROM windows WHERE window_minutes = 1")
    db.execute(_INSERT_SERIES, _span(db))
    for span in _chunks(db, SERIES, 5, bounds):
        db.execute(_INSERT_SERIES, span)


def insert_jobs(db: DuckDBPyConnection, bounds: Bounds) -> None:
    """Fill the jobs' `windows`. The series' rollups must be up to date."""
    for span in _chunks(db, JOB, 1, bounds):
        db.execute(_INSERT_JOBS, bounds | span)


def _chunks(db: DuckDBPyConnection, keys: str, shortest: int, bounds: Bounds) -> Iterator[Bounds]:
    db.execute(_PLAN.format(keys=keys), {**bounds, "steps": CHUNK_STEPS, "shortest": shortest})
    for (number,) in db.execute("SELECT DISTINCT number FROM plan ORDER BY ALL").fetchall():
        db.execute("CREATE OR REPLACE TEMP TABLE chunk AS FROM plan WHERE number = ?", [number])
        yield _span(db)


def _span(db: DuckDBPyConnection) -> Bounds:
    [(since, until)] = db.execute(_SPAN).fetchall()
    return {"since": since, "until": until}
