ALTER TABLE internal.steps ADD COLUMN gap_ms DOUBLE;
ALTER TABLE internal.steps ADD COLUMN sync_wait_ms DOUBLE;
CREATE OR REPLACE VIEW archive.steps AS FROM internal.steps WHERE false;
CREATE OR REPLACE VIEW internal.all_steps AS
FROM internal.steps UNION ALL BY NAME FROM archive.steps;
CREATE OR REPLACE VIEW steps AS SELECT * EXCLUDE (batch) FROM internal.all_steps;

-- `batch` is as in `internal.steps`. With `place`, the row's position in its batch, it gives the
-- order of the numbers that were logged in one step.
CREATE TABLE internal.metrics (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    phase VARCHAR NOT NULL,
    step BIGINT,
    step_id BIGINT NOT NULL,
    started_at TIMESTAMPTZ NOT NULL,
    name VARCHAR NOT NULL,
    value DOUBLE NOT NULL,
    batch BIGINT,
    place INTEGER
);
CREATE VIEW archive.metrics AS FROM internal.metrics WHERE false;
CREATE VIEW internal.all_metrics AS FROM internal.metrics UNION ALL BY NAME FROM archive.metrics;
CREATE VIEW metrics AS SELECT * EXCLUDE (batch, place) FROM internal.all_metrics;

CREATE TABLE internal.utilization (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    started_at TIMESTAMPTZ NOT NULL,
    device VARCHAR NOT NULL,
    percent DOUBLE NOT NULL
);
CREATE VIEW archive.utilization AS FROM internal.utilization WHERE false;
CREATE VIEW utilization AS FROM internal.utilization UNION ALL BY NAME FROM archive.utilization;

ALTER TABLE internal.workers ADD COLUMN command VARCHAR;
ALTER TABLE internal.workers ADD COLUMN git_commit VARCHAR;
ALTER TABLE internal.workers ADD COLUMN gpu_model VARCHAR;
CREATE OR REPLACE VIEW workers AS
SELECT job, run, worker, status, host, pid, command, git_commit, gpu_model,
       coalesce(tags, MAP {}) AS tags, started_at, last_seen_at, exit_code, signal, error, traceback
FROM internal.workers;

-- A process fails once, though both it and its parent may report that.
ALTER TABLE internal.deaths ADD COLUMN process_started_at TIMESTAMPTZ;

ALTER TABLE internal.stale_minutes ADD COLUMN has_metrics BOOLEAN DEFAULT false;

-- These are NULL in a window that has no gaps, or no waits.
ALTER TABLE internal.rollup_latency ADD COLUMN known_gaps BIGINT;
ALTER TABLE internal.rollup_latency ADD COLUMN mean_gap_ms DOUBLE;
ALTER TABLE internal.rollup_latency ADD COLUMN usual_gap_ms DOUBLE;
ALTER TABLE internal.rollup_latency ADD COLUMN max_gap_ms DOUBLE;
ALTER TABLE internal.rollup_latency ADD COLUMN known_waits BIGINT;
ALTER TABLE internal.rollup_latency ADD COLUMN mean_sync_wait_ms DOUBLE;
ALTER TABLE internal.rollup_jobs ADD COLUMN known_gaps BIGINT;
ALTER TABLE internal.rollup_jobs ADD COLUMN mean_gap_ms DOUBLE;
ALTER TABLE internal.rollup_jobs ADD COLUMN usual_gap_ms DOUBLE;
ALTER TABLE internal.rollup_jobs ADD COLUMN max_gap_ms DOUBLE;
ALTER TABLE internal.rollup_jobs ADD COLUMN known_waits BIGINT;
ALTER TABLE internal.rollup_jobs ADD COLUMN mean_sync_wait_ms DOUBLE;

-- A process's first step has no gap. Where many more have none, steps overlap, and their lengths
-- do not give their rate.
CREATE MACRO internal.steps_per_second(steps, workers, known_gaps, mean_ms, mean_gap_ms) AS
CASE
    WHEN known_gaps >= least(steps - workers, 0.95 * steps)
    THEN 1000 / nullif(mean_ms + mean_gap_ms, 0)
END;

CREATE OR REPLACE VIEW archive.rollup_latency AS FROM internal.rollup_latency WHERE false;
CREATE OR REPLACE VIEW internal.all_latency AS
FROM internal.rollup_latency UNION ALL BY NAME FROM archive.rollup_latency;
CREATE OR REPLACE VIEW rollup_latency AS
SELECT * EXCLUDE (histogram, known_waits) REPLACE (coalesce(known_gaps, 0) AS known_gaps),
       internal.steps_per_second(steps, 1, known_gaps, mean_ms, mean_gap_ms) AS steps_per_second
FROM internal.all_latency;

CREATE OR REPLACE VIEW archive.rollup_jobs AS FROM internal.rollup_jobs WHERE false;
CREATE OR REPLACE VIEW rollup_jobs AS
SELECT * EXCLUDE (known_waits) REPLACE (coalesce(known_gaps, 0) AS known_gaps),
       internal.steps_per_second(steps, workers, known_gaps, mean_ms, mean_gap_ms)
           AS steps_per_second
FROM (FROM internal.rollup_jobs UNION ALL BY NAME FROM archive.rollup_jobs);

CREATE TABLE internal.rollup_metrics (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    phase VARCHAR NOT NULL,
    name VARCHAR NOT NULL,
    window_end TIMESTAMPTZ NOT NULL,
    count BIGINT NOT NULL,
    non_finite BIGINT NOT NULL,
    sum DOUBLE,
    mean DOUBLE,
    min DOUBLE,
    max DOUBLE,
    last DOUBLE NOT NULL,
    per_second DOUBLE
);
CREATE VIEW archive.rollup_metrics AS FROM internal.rollup_metrics WHERE false;
CREATE VIEW rollup_metrics AS
FROM internal.rollup_metrics UNION ALL BY NAME FROM archive.rollup_metrics;
