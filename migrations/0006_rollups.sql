-- Ingest adds a row for each minute in which a series changed; the rollup pass removes it.
CREATE TABLE internal.stale_minutes (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    phase VARCHAR,
    window_end TIMESTAMPTZ NOT NULL,
    has_steps BOOLEAN NOT NULL DEFAULT false,
    has_memory BOOLEAN NOT NULL DEFAULT false,
    has_traces BOOLEAN NOT NULL DEFAULT false,
    has_operations BOOLEAN NOT NULL DEFAULT false
);

CREATE MACRO internal.minute_end(moment) AS
make_timestamptz((epoch_us(moment) // 60000000 + 1) * 60000000);

CREATE TABLE internal.rollup_latency (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    phase VARCHAR NOT NULL,
    window_minutes INTEGER NOT NULL,
    window_end TIMESTAMPTZ NOT NULL,
    steps BIGINT NOT NULL,
    mean_ms DOUBLE,
    p50_ms DOUBLE,
    p95_ms DOUBLE,
    p99_ms DOUBLE,
    max_ms DOUBLE,
    -- Only of a single minute. rollups/latency.py makes longer windows from it.
    histogram STRUCT(ms DOUBLE, steps BIGINT)[]
);

CREATE TABLE internal.rollup_memory (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    phase VARCHAR NOT NULL,
    allocator VARCHAR NOT NULL,
    window_minutes INTEGER NOT NULL,
    window_end TIMESTAMPTZ NOT NULL,
    steps BIGINT NOT NULL,
    known_peaks BIGINT NOT NULL,
    max_peak_bytes BIGINT,
    mean_peak_bytes DOUBLE,
    min_held_bytes BIGINT
);

CREATE TABLE internal.rollup_jobs (
    job VARCHAR NOT NULL,
    phase VARCHAR NOT NULL,
    window_minutes INTEGER NOT NULL,
    window_end TIMESTAMPTZ NOT NULL,
    workers BIGINT NOT NULL,
    steps BIGINT NOT NULL,
    mean_ms DOUBLE,
    p50_ms DOUBLE,
    p95_ms DOUBLE,
    p99_ms DOUBLE,
    max_ms DOUBLE,
    max_peak_bytes MAP(VARCHAR, BIGINT) NOT NULL
);

CREATE TABLE internal.rollup_ops (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    op_type VARCHAR,
    window_end TIMESTAMPTZ NOT NULL,
    calls BIGINT NOT NULL,
    total_ms DOUBLE,
    host_ms DOUBLE,
    kernel_ms DOUBLE,
    copy_ms DOUBLE,
    p50_ms DOUBLE,
    p95_ms DOUBLE,
    p99_ms DOUBLE,
    max_ms DOUBLE,
    allocated_bytes DOUBLE
);

CREATE TABLE internal.rollup_operations (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    operation VARCHAR NOT NULL,
    window_end TIMESTAMPTZ NOT NULL,
    calls BIGINT NOT NULL,
    total_ms DOUBLE,
    p50_ms DOUBLE,
    p95_ms DOUBLE,
    p99_ms DOUBLE,
    max_ms DOUBLE,
    max_memory_bytes BIGINT,
    max_gpu_bytes BIGINT
);

-- A run at a glance, so that listing runs costs the same however long they are. `window_end` is that
-- of the five minutes which the figures cover.
CREATE TABLE internal.run_paces (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    phase VARCHAR NOT NULL,
    window_end TIMESTAMPTZ NOT NULL,
    steps_per_second DOUBLE,
    p95_ms DOUBLE
);

-- The highest peak, over all workers, in each of a few dozen slots of the whole run.
CREATE TABLE internal.run_curves (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    allocator VARCHAR NOT NULL,
    points STRUCT(at_micros BIGINT, peak_bytes BIGINT, limit_bytes BIGINT)[] NOT NULL
);
