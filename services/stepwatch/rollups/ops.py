"""`rollup_ops`: traced work per run, op type and minute."""

FORGET = """
    DELETE FROM internal.rollup_ops
    WHERE window_end BETWEEN $first AND $last
      AND (job, run, window_end) IN (SELECT (job, run, window_end) FROM stale WHERE has_traces)"""

INSERT = """
    INSERT INTO internal.rollup_ops BY NAME
    SELECT * EXCLUDE (q), q[1] / 1e6 AS p50_ms, q[2] / 1e6 AS p95_ms, q[3] / 1e6 AS p99_ms
    FROM (
        SELECT job, run, op_type, window_end, count(*) AS calls,
               sum(duration_ns) / 1e6 AS total_ms,
               sum(duration_ns) FILTER (lane = 'host') / 1e6 AS host_ms,
               sum(duration_ns) FILTER (lane = 'kernel') / 1e6 AS kernel_ms,
               sum(duration_ns) FILTER (lane = 'copy') / 1e6 AS copy_ms,
               quantile_disc(duration_ns, [0.5, 0.95, 0.99]) AS q,
               max(duration_ns) / 1e6 AS max_ms,
               sum(allocated_bytes) AS allocated_bytes
        FROM (SELECT *, internal.minute_end(started_at) AS window_end FROM ops
              WHERE started_at >= $first - INTERVAL 1 MINUTE AND started_at < $last)
        SEMI JOIN (FROM stale WHERE has_traces) USING (job, run, window_end)
        GROUP BY ALL
    )"""
