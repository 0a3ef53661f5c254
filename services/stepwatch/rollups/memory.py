"""`rollup_memory`: single minutes from the steps, and longer windows from those minutes."""

from stepwatch.rollups.windows import COVERED, MINUTE_ROWS, SERIES

INSERT_MINUTES = f"""
    INSERT INTO internal.rollup_memory BY NAME
    SELECT {SERIES}, allocator, 1 AS window_minutes, window_end, count(*) AS steps,
           count(peak_bytes) AS known_peaks, max(peak_bytes) AS max_peak_bytes,
           avg(peak_bytes) AS mean_peak_bytes, min(held_bytes) AS min_held_bytes
    FROM (SELECT *, internal.minute_end(started_at) AS window_end FROM step_memory
          WHERE started_at >= $first - INTERVAL 1 MINUTE AND started_at < $last)
    SEMI JOIN (FROM stale WHERE has_memory) USING ({SERIES}, window_end)
    GROUP BY ALL"""

INSERT_LONGER = f"""
    INSERT INTO internal.rollup_memory BY NAME
    SELECT {SERIES}, allocator, window_minutes, window_end, sum(steps) AS steps,
           sum(known_peaks) AS known_peaks, max(max_peak_bytes) AS max_peak_bytes,
           sum(mean_peak_bytes * known_peaks) / nullif(sum(known_peaks), 0) AS mean_peak_bytes,
           min(min_held_bytes) AS min_held_bytes
    FROM ({COVERED.format(windows="windows")})
    JOIN ({MINUTE_ROWS.format(table="rollup_memory")}) USING ({SERIES}, minute)
    WHERE window_minutes > 1
    GROUP BY {SERIES}, allocator, window_minutes, window_end
    HAVING max(minute) = window_end"""
