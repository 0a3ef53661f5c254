"""`rollup_metrics`: logged numbers per series, name and minute."""

from duckdb import DuckDBPyConnection

from stepwatch.rollups.windows import SERIES, Bounds

# Steps change `per_second`, and may come after their numbers.
_CHANGED = f"SELECT {SERIES}, window_end FROM stale WHERE has_metrics OR has_steps"
_LOGGED = """
    SELECT *, internal.minute_end(started_at) AS window_end FROM internal.all_metrics
    WHERE started_at >= $first - INTERVAL 1 MINUTE AND started_at < $last"""

_FORGET = f"""
    DELETE FROM internal.rollup_metrics
    WHERE window_end BETWEEN $first AND $last
      AND ({SERIES}, window_end) IN (SELECT ({SERIES}, window_end) FROM ({_CHANGED}))"""

_INSERT = f"""
    INSERT INTO internal.rollup_metrics BY NAME
    WITH logged AS (
        SELECT *, if(isfinite(value), value, NULL) AS finite,
               name IN ('samples', 'tokens') AND step IS NOT NULL AND isfinite(value) AS is_work
        FROM ({_LOGGED}) SEMI JOIN ({_CHANGED}) USING ({SERIES}, window_end)
    ), figures AS (
        SELECT {SERIES}, name, window_end, count(*) AS count,
               count(*) - count(finite) AS non_finite, sum(finite) AS sum, avg(finite) AS mean,
               min(finite) AS min, max(finite) AS max,
               arg_max(value, (started_at, batch, place)) AS last,
               sum(value) FILTER (is_work) / count(DISTINCT step_id) FILTER (is_work) AS per_step
        FROM logged GROUP BY ALL
    ), paces AS (
        SELECT {SERIES}, window_end, steps_per_second FROM rollup_latency
        WHERE window_minutes = 1 AND window_end BETWEEN $first AND $last
    )
    SELECT * EXCLUDE (per_step, steps_per_second), per_step * steps_per_second AS per_second
    FROM figures LEFT JOIN paces USING ({SERIES}, window_end)"""


def refresh_metrics(db: DuckDBPyConnection, bounds: Bounds) -> None:
    """For the minutes in `stale`, whose `rollup_latency` must be up to date."""
    if db.execute(f"{_LOGGED} LIMIT 1", bounds).fetchall():
        db.execute(_FORGET, bounds)
        db.execute(_INSERT, bounds)
