"""`rollup_operations`: timed operations per run, name and minute."""

_CHANGED = "SELECT job, run, window_end FROM stale WHERE has_operations"

FORGET = f"""
    DELETE FROM internal.rollup_operations
    WHERE window_end BETWEEN $first AND $last
      AND (job, run, window_end) IN (SELECT (job, run, window_end) FROM ({_CHANGED}))"""

INSERT = f"""
    INSERT INTO internal.rollup_operations BY NAME
    SELECT * EXCLUDE (q), q[1] AS p50_ms, q[2] AS p95_ms, q[3] AS p99_ms
    FROM (
        SELECT job, run, operation, window_end, count(*) AS calls, sum(duration_ms) AS total_ms,
               quantile_disc(duration_ms, [0.5, 0.95, 0.99]) AS q, max(duration_ms) AS max_ms,
               nullif(max(memory_after), 0) AS max_memory_bytes,
               nullif(max(gpu_memory_used), 0) AS max_gpu_bytes
        FROM (SELECT *, internal.minute_end(started_at) AS window_end FROM operations
              WHERE started_at >= $first - INTERVAL 1 MINUTE AND started_at < $last)
        SEMI JOIN ({_CHANGED}) USING (job, run, window_end)
        GROUP BY ALL
    )"""
