-- A training worker's usual step, over its last hour. `own_ms` is `total_ms` less the wait for
-- other ranks.
CREATE TABLE internal.worker_paces (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    window_end TIMESTAMPTZ NOT NULL,
    total_ms DOUBLE,
    own_ms DOUBLE,
    gap_ms DOUBLE
);

-- As `run_paces`, for the main operation of a run that takes no steps.
CREATE TABLE internal.operation_paces (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    operation VARCHAR NOT NULL,
    window_end TIMESTAMPTZ NOT NULL,
    last_ended_at TIMESTAMPTZ NOT NULL,
    calls_per_second DOUBLE,
    p95_ms DOUBLE
);

-- A stale minute without flags has the next pass make its run's summaries, and nothing else. The
-- archive cannot be read here, so its runs are found by what is known of their workers.
INSERT INTO internal.stale_minutes BY NAME
SELECT job, run, worker, phase, max(window_end) AS window_end
FROM internal.rollup_latency GROUP BY ALL
UNION BY NAME
SELECT job, run, worker, phase, window_end
FROM internal.run_paces JOIN internal.workers USING (job, run) WHERE p95_ms > 10000
UNION BY NAME
SELECT job, run, worker, coalesce(window_end, internal.minute_end(last_seen_at)) AS window_end
FROM internal.workers
LEFT JOIN (SELECT job, run, max(window_end) AS window_end FROM internal.rollup_operations GROUP BY ALL)
    USING (job, run)
WHERE has_operations AND last_step_at IS NULL;
