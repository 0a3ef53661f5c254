-- A trace has thousands of rows, so they carry its id, and the views add the step's names. They
-- also carry the step's start, which costs no space and lets a scan skip other times. Naming the
-- compression of those two saves DuckDB from trying the others.

CREATE TABLE internal.traces (
    trace_id BIGINT NOT NULL,
    job VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    worker VARCHAR NOT NULL,
    phase VARCHAR NOT NULL,
    step BIGINT,
    step_id BIGINT NOT NULL,
    started_at TIMESTAMPTZ NOT NULL
);

CREATE TABLE internal.devices (
    trace_id BIGINT,
    started_at TIMESTAMPTZ,
    device_index INTEGER,
    device VARCHAR,
    thread_names MAP(UINTEGER, VARCHAR),
    -- The one spelling that `ops` uses.
    op_device VARCHAR
);

-- Steps repeat their names, shapes and sizes. Each combination is a row of a table of kinds, found
-- by a digest of its values, and the rows of a trace carry only its number.
CREATE TABLE internal.name_kinds (
    kind BIGINT NOT NULL,
    digest UBIGINT NOT NULL,
    node_name VARCHAR,
    timeline_label VARCHAR,
    -- The rest is derived, for `ops`. The lane is NULL for bookkeeping and for repeats of other
    -- rows; op_node is NULL where it would equal node_name.
    lane VARCHAR,
    op_node VARCHAR,
    op_type VARCHAR
);

CREATE TABLE internal.size_kinds (
    kind BIGINT NOT NULL,
    digest UBIGINT NOT NULL,
    temp_memory_size BIGINT,
    persistent_memory_size BIGINT,
    persistent_tensor_alloc_ids BIGINT[],
    device_temp_memory_size BIGINT,
    device_persistent_memory_size BIGINT,
    device_persistent_tensor_alloc_ids BIGINT[],
    -- Derived, for `ops`.
    allocated_bytes BIGINT
);

CREATE TABLE internal.nodes (
    trace_id BIGINT USING COMPRESSION rle,
    started_at TIMESTAMPTZ USING COMPRESSION rle,
    node_index INTEGER,
    device_index INTEGER,
    name_kind BIGINT,
    size_kind BIGINT,
    thread_id UINTEGER,
    -- The microseconds nearly always follow from the nanoseconds. These hold the bits in which they
    -- differ from that, so they are zero and take no space. Without nanoseconds, they are as sent.
    all_start_micros_xor BIGINT,
    op_start_rel_micros_xor BIGINT,
    op_end_rel_micros_xor BIGINT,
    all_end_rel_micros_xor BIGINT,
    scheduled_micros_xor BIGINT,
    all_start_nanos BIGINT,
    op_start_rel_nanos BIGINT,
    op_end_rel_nanos BIGINT,
    all_end_rel_nanos BIGINT,
    scheduled_nanos BIGINT
);

CREATE TABLE internal.memory_kinds (
    kind BIGINT NOT NULL,
    digest UBIGINT NOT NULL,
    memory_index INTEGER,
    allocator_name VARCHAR,
    total_bytes BIGINT,
    peak_bytes BIGINT,
    live_bytes BIGINT
);

CREATE TABLE internal.node_memory (
    trace_id BIGINT USING COMPRESSION rle,
    started_at TIMESTAMPTZ USING COMPRESSION rle,
    node_index INTEGER,
    kind BIGINT,
    allocator_bytes_in_use BIGINT
);

CREATE TABLE internal.allocation_kinds (
    kind BIGINT NOT NULL,
    digest UBIGINT NOT NULL,
    memory_index INTEGER,
    allocation_index INTEGER,
    allocator_name VARCHAR,
    alloc_bytes BIGINT
);

CREATE TABLE internal.node_allocations (
    trace_id BIGINT USING COMPRESSION rle,
    started_at TIMESTAMPTZ USING COMPRESSION rle,
    node_index INTEGER,
    kind BIGINT,
    alloc_micros BIGINT
);

