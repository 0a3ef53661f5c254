CREATE TABLE internal.operations (
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    phase VARCHAR,
    step BIGINT,
    operation_id BIGINT NOT NULL,
    operation VARCHAR NOT NULL,
    parent VARCHAR,
    source VARCHAR,
    started_at TIMESTAMPTZ NOT NULL,
    ended_at TIMESTAMPTZ NOT NULL,
    duration_ms DOUBLE NOT NULL,
    memory_before BIGINT,
    memory_after BIGINT,
    memory_delta BIGINT,
    gpu_memory_used BIGINT,
    heap_delta BIGINT
);
