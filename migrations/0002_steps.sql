-- The heartbeat columns are NULL for a worker that sends none, such as an import.
CREATE TABLE internal.workers (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    started_at TIMESTAMPTZ NOT NULL,
    last_seen_at TIMESTAMPTZ NOT NULL,
    heartbeat_at TIMESTAMPTZ,
    status VARCHAR,
    tags MAP(VARCHAR, VARCHAR),
    error VARCHAR,
    -- When its latest step ended, and that step's number and length.
    last_step_at TIMESTAMPTZ,
    last_step BIGINT,
    last_step_ms DOUBLE,
    trains BOOLEAN,
    has_operations BOOLEAN
);

CREATE VIEW runs AS
SELECT
    job,
    run,
    CASE
        WHEN bool_or(status = 'failed') THEN 'failed'
        WHEN bool_or(status = 'running') THEN 'running'
        WHEN bool_or(status = 'lost') THEN 'lost'
        ELSE 'finished'
    END AS status,
    min(started_at) AS started_at,
    max(last_seen_at) AS last_seen_at,
    count(*) AS workers,
    coalesce(arg_min(tags, worker) FILTER (cardinality(tags) > 0), MAP {}) AS tags,
    arg_min(error, heartbeat_at) AS error
FROM internal.workers
GROUP BY job, run;

CREATE TABLE internal.steps (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    phase VARCHAR NOT NULL,
    step BIGINT,
    step_id BIGINT NOT NULL,
    started_at TIMESTAMPTZ NOT NULL,
    duration_ms DOUBLE,
    traced BOOLEAN NOT NULL
);

CREATE TABLE internal.step_memory (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    phase VARCHAR NOT NULL,
    step BIGINT,
    step_id BIGINT NOT NULL,
    started_at TIMESTAMPTZ NOT NULL,
    allocator VARCHAR NOT NULL,
    peak_bytes BIGINT,
    held_bytes BIGINT,
    limit_bytes BIGINT,
    method VARCHAR
);