CREATE TABLE internal.output_kinds (
    kind BIGINT NOT NULL,
    digest UBIGINT NOT NULL,
    output_index INTEGER,
    slot INTEGER,
    dtype VARCHAR,
    shape BIGINT[],
    dim_names VARCHAR[],
    unknown_rank BOOLEAN,
    requested_bytes BIGINT,
    allocated_bytes BIGINT,
    allocator_name VARCHAR,
    has_single_reference BOOLEAN,
    -- Of the address's two halves, this one seldom changes.
    ptr_high UINTEGER
);

CREATE TABLE internal.node_outputs (
    trace_id BIGINT USING COMPRESSION rle,
    started_at TIMESTAMPTZ USING COMPRESSION rle,
    node_index INTEGER,
    kind BIGINT,
    allocation_id BIGINT,
    ptr_low UINTEGER
);

CREATE TABLE internal.node_references (
    trace_id BIGINT USING COMPRESSION rle,
    started_at TIMESTAMPTZ USING COMPRESSION rle,
    node_index INTEGER,
    reference_index INTEGER,
    requested_bytes BIGINT,
    allocated_bytes BIGINT,
    allocator_name VARCHAR,
    allocation_id BIGINT,
    has_single_reference BOOLEAN,
    ptr UBIGINT
);

-- From profilers, whose traces have no nodes.
CREATE TABLE internal.profiled_ops (
    trace_id BIGINT,
    started_at TIMESTAMPTZ,
    device VARCHAR,
    lane VARCHAR,
    node VARCHAR,
    op_type VARCHAR,
    start_ns BIGINT,
    duration_ns BIGINT,
    allocated_bytes BIGINT
);

-- With the step's names, which is also how they are archived.
CREATE VIEW internal.named_devices AS
SELECT t.* EXCLUDE (trace_id, started_at), r.started_at, r.* EXCLUDE (started_at)
FROM internal.devices r JOIN internal.traces t USING (trace_id, started_at);

CREATE VIEW internal.named_node_memory AS
SELECT job, run, worker, phase, step, step_id, r.started_at, r.trace_id, node_index,
       memory_index, allocator_name, total_bytes, peak_bytes, live_bytes, allocator_bytes_in_use
FROM internal.node_memory r
JOIN internal.traces USING (trace_id, started_at) JOIN internal.memory_kinds USING (kind);

CREATE VIEW internal.named_node_allocations AS
SELECT job, run, worker, phase, step, step_id, r.started_at, r.trace_id, node_index,
       memory_index, allocation_index, allocator_name, alloc_micros, alloc_bytes
FROM internal.node_allocations r
JOIN internal.traces USING (trace_id, started_at) JOIN internal.allocation_kinds USING (kind);

CREATE VIEW internal.named_node_outputs AS
SELECT job, run, worker, phase, step, step_id, r.started_at, r.trace_id, node_index,
       output_index, slot, dtype, shape, dim_names, unknown_rank, requested_bytes, allocated_bytes,
       allocator_name, allocation_id, has_single_reference,
       ptr_high::UBIGINT * 4294967296::UBIGINT + ptr_low AS ptr
FROM internal.node_outputs r
JOIN internal.traces USING (trace_id, started_at) JOIN internal.output_kinds USING (kind);

CREATE VIEW internal.named_node_references AS
SELECT t.* EXCLUDE (trace_id, started_at), r.started_at, r.* EXCLUDE (started_at)
FROM internal.node_references r JOIN internal.traces t USING (trace_id, started_at);

CREATE VIEW internal.named_profiled_ops AS
SELECT t.* EXCLUDE (trace_id, started_at), r.started_at, r.* EXCLUDE (started_at)
FROM internal.profiled_ops r JOIN internal.traces t USING (trace_id, started_at);

CREATE VIEW internal.named_nodes AS
SELECT d.job, d.run, d.worker, d.phase, d.step, d.step_id, r.started_at, d.device,
       d.thread_names[r.thread_id] AS thread_name, d.op_device,
       r.* EXCLUDE (started_at, name_kind, size_kind),
       n.* EXCLUDE (kind, digest), s.* EXCLUDE (kind, digest)
FROM internal.nodes r
JOIN internal.named_devices d USING (trace_id, started_at, device_index)
JOIN internal.name_kinds n ON n.kind = r.name_kind
JOIN internal.size_kinds s ON s.kind = r.size_kind;
