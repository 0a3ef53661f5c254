-- Each report of a failure, by the process or by its parent. A restart takes over the worker's row,
-- but not these. They are apart from `internal.deaths`, whose rows the rules rewrite.
CREATE TABLE internal.failures (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    process_started_at TIMESTAMPTZ,
    heartbeat_at TIMESTAMPTZ NOT NULL,
    exit_code INTEGER,
    traceback VARCHAR
);

INSERT INTO internal.failures
SELECT job, run, worker, process_started_at, heartbeat_at, exit_code, traceback
FROM internal.workers WHERE status = 'failed' AND heartbeat_at IS NOT NULL;
