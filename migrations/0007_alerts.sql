-- Ingest adds a row for each series that changed; the alert pass removes it.
CREATE TABLE internal.stale_series (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    phase VARCHAR NOT NULL
);

-- Likewise for a run that got a NaN or an infinity, in the step that started at `bad_at`, or got
-- graphs or sources that may explain one.
CREATE TABLE internal.stale_debug (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    bad_at TIMESTAMPTZ
);

CREATE TABLE alerts (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR,
    phase VARCHAR,
    allocator VARCHAR,
    rule VARCHAR NOT NULL,
    state VARCHAR NOT NULL,
    fired_at TIMESTAMPTZ,
    fired_step BIGINT,
    resolved_at TIMESTAMPTZ,
    resolved_step BIGINT,
    onset_step BIGINT,
    bytes_per_step DOUBLE,
    limit_at TIMESTAMPTZ,
    summary VARCHAR NOT NULL
);
