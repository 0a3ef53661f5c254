"""Which rolling windows a change reaches, and which minutes each of them covers.

A rollup's `keys` are our own column names. Its 1-minute rows say in which minutes it has steps.
"""

from datetime import datetime

# The ends of a slice's `first` and `last` minutes.
Bounds = dict[str, datetime]

SERIES = "job, run, worker, phase"
JOB = "job, phase"

# Into `windows`: each window that ends at a minute with rows, and holds a changed minute.
FIND = """
    CREATE OR REPLACE TEMP TABLE windows AS
    WITH changed AS (SELECT DISTINCT {keys}, window_end FROM stale WHERE {changed}),
    minutes AS (
        SELECT {keys}, window_end FROM stale WHERE {filled}
        UNION
        SELECT {keys}, window_end FROM {table}
        WHERE window_minutes = 1 AND window_end BETWEEN $first AND $last + INTERVAL 59 MINUTE
    )
    SELECT {keys}, window_minutes, minutes.window_end, row_number() OVER () AS number
    FROM minutes
    ASOF JOIN changed USING ({keys}, window_end)
    CROSS JOIN (VALUES (1), (5), (60)) AS lengths (window_minutes)
    WHERE minutes.window_end < changed.window_end + to_minutes(window_minutes)"""

FORGET = """
    DELETE FROM internal.{table}
    WHERE window_end BETWEEN $first AND $last + INTERVAL 59 MINUTE
      AND ({keys}, window_minutes, window_end) IN
          (SELECT ({keys}, window_minutes, window_end) FROM windows)"""

# One row per window and minute in it, so that steps find their windows by an equality join.
COVERED = """
    SELECT *, window_end - to_minutes(unnest(range(window_minutes))) AS minute FROM {windows}"""

MINUTE_ROWS = """
    SELECT * EXCLUDE (window_minutes) RENAME (window_end AS minute) FROM {table}
    WHERE window_minutes = 1 AND window_end > $first - INTERVAL 60 MINUTE
      AND window_end < $last + INTERVAL 60 MINUTE"""
