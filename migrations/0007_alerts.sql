-- Ingest adds a row for each series that got steps from `since` on; the alert pass removes it.
CREATE TABLE internal.stale_series (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    phase VARCHAR NOT NULL,
    since TIMESTAMPTZ NOT NULL
);

-- Likewise for a run that got a NaN or an infinity, in the step that started at `bad_at`, or got
-- graphs or sources that may explain one.
CREATE TABLE internal.stale_debug (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    bad_at TIMESTAMPTZ
);

-- One row. All that was published before caught_up_at is stored, and intake has been up without a
-- break from listening_since.
CREATE TABLE internal.progress (
    caught_up_at TIMESTAMPTZ NOT NULL,
    listening_since TIMESTAMPTZ NOT NULL
);

CREATE TABLE alerts (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR,
    phase VARCHAR,
    allocator VARCHAR,
    rule VARCHAR NOT NULL,
    state VARCHAR NOT NULL,
    pending_at TIMESTAMPTZ NOT NULL,
    fired_at TIMESTAMPTZ,
    fired_step BIGINT,
    resolved_at TIMESTAMPTZ,
    resolved_step BIGINT,
    onset_step BIGINT,
    bytes_per_step DOUBLE,
    bytes_per_hour DOUBLE,
    limit_at TIMESTAMPTZ,
    limit_earliest_at TIMESTAMPTZ,
    limit_latest_at TIMESTAMPTZ,
    other_workers BIGINT,
    cause VARCHAR,
    summary VARCHAR NOT NULL
);

-- The four names are globs.
CREATE TABLE silences (
    id VARCHAR NOT NULL,
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    rule VARCHAR NOT NULL,
    created_at TIMESTAMPTZ NOT NULL,
    ends_at TIMESTAMPTZ NOT NULL,
    reason VARCHAR
);
